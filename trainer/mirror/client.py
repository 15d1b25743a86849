"""Rank 0's side of a mirror: it starts the process that does the work, asks it, and reports what it finds."""

import json
import logging
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from trainer.errors import JobError, OutOfReach, UserError
from trainer.mirror.contents import newest_step
from trainer.storage.files import read_json
from trainer.storage.run_folder import RunFolder
from trainer.watch.client import Watch

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_RELEASE_SECONDS = 5
_START_SECONDS = 20  # a stalled network must not keep a run that has its folder from starting
_BEHIND_SAVES = 3


class Unreachable(OutOfReach):
    """The mirror has not answered, or has answered with an error."""

    def __init__(self, url: str, problem: str) -> None:
        super().__init__(url, problem)
        self.url = url
        self.problem = problem

    def __str__(self) -> str:
        return (
            f"cannot reach run.mirror={self.url} ({self.problem}), which may hold the run. Check the URL and the "
            "credentials."
        )


class Mirror:
    """A job's connection to its mirror. Within a `with` block, the process that serves it is running."""

    def __init__(self, url: str, folder: RunFolder, watch: Watch, timeout: float, cores: Iterable[int] = ()) -> None:
        """A wait ends when nothing has moved for `timeout` seconds."""
        self._url = url
        self._folder = folder
        self._heartbeat = watch.heartbeat
        self._status_file = watch.folder.path / "mirror.json"
        self._timeout = timeout or math.inf
        self._cores = sorted(cores)
        self._polled = 0.0
        self._problem: str | None = None
        self._refusal: str | None = None
        self._unsent_steps: set[int] = set()
        self._has_warned_of_lag = False

    def __enter__(self) -> "Mirror":
        self._status_file.unlink(missing_ok=True)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "trainer.mirror.process", self._status_file],
            stdin=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        # The URL may hold a password, and anyone can see a process's arguments.
        self._send(json.dumps({"url": self._url, "folder": str(self._folder.path), "cores": self._cores}))
        return self

    def __exit__(self, *_: object) -> None:
        self._send("")  # loader workers hold the pipe open too, so closing it would say nothing
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_RELEASE_SECONDS)
        self._process.kill()
        self._process.communicate()

    def saved_config(self) -> str | None:
        return self._ask("config", self._timeout)

    def fetch(self) -> None:
        if (step := self._ask("fetch", self._timeout)) is not None:
            log.info("the run was fetched from %s, which had step %d", self._url, step)

    def has_whole_folder(self) -> bool:
        return self._folder.holds_run() and not read_json(self._folder.mirror_note).get("is_incomplete")

    def claim(self) -> None:
        """Take the mirror, and fetch the run if it is further there. With an empty folder, the mirror must answer."""
        can_go_without = self.has_whole_folder()
        try:
            is_ahead = self._ask("claim", min(self._timeout, _START_SECONDS) if can_go_without else self._timeout)
        except Unreachable as error:
            if not can_go_without:
                raise
            self._note_problem(error.problem)
            return
        if is_ahead:
            self.fetch()

    def follow(self) -> None:
        """From now on, each checkpoint is uploaded in the background."""
        self._send("follow")

    def is_lost(self) -> bool:
        """Whether another job has taken the mirror. This also reports an outage, and is cheap enough for each step."""
        if time.monotonic() - self._polled > _POLL_SECONDS:
            self._polled = time.monotonic()
            status = read_json(self._status_file)
            self._refusal = status.get("refusal")
            if self._process.poll() is not None:
                self._note_problem("the process that uploads has died")
            elif status.get("problem") or status.get("step") is not None:
                self._note_problem(status["problem"])
                self._note_lag(status["step"] or 0)
        return self._refusal is not None

    def _note_problem(self, problem: str | None) -> None:
        if problem and not self._problem:
            log.warning("cannot write to run.mirror=%s (%s). The job goes on, and keeps trying.", self._url, problem)
        elif self._problem and not problem:
            log.info("run.mirror=%s has caught up", self._url)
        self._problem = problem

    def _note_lag(self, mirrored: int) -> None:
        self._unsent_steps = {step for step in (*self._unsent_steps, newest_step(self._folder)) if step > mirrored}
        if len(self._unsent_steps) > _BEHIND_SAVES and not (self._problem or self._has_warned_of_lag):
            self._has_warned_of_lag = True
            log.warning("uploads take longer than the time between saves, so run.mirror skips some checkpoints")

    def finish(self, most_seconds: float = math.inf) -> None:
        """Wait until the mirror has all that the folder has, or raise JobError."""
        try:
            if self._process.poll() is not None:
                self.__enter__()
            step = self._ask("finish", self._timeout, time.monotonic() + most_seconds)
            problem = read_json(self._status_file).get("refusal")
        except Unreachable as error:
            problem = f"run.mirror={self._url} cannot be written to ({error.problem})."
        if problem:
            saved = f"Step {newest_step(self._folder)} is saved only in {self._folder.path}."
            advice = "Keep that folder. Once the mirror is free and in reach, the same command uploads the rest."
            raise JobError("mirror", f"{problem} {saved}", advice, rank=0)
        log.info("run.mirror=%s has step %d", self._url, step)

    def _send(self, line: str) -> None:
        with suppress(OSError):
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())  # type: ignore[union-attr]

    def _ask(self, request: str, timeout: float, deadline: float = math.inf) -> Any:
        """The wait has limits of its own, so it counts as progress for the watchdog."""
        self._send(request)
        ticks = None
        moved_at = time.monotonic()
        has_spoken = False
        while True:
            is_dead = self._process.poll() is not None
            status = read_json(self._status_file)
            if answer := status.get("answers", {}).get(request):
                return self._value_of(answer)
            if status.get("ticks") != ticks and not status.get("problem"):
                ticks = status.get("ticks")
                moved_at = time.monotonic()
            if status.get("problem") and not has_spoken:
                has_spoken = True
                log.warning("waiting for run.mirror=%s, for up to watch.timeout (%s)", self._url, status["problem"])
            if is_dead or time.monotonic() > min(moved_at + timeout, deadline):
                silence = "its process has died" if is_dead else "it does not answer"
                return self._value_of({"problem": status.get("problem") or silence})
            self._heartbeat.tick()
            time.sleep(0.02)

    def _value_of(self, answer: dict[str, Any]) -> Any:
        if "refusal" in answer:
            raise UserError(answer["refusal"])
        if "problem" in answer:
            raise Unreachable(self._url, answer["problem"])
        return answer["value"]

"""The process that talks to a mirror. Its libraries have threads that a rank must not fork, and may block for long.

It reads its job and then its requests from stdin, a line each, and keeps its answers in a file.
"""

import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.errors import UserError
from trainer.mirror.keeper import Keeper
from trainer.mirror.lease import BEAT_SECONDS
from trainer.storage.files import write_json
from trainer.storage.remote import reason_of
from trainer.storage.run_folder import RunFolder
from trainer.watch.client import die_with_parent

_POLL_SECONDS = 0.2
_LOGS_SECONDS = 60  # between two checkpoints, the logs are sent so often
_RETRY_SECONDS = 2
_NICENESS = 10


class _Server:
    def __init__(self, url: str, folder: RunFolder, status_file: Path) -> None:
        self._url = url
        self._folder = folder
        self._status_file = status_file
        self._status: dict[str, Any] = {"answers": {}, "ticks": 0, "step": None, "problem": None, "refusal": None}
        self._lock = threading.Lock()
        self._published = 0.0
        self._keeper: Keeper | None = None
        self._sent_at = -float("inf")
        self._sent_checkpoints: object = None

    @property
    def keeper(self) -> Keeper:
        if self._keeper is None:
            self._keeper = Keeper(self._url, self._folder, self._tick)
        return self._keeper

    def serve(self) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        is_following = False
        while True:
            has_request = bool(select.select([0], [], [], _POLL_SECONDS)[0])
            request = _read_line() if has_request else None
            if request == "":
                break
            if request == "follow":
                is_following = True
            elif request == "finish":
                is_following = False
                self._finish()
            elif request:
                self._answer(request, lambda: getattr(self.keeper, request)())  # noqa: B023
            elif is_following and self._is_due() and not self._upload():
                time.sleep(_RETRY_SECONDS)
        with suppress(Exception):
            self.keeper.lease.release()

    def _answer(self, request: str, work: Callable[[], Any]) -> None:
        try:
            answer = {"value": work()}
        except UserError as error:
            answer = {"refusal": str(error)}
        except Exception as error:  # each file system has errors of its own
            answer = {"problem": reason_of(error)}
        self._publish(answers={**self._status["answers"], request: answer})

    def _checkpoints(self) -> object:
        """Return what changes with every save."""
        with suppress(OSError):
            return [(path.stat().st_ino, path.stat().st_mtime_ns) for path in self._folder.checkpoints.glob("[bl]*.pt")]
        return None

    def _is_due(self) -> bool:
        return self._checkpoints() != self._sent_checkpoints or time.monotonic() - self._sent_at > _LOGS_SECONDS

    def _upload(self) -> bool:
        """Return whether it has succeeded."""
        if self._status["refusal"]:
            return False
        checkpoints = self._checkpoints()
        try:
            step = self.keeper.upload()
        except UserError as error:
            self._publish(refusal=str(error))
            return False
        except Exception as error:
            is_overtaken = isinstance(error, FileNotFoundError) and self._checkpoints() != checkpoints
            if not is_overtaken:  # a save may prune shards in the moment before they are opened
                self._publish(problem=reason_of(error))
            return False
        self._sent_checkpoints = checkpoints
        self._sent_at = time.monotonic()
        self._publish(step=step, problem=None)
        return True

    def _finish(self) -> None:
        while not self._upload() and not self._status["refusal"]:
            time.sleep(_RETRY_SECONDS)
        self._answer("finish", lambda: self._status["step"])

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            try:
                if self._keeper:
                    self._keeper.lease.renew()
            except UserError as error:
                self._publish(refusal=str(error))
            except Exception:
                continue  # the next upload reports it

    def _tick(self) -> None:
        if time.monotonic() - self._published > _POLL_SECONDS:
            self._publish(ticks=self._status["ticks"] + 1)

    def _publish(self, **changes: Any) -> None:
        with self._lock, suppress(OSError):
            self._status.update(changes)
            self._published = time.monotonic()
            write_json(self._status_file, self._status)


def _read_line() -> str:
    """A buffer could hold a further request, which `select` would not see."""
    line = b""
    while (byte := os.read(0, 1)) not in (b"", b"\n"):
        line += byte
    return line.decode()


def main() -> None:
    die_with_parent()
    # A scheduler signals every process of a job, and this one must still send the last checkpoint.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICENESS)
    job = json.loads(_read_line())
    with suppress(AttributeError, OSError):  # it has inherited the few cores that rank 0 is pinned to
        os.sched_setaffinity(0, job["cores"])
    _Server(job["url"], RunFolder(job["folder"]), Path(sys.argv[1])).serve()
    os._exit(0)  # the libraries' own exit would wait for the network


if __name__ == "__main__":
    main()

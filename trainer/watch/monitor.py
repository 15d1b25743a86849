"""The monitor: one process per node, outside every rank, so that neither NCCL nor the GIL can stop it."""

import dataclasses
import shutil
import signal
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from trainer import kubernetes
from trainer.errors import UserError
from trainer.storage.files import read_json, write_json
from trainer.storage.run_folder import RunFolder
from trainer.watch.announcement import render, say, write_failure
from trainer.watch.evidence import Evidence, Verdict
from trainer.watch.node import NodeFolder
from trainer.watch.peers import PERIOD_SECONDS, SILENT_AFTER_SECONDS, Peers, Report
from trainer.watch.rank_monitor import RankMonitor
from trainer.watch.verdict import REPLAYED_KINDS, diagnose, is_aftermath

_POLL_SECONDS = 0.1
_SLOW_STEP_FACTOR = 3
_EMBEDDED_SECONDS = 12
_DYING_SECONDS = 2
_SAVE_GRACE_SECONDS = 25  # torchrun kills the survivors of a failure after 30


class Monitor:
    """Watches the ranks of one node from a process of its own, and ends the job with a verdict if it fails or hangs."""

    def __init__(self, folder: NodeFolder) -> None:
        self.folder = folder
        self.settings = read_json(folder.settings)
        self.watched_ranks = [RankMonitor(rank, folder) for rank in self.settings["ranks"]]
        self.agent = None
        with suppress(psutil.Error):
            self.agent = psutil.Process(self.settings["agent_pid"]) if self.settings["agent_pid"] else None
        self.quiet = 0.0  # seconds since any sign of progress on this node
        self.unticked = 0.0  # the same, when CPU and disk work do not count
        self.step_seconds: deque[float] = deque([0.0], maxlen=9)
        self.states: list[str] = []
        self._all_moved = False
        self.examined: list[Evidence] | None = None
        self.peers = None
        if len(self.watched_ranks) < self.settings["world_size"]:
            self.peers = Peers(folder, self._report(None))
        self._step = 0
        self._in_step = 0.0
        self._since_sample = 0.0
        self._noted = False

    def run(self) -> None:
        warned = 0.0
        last = time.monotonic()
        while True:
            time.sleep(_POLL_SECONDS)
            now = time.monotonic()
            # A long gap means that the monitor was suspended along with the job.
            self._observe(min(now - last, 1.0))
            last = now
            if all(state == "finished" for state in self.states):
                return
            if not self._all_moved and self._abandoned():
                return self._end_abandoned()
            if {"dead", "failed"} & set(self.states) or self._peer_verdict():
                ranks = self._examine(stuck=False)
                # A dying rank's sockets close first, so a survivor's error may be seen before the death.
                self.states = [watched.state() for watched in self.watched_ranks]
                return self._end_abandoned() if self._abandoned() else self._conclude(ranks)
            quiet = self._job_quiet()
            timeout = self.settings["timeout"]
            if timeout and quiet >= timeout:
                return self._conclude(self._examine(stuck=True), f"no progress for {quiet:.0f} s")
            if warned and quiet < warned:
                say("ddp-trainer: progress has returned, and the job goes on.")
                warned = 0.0
                self.examined = None
            elif not warned and self._warn_after() and quiet >= self._warn_after():
                warned = quiet
                self._warn(quiet)
                last = min(time.monotonic(), last + 1.0)

    def _observe(self, elapsed: float) -> None:
        advanced = [watched.advanced() for watched in self.watched_ranks]
        # A rank that has just moved is alive; looking closer ten times a second would cost the job time.
        self.states = [
            "running" if moved else s.state(self.agent) for s, moved in zip(self.watched_ranks, advanced, strict=True)
        ]
        self._all_moved = all(advanced)
        if not self._all_moved:
            self.settings = read_json(self.folder.settings) or self.settings
        if all(state == "stopped" for state in self.states):
            self.quiet = 0.0  # the whole job is suspended
        elif any(advanced):
            self.quiet = 0.0
            self.unticked = 0.0
            self._noted = False
        else:
            self.quiet += elapsed
            self.unticked += elapsed
            self._credit_work(elapsed)
        self._in_step += elapsed
        step = max(watched.signal.step for watched in self.watched_ranks)
        if step != self._step:
            if self._step:
                self.step_seconds.append(self._in_step)
            self._step = step
            self._in_step = 0.0
        if self.peers:
            self.peers.report = self._report(None)

    def _credit_work(self, elapsed: float) -> None:
        self._since_sample += elapsed
        if self._since_sample < 0.5 or self.unticked > self.settings["busy_timeout"]:
            return
        self._since_sample = 0.0
        if working := [watched for watched in self.watched_ranks if watched.is_working(self.unticked)]:
            self.quiet = 0.0
            if not self._noted and self.unticked > max(self.settings["timeout"], 120):
                self._noted = True
                say(f"ddp-trainer: rank {working[0].rank} is still at work in {working[0].phase}.")

    def _abandoned(self) -> bool:
        """Whether torchrun was killed or the user cut the job short. There is then no failure to explain."""
        gone = self.settings["agent_pid"] is not None
        with suppress(psutil.Error):
            if self.agent:
                gone = not self.agent.is_running() or self.agent.status() == psutil.STATUS_ZOMBIE
        dead = [s for s, state in zip(self.watched_ranks, self.states, strict=True) if state == "dead"]
        return gone or (bool(dead) and all(watched.signal.cancelled for watched in dead))

    def _end_abandoned(self) -> None:
        self._set_status("interrupted")
        self._end_ranks(grace_seconds=0)
        self._set_status("interrupted")  # rank 0 may have taken the loss of another for a failure

    def _warn_after(self) -> float:
        warn_after = self.settings["warn_after"]
        return warn_after and max(warn_after, _SLOW_STEP_FACTOR * statistics.median_high(self.step_seconds))

    def _report(self, verdict: Verdict | None) -> Report:
        pairs = zip(self.watched_ranks, self.states, strict=False)
        ranks = self.examined or [watched.evidence(state, with_stacks=False) for watched, state in pairs]
        return {
            "node": self.watched_ranks[0].rank,
            "quiet": self.quiet,
            "alarmed": self.examined is not None,
            "ranks": [dataclasses.asdict(evidence) for evidence in ranks],
            "verdict": verdict and dataclasses.asdict(verdict),
        }

    def _fresh_reports(self) -> list[Report]:
        return [report for age, report in self.peers.others() if age < SILENT_AFTER_SECONDS] if self.peers else []

    def _job_quiet(self) -> float:
        others = self.peers.others() if self.peers else []
        # A report can only vouch for the time up to when it was made.
        return min([self.quiet, *(report["quiet"] + max(age - 1, 0) for age, report in others)])

    def _peer_verdict(self) -> Verdict | None:
        verdicts = [report["verdict"] for report in self._fresh_reports() if report["verdict"]]
        return Verdict(**verdicts[0]) if verdicts else None

    def _examine(self, stuck: bool) -> list[Evidence]:
        """The evidence of all ranks of the job, with fresh stacks."""
        self.settings = read_json(self.folder.settings) or self.settings
        for watched in self.watched_ranks:
            watched.request_stacks()
        time.sleep(0.6 if stuck else 0.1)
        if stuck:
            for watched in self.watched_ranks:
                watched.request_native_stack()
            for watched in self.watched_ranks:
                watched.await_native_stack()
        self.examined = [watched.evidence(watched.state(), with_stacks=True) for watched in self.watched_ranks]
        if not self.peers:
            return self.examined
        self.peers.report = self._report(None)
        if stuck or all(is_aftermath(e) or (e.state != "dead" and not e.error) for e in self.examined):
            time.sleep(2 * PERIOD_SECONDS)
            _wait(lambda: self._peer_verdict() or all(r["alarmed"] for r in self._fresh_reports()), 4.5)
        return self.examined + self._remote_evidence(self.peers)

    def _remote_evidence(self, peers: Peers) -> list[Evidence]:
        remote = {}
        for age, report in peers.others():
            for fields in report["ranks"]:
                evidence = remote[fields["rank"]] = Evidence(**fields)
                if evidence.phase == "exit" and age >= SILENT_AFTER_SECONDS:
                    evidence.state = "finished"
                elif evidence.state == "running" and age >= SILENT_AFTER_SECONDS:
                    evidence.state = "unreachable"
        # A node that is cut off from the first hears nothing of the others, which may be well.
        if any(rank.state == "unreachable" and rank.rank == 0 for rank in remote.values()):
            first_node = next(report for _, report in peers.others() if report["node"] == 0)
            remote = {fields["rank"]: remote[fields["rank"]] for fields in first_node["ranks"]}
        local = self.settings["ranks"]
        never_met = self.watched_ranks[0].rank == 0 and not self.settings.get("met")
        unheard = [rank for rank in range(self.settings["world_size"]) if rank not in remote and rank not in local]
        return [*remote.values(), *(Evidence(rank, "absent" if never_met else "unknown") for rank in unheard)]

    def _diagnose(self, ranks: list[Evidence]) -> Verdict:
        verdict = diagnose(ranks)
        if verdict.kind in REPLAYED_KINDS and not verdict.where:
            verdict.replay = self.settings.get("replay")
        return verdict

    def _warn(self, quiet: float) -> None:
        verdict = self._diagnose(self._examine(stuck=True))
        timeout = self.settings["timeout"]
        title = f"warning (no progress for {quiet:.0f} s{f'; ends at {timeout:.0f} s' if timeout else ''})"
        folder = RunFolder(self.settings["run_dir"]) if self.settings["owns_run"] else None
        say(self._render(verdict, title, folder))

    def _conclude(self, ranks: list[Evidence], cause: str | None = None) -> None:
        verdict = self._peer_verdict() or self._diagnose(ranks)
        if self.peers:
            self.peers.report = self._report(verdict)
        # A rank that has its checkpoint half written may finish it; the verdict then names it.
        if not cause:
            alive = [s for s, state in zip(self.watched_ranks, self.states, strict=True) if state == "running"]
            _wait(lambda: not any(s.signal.saving and s.state() == "running" for s in alive), _SAVE_GRACE_SECONDS)
        folder = self._claim_run_folder(verdict)
        if folder and self._speaks_for_run():
            with suppress(OSError):
                write_failure(folder, verdict, ranks)
            self._set_status("failed")
        guilty: Any = next((rank.error for rank in ranks if rank.rank == verdict.rank), None)
        if guilty and guilty["kind"] == "exception" and not self.settings.get("embedded"):
            say(f"rank {verdict.rank}: {guilty['traceback']}")
        if verdict.kind != "input":
            text = self._render(verdict, f"verdict ({cause})" if cause else "verdict", folder)
            say(text)
            kubernetes.leave_message(text)
        elif not any(rank.error and rank.error["kind"] == "input" for rank in self.examined or []):
            say(f"error: on rank {verdict.rank}: {verdict.message}")  # ranks on this node print their own
            kubernetes.leave_message(f"error: on rank {verdict.rank}: {verdict.message}")
        if folder and not self.settings["owns_run"]:
            folder.unlock()
        if self.peers:  # the others must hear the verdict before they see these ranks go
            _wait(lambda: all(report["verdict"] for report in self._fresh_reports()), 2.0)
            time.sleep(2 * PERIOD_SECONDS)
        with suppress(OSError):
            write_json(self.folder.concluded, {"kind": verdict.kind, "message": verdict.message})
        self._end_ranks(grace_seconds=2.0)
        self._set_status("failed")  # rank 0 may have written once more

    def _claim_run_folder(self, verdict: Verdict) -> RunFolder | None:
        """Return the folder to report in. Before training, leave it alone after a user error or if it is in use."""
        if not self.settings["run_dir"] or (verdict.kind == "input" and not self.settings["owns_run"]):
            return None
        folder = RunFolder(self.settings["run_dir"])
        if not self.settings["owns_run"] and not self.settings.get("locked"):
            try:
                folder.lock()
            except UserError:
                return None
        return folder

    def _speaks_for_run(self) -> bool:
        """Whether this node writes the run's status. Others may be cut off, so only the first does while it lives."""
        if self.watched_ranks[0].rank == 0 or not self.settings.get("locked"):
            return True
        return RunFolder(self.settings["run_dir"]).is_orphaned()

    def _render(self, verdict: Verdict, title: str, folder: RunFolder | None) -> str:
        files: Path | None = self.folder.path if self.settings["agent_pid"] else None
        if folder:
            with suppress(OSError):
                kept = folder.logs / time.strftime("stacks-%Y%m%d-%H%M%S")
                for path in (folder.logs, kept):  # but not the run's folder, which the user may have deleted
                    path.mkdir(exist_ok=True)
                for file in (*self.folder.path.glob("*.stack"), *self.folder.path.glob("flight_*")):
                    if file.stat().st_size:
                        shutil.copy(file, kept)
                        files = kept
        return render(verdict, title, next(iter(folder.step_files()), None) if folder else None, files)

    def _set_status(self, status: str) -> None:
        if self.settings["owns_run"] and self._speaks_for_run():
            folder = RunFolder(self.settings["run_dir"])
            with suppress(OSError):
                if folder.summary.exists():
                    folder.update_summary(status=status)

    def _end_ranks(self, grace_seconds: float) -> None:
        if self.settings.get("embedded") and grace_seconds:  # the process may be a notebook's, with all its work
            for watched in self.watched_ranks:
                watched.interrupt()
            _wait(lambda: all(s.signal.released or not s.is_alive() for s in self.watched_ranks), _EMBEDDED_SECONDS)
            grace_seconds = 0
        # Ranks with an exception leave by themselves, so that their exit status is their own.
        leaving = [watched for watched in self.watched_ranks if watched.state() == "failed"]
        _wait(lambda: not any(watched.is_alive() for watched in leaving), grace_seconds)
        for watched in self.watched_ranks:
            watched.kill()
        _wait(lambda: all(s.signal.released or not s.is_alive() for s in self.watched_ranks), _DYING_SECONDS)


def _wait(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def main() -> None:
    # A scheduler signals every process of a job; the monitor stays until the ranks are gone.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    monitor = Monitor(NodeFolder(Path(sys.argv[1])))
    monitor.run()
    if not monitor.settings["agent_pid"]:
        shutil.rmtree(monitor.folder.path, ignore_errors=True)


if __name__ == "__main__":
    main()

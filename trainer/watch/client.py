"""The rank's side of the watchdog: it starts the node's monitor and leaves the evidence that the monitor reads."""

import ctypes
import dataclasses
import faulthandler
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer import ambient
from trainer.config.schema import WatchConfig
from trainer.errors import JobError, UserError, first_line, headline
from trainer.launcher import Launch
from trainer.secrecy import masked
from trainer.storage.files import read_json, replacing, write_json
from trainer.threads import at_work
from trainer.watch.heartbeat import Heartbeat
from trainer.watch.node import NodeFolder

_PR_SET_PDEATHSIG = 1
_REPORT_SECONDS = 20


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _leave_stacks_in(path: Path) -> int:
    # faulthandler works from C: it answers while the GIL is held, and after a segfault.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.disable()  # in a forked worker it counts as enabled, though torch has replaced its handlers
    faulthandler.enable(descriptor)
    faulthandler.register(signal.SIGUSR2, descriptor)
    return descriptor


@dataclasses.dataclass(frozen=True)
class WorkerSetup:
    """A loader's `worker_init_fn`."""

    folder: NodeFolder
    rank: int

    def __call__(self, _worker_id: int) -> None:
        die_with_parent()
        # A stop reaches the whole process group, and the rank still needs batches to finish its step.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)
        _leave_stacks_in(self.folder.stack(self.rank, os.getpid()))


class Watch:
    """A rank's handle on the watchdog: its heartbeat, and the way to report an error."""

    def __init__(self, launch: Launch, limits: WatchConfig, run_dir: Path | None, embedded: bool = False) -> None:
        self._rank = launch.rank
        self._closed = threading.Event()
        self._monitor: subprocess.Popen[bytes] | None = None
        self._helper = threading.Thread(target=self._help, name="trainer-watch", daemon=True)
        if launch.attempt_dir:
            self.folder = NodeFolder(launch.attempt_dir / f"watch-{launch.call}")
            self.folder.path.mkdir(exist_ok=True)
            first = launch.rank - launch.local_rank
            ranks = list(range(first, first + launch.local_size))
        else:
            self.folder = NodeFolder(Path(tempfile.mkdtemp(prefix="ddp-trainer-")))
            ranks = [launch.rank]
        self._leads_node = launch.rank == ranks[0]
        self.has_other_nodes = len(ranks) < launch.world_size
        self._settings = {
            "ranks": ranks,
            "world_size": launch.world_size,
            "agent_pid": os.getppid() if launch.attempt_dir else None,
            "run_dir": run_dir and str(run_dir),
            "owns_run": False,
            "embedded": embedded,
            **dataclasses.asdict(limits),
        }
        self._note: dict[str, Any] = {}
        self.has_failed = False
        self.dump_flight_record: Callable[[], bytes] | None = None
        self.first_unfinished_step: Callable[[], int] | None = None
        self.worker_setup = WorkerSetup(self.folder, launch.rank)
        self._stack_file = _leave_stacks_in(self.folder.stack(launch.rank))
        self.heartbeat = Heartbeat(self.folder.heartbeat(launch.rank))
        ambient.progress_listeners.append(self.heartbeat.tick)
        self._ensure_monitor()

    def _ensure_monitor(self) -> None:
        """Whichever rank comes first starts the monitor, which holds the lock for as long as it lives."""
        with open(self.folder.monitor_lock, "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            if not self.folder.settings.exists():
                write_json(self.folder.settings, self._settings)
            # In a session of its own, it outlasts torchrun's signals to the ranks.
            self._monitor = subprocess.Popen(
                [sys.executable, "-m", "trainer.watch.monitor", str(self.folder.path)],
                cwd=Path(__file__).resolve().parents[2],
                stdin=subprocess.DEVNULL,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )

    def start_helper(self) -> None:
        """Start a thread that answers the monitor's requests, and restarts the monitor if it is killed."""
        self._helper.start()

    def close(self) -> None:
        """Stop watching a process that goes on running after the job, as a Python caller's does."""
        self._closed.set()
        if self._helper.is_alive():
            self._helper.join()
        self.heartbeat.signal.released = 1
        if self._monitor:
            with suppress(subprocess.TimeoutExpired):
                self._monitor.wait(_REPORT_SECONDS)
        ambient.progress_listeners.remove(self.heartbeat.tick)
        faulthandler.unregister(signal.SIGUSR2)
        faulthandler.disable()
        os.close(self._stack_file)

    def _help(self) -> None:
        answered = 0
        while not self._closed.wait(0.5) and not self.folder.concluded.exists():
            with at_work(), suppress(OSError, RuntimeError):
                if answered < self.heartbeat.signal.dump_requests:
                    answered = self.heartbeat.signal.dump_requests
                    self._write_flight_record()
                self._ensure_monitor()

    def _write_flight_record(self) -> None:
        if self.dump_flight_record:
            with replacing(self.folder.flight_record(self._rank)) as aside:
                aside.write_bytes(self.dump_flight_record())

    def configure(self, **settings: Any) -> None:
        """Change the monitor's limits, or where it writes."""
        self._settings.update(settings)
        if self._leads_node:
            write_json(self.folder.settings, self._settings)

    def describe(self, **facts: Any) -> None:
        self._note.update(facts)
        write_json(self.folder.note(self._rank), self._note)

    def hub_address(self) -> dict[str, Any]:
        """Return, on rank 0, the port and token with which other nodes' monitors reach this node's."""
        while self.has_other_nodes and not self.folder.hub.exists():
            time.sleep(0.01)
        return read_json(self.folder.hub)

    def join_hub(self, address: dict[str, Any]) -> None:
        if address and not self.folder.hub.exists():
            write_json(self.folder.hub, address)

    def report(self, error: BaseException) -> None:
        """Hand an exception to the monitor, and wait until it has written the verdict."""
        facts: dict[str, Any] = {
            "kind": "input" if isinstance(error, UserError) else "exception",
            "message": str(error) if isinstance(error, UserError) else _headline(error),
            "traceback": "".join(traceback.format_exception(error)),
            "time": time.time(),
        }
        if self.first_unfinished_step:
            facts["gpu_step"] = self.first_unfinished_step()
        if isinstance(error, JobError):
            facts.update(kind=error.kind, message=error.message, advice=error.advice, rank=error.rank)
        facts.update(message=masked(facts["message"]), traceback=masked(facts["traceback"]))
        with suppress(OSError, RuntimeError):
            self._write_flight_record()
        with suppress(OSError):
            self.describe(error=facts)
            deadline = time.monotonic() + _REPORT_SECONDS
            while not self.folder.concluded.exists() and self.folder.path.exists():
                if time.monotonic() > deadline:
                    sys.stderr.write(facts["traceback"])
                    break
                time.sleep(0.02)


def _headline(error: BaseException) -> str:
    if "in DataLoader worker process" in first_line(error):
        return str(error).strip().splitlines()[-1]  # torch wraps the worker's traceback, whose last line is the error
    return headline(error)

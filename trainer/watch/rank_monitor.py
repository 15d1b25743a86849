"""One rank as the monitor sees it from outside: its heartbeat, its process and its stacks."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trainer.storage.files import read_json
from trainer.watch import stacks
from trainer.watch.evidence import Evidence
from trainer.watch.heartbeat import FAST_PATHS, PHASES, map_signal, milliseconds
from trainer.watch.node import NodeFolder

_BUSY_CORE_SHARE = 0.05
_SPY_SECONDS = 2
_STALE_MILLISECONDS = 2000
_SICK_GPU = re.compile(r".*(GPU is lost|fallen off the bus|Unable to determine the device handle).*")
_TEARDOWN_SECONDS = 5  # unloading torch takes seconds on a slow machine


class RankMonitor:
    """The monitor's view of one rank: whether it lives, moves or works, and where it stands."""

    def __init__(self, rank: int, folder: NodeFolder) -> None:
        self.rank = rank
        self._folder = folder
        self.signal = map_signal(folder.heartbeat(rank))
        self.process: psutil.Process | None = None
        self._ticks = 0
        self._moved_at = time.monotonic()
        self._usage: tuple[float, float, int] | None = None
        self._workers: list[psutil.Process] = []
        self._spy: subprocess.Popen[bytes] | None = None

    @property
    def phase(self) -> str:
        return PHASES[self.signal.phase]

    def advanced(self) -> bool:
        before = self._ticks
        self._ticks = self.signal.ticks + self.signal.gpu_ticks
        if self._ticks != before:
            self._moved_at = time.monotonic()
        return self._ticks != before

    def _find_process(self, agent: psutil.Process | None) -> None:
        """Find the rank's process by its heartbeat's pid or, before it has one, among torchrun's children."""
        with suppress(psutil.Error):
            if self.signal.pid:
                if self.process is None or self.process.pid != self.signal.pid:
                    self.process = psutil.Process(self.signal.pid)
            elif self.process is None and agent:
                ours = (child for child in agent.children() if child.environ().get("RANK") == str(self.rank))
                self.process = next(ours, None)

    def _status(self) -> str:
        with suppress(psutil.Error):
            if self.process and self.process.is_running():
                return self.process.status()
        return psutil.STATUS_DEAD

    def is_alive(self) -> bool:
        return self._status() not in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)

    def state(self, agent: psutil.Process | None = None) -> str:
        has_arrived = bool(self.signal.pid)  # read first, or a rank that arrives meanwhile would pass for dead
        self._find_process(agent)
        status = self._status()
        if "error" in read_json(self._folder.note(self.rank)):
            return "failed"
        if self.signal.released:
            return "finished"
        if status in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
            if not has_arrived:
                return "dead" if self.process else "absent"
            return "finished" if self.phase == "exit" and not self._crash() else "dead"
        if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return "stopped"
        return "running" if self.signal.pid else "absent"

    def is_working(self, seconds_without_tick: float) -> bool:
        """Whether it has used the CPU or the disk since the last call, in a phase where that means progress."""
        if milliseconds() < self.signal.grace_until:
            return True
        tearing_down = self.phase == "exit" and seconds_without_tick < _TEARDOWN_SECONDS
        cpu_counts = self.phase == "start-up" or self.signal.patient or tearing_down
        if not self.process or self.signal.waiting or not (cpu_counts or self.phase == "checkpoint"):
            self._usage = None
            return False
        cpu = 0.0
        transferred = 0
        for process in self._family():
            with suppress(psutil.Error, AttributeError):
                cpu += sum(process.cpu_times()[:4])
                counters = process.io_counters()
                transferred += counters.read_chars + counters.write_chars + counters.read_bytes  # mapped files too
        before = self._usage
        self._usage = (time.monotonic(), cpu, transferred)
        if before is None:
            return False
        computing = cpu - before[1] > _BUSY_CORE_SHARE * (self._usage[0] - before[0])
        return transferred > before[2] or bool(cpu_counts and computing)

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.process:
                family = [self.process, *self.process.children(recursive=True)]
                return [process for process in family if process.pid != os.getpid()]
        return []

    def request_stacks(self) -> None:
        state = self.state()
        if not self.process or state not in ("running", "stopped"):
            return
        self.signal.dump_requests += 1
        self._usage = None  # writing the stacks is no progress
        self._workers = [p for p in self._family() if self._folder.stack(self.rank, p.pid).exists()]
        targets = [(worker, self._folder.stack(self.rank, worker.pid)) for worker in self._workers]
        if self.signal.pid:
            targets.append((self.process, self._folder.stack(self.rank)))
        for process, file in targets:
            with suppress(psutil.Error, OSError):
                if "Fatal" not in file.read_text(errors="replace"):
                    file.write_text("")
                    process.send_signal(signal.SIGUSR2)

    def request_native_stack(self) -> None:
        spy = shutil.which("py-spy", path=f"{Path(sys.executable).parent}{os.pathsep}{os.getenv('PATH', '')}")
        state = self.state()
        if spy and self.process and state in ("running", "stopped", "absent"):
            mode = "--nonblocking" if state == "stopped" else "--native"
            with suppress(OSError), open(self._native_file, "w") as file:
                command = [spy, "dump", mode, "--full-filenames", "--pid", str(self.process.pid)]
                self._spy = subprocess.Popen(command, stdout=file, stderr=file)

    def await_native_stack(self) -> None:
        if self._spy:
            with suppress(subprocess.TimeoutExpired):
                self._spy.wait(_SPY_SECONDS)
            self._spy.kill()
            self._spy.wait()
            self._spy = None

    @property
    def _native_file(self) -> Path:
        return self._folder.stack(self.rank).with_suffix(".native.stack")

    def _crash(self) -> str | None:
        found = re.search(r"Fatal Python error: (.+)", _read(self._folder.stack(self.rank)))
        return found[1] if found else None

    def evidence(self, state: str, with_stacks: bool) -> Evidence:
        note = read_json(self._folder.note(self.rank))
        evidence = Evidence(
            self.rank,
            state,
            host=socket.gethostname(),
            device=note.get("device"),
            pid=self.process.pid if self.process else None,
            step=self.signal.step,
            phase=self.phase,
            collectives=self.signal.collectives,
            waiting=bool(self.signal.waiting) or self.phase == "reduce",
            error=note.get("error"),
            given=self.signal.given.decode(errors="replace") or None,
        )
        evidence.quiet_seconds = round(time.monotonic() - self._moved_at, 1)
        evidence.gpu_uuid = note.get("gpu_uuid")
        evidence.launch_blocking = note.get("launch_blocking", False)
        self._read_marks(evidence)
        if with_stacks:
            self._read_stacks(evidence)
            evidence.gpu_health = _gpu_health(evidence.gpu_uuid) if evidence.gpu_uuid else None
        self._read_fast_paths(evidence)
        return evidence

    def _read_marks(self, evidence: Evidence) -> None:
        signal = self.signal
        recently = milliseconds() - _STALE_MILLISECONDS
        evidence.gpu_silent = signal.gpu_answered_at < signal.gpu_asked_at < recently
        # A rank that holds the GIL keeps its marks from being read, and what they last said may no longer hold.
        if signal.gpu_answered_at > recently and signal.gpu_step:
            evidence.gpu_step = signal.gpu_step
            evidence.gpu_phase = PHASES[signal.gpu_phase]
            evidence.gpu_busy = bool(signal.gpu_busy)
            evidence.gpu_collectives = [signal.forward_collectives, signal.backward_collectives]
            evidence.is_sharded = bool(signal.sharded)

    def _read_fast_paths(self, evidence: Evidence) -> None:
        evidence.fast_paths_in_use = [name for name, bit in FAST_PATHS.items() if self.signal.fast_paths_in_use & bit]
        evidence.fast_path = next((name for name, bit in FAST_PATHS.items() if self.signal.fast_path == bit), None)
        if evidence.crash and self.signal.reads_marks:
            evidence.fast_path = "marks"

    def _read_stacks(self, evidence: Evidence) -> None:
        evidence.crash = self._crash()
        evidence.crashed_outside_python = stacks.crashed_outside_python(_read(self._folder.stack(self.rank)))
        if evidence.error:
            frames = stacks.from_traceback(evidence.error["traceback"])
            files = self._folder.path.glob(f"rank-{self.rank}.worker-*")
            workers = [text for text in map(_read, files) if "Fatal" in text]
        else:
            dump = _read(self._folder.stack(self.rank)) if evidence.state == "running" or evidence.crash else ""
            frames = stacks.from_dump(
                dump, evidence.phase == "backward", evidence.phase == "checkpoint" and not evidence.waiting
            )
            if not frames and evidence.state != "dead":
                frames = stacks.from_spy(_read(self._native_file))
            idle = not stacks.awaits_loader(frames)
            workers = [] if idle else [_read(self._folder.stack(self.rank, w.pid)) for w in self._workers]
            evidence.in_loader_worker = bool(workers)
            evidence.unstarted_workers = 0 if idle else max(self.signal.workers - len(workers), 0)
        in_workers = next(filter(None, (stacks.users_line(stacks.from_dump(text)) for text in workers)), None)
        evidence.in_loader_worker |= bool(in_workers)
        evidence.where = in_workers or stacks.users_line(frames)
        evidence.innermost = frames[0].place if frames else None
        evidence.in_collective = stacks.in_collective(frames)
        evidence.waiting |= stacks.in_file_lock(frames)

    def interrupt(self) -> None:
        """Make the rank's Python call raise an exception, if its interpreter still handles signals."""
        with suppress(psutil.Error):
            if self.process and self.state() == "running":
                self.process.send_signal(signal.SIGURG)

    def kill(self) -> None:
        if self.signal.released:
            return
        self._find_process(None)
        for process in self._family():
            with suppress(psutil.Error):
                process.kill()


def _gpu_health(uuid: str) -> str | None:
    """Return nvidia-smi's complaint about the GPU, if any. nvidia-smi may itself hang, so it gets little time."""
    with suppress(OSError), tempfile.TemporaryFile("w+", errors="replace") as output:
        command = ["nvidia-smi", f"--id={uuid}", "--query-gpu=name", "--format=csv,noheader"]
        asking = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        with suppress(subprocess.TimeoutExpired):
            asking.wait(_SPY_SECONDS)
        asking.kill()
        output.seek(0)
        if found := _SICK_GPU.search(output.read()):
            return found[0].strip()
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""

"""A rank's progress, published in shared memory: readable even when the rank is frozen or dead."""

import ctypes
import mmap
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

PHASES: tuple[str, ...] = ("start-up", "data", "sampling", "reward", "forward", "backward", "reduce", "optimizer")
PHASES += ("hook", "evaluation", "checkpoint", "exit")
_GIVEN_BYTES = 16_384
_PHASE_NUMBERS = {name: number for number, name in enumerate(PHASES)}
FAST_PATHS = {name: 1 << place for place, name in enumerate(("graph", "decoding", "resident", "marks", "search"))}


class Signal(ctypes.Structure):
    """The numbers that a rank and its monitor share through a mapped file."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            "pid",
            "ticks",  # grows with every sign of progress
            "step",
            "phase",
            "collectives",
            "waiting",  # inside one of the trainer's own collectives
            "patient",  # inside work that is long by nature, such as compilation
            "saving",  # a checkpoint is being written in the background
            "workers",  # how many loader workers have been started
            "released",  # a Python call has returned, and the process is its caller's again
            "cancelled",  # the user asked for the end, so a death is no failure
            "grace_until",  # in the clock's milliseconds: silence counts as progress until then
            "gpu_step",  # where the GPU stands, which may be well behind the host
            "gpu_phase",
            "gpu_busy",
            "gpu_ticks",
            "gpu_asked_at",  # later than gpu_answered_at while a query to the GPU has not returned
            "gpu_answered_at",
            "forward_collectives",  # called in those phases of gpu_step
            "backward_collectives",
            "sharded",  # the passes exchange weights, and the marks tell those waits from the GPU's own work
            "fast_path",  # the bit of the fast path that the host is in
            "fast_paths_in_use",  # the bits of those that may have work in the GPU's queue
            "reads_marks",  # the marks' thread is querying the GPU
            "dump_requests",  # raised by the monitor, to ask for the flight recorder's entries
        )
    ] + [("given", ctypes.c_char * _GIVEN_BYTES)]  # what the running reward function was given, as UTF-8


def milliseconds() -> int:
    """Read a clock that all processes of a node share."""
    return int(time.monotonic() * 1000)


def map_signal(path: Path) -> Signal:
    with open(path, "a+b") as file:
        file.truncate(ctypes.sizeof(Signal))
        return Signal.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(Signal)))


class Heartbeat:
    """Publishes a rank's progress, and adds up the time in each phase. With no path, nothing is published."""

    def __init__(self, path: Path | None = None) -> None:
        self.signal = map_signal(path) if path else Signal()
        self.signal.pid = os.getpid()
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.phase = PHASES[0]
        self.count_collectives: Callable[[], int] = int
        self._since = time.perf_counter()

    def enter(self, phase: str, step: int | None = None) -> None:
        now = time.perf_counter()
        self.seconds[self.phase] += now - self._since
        self.phase = phase
        self._since = now
        signal = self.signal
        signal.phase = _PHASE_NUMBERS[phase]
        signal.ticks += 1
        if step is not None:
            signal.step = step
            signal.collectives = self.count_collectives()

    def tick(self) -> None:
        self.signal.ticks += 1

    @contextmanager
    def grace(self, seconds: float) -> Iterator[None]:
        """Count silence as progress for `seconds`, as while CUDA starts. CPU use is no sign there, as waits spin."""
        before = self.signal.grace_until
        self.signal.grace_until = max(before, milliseconds() + int(seconds * 1000))
        try:
            yield
        finally:
            self.signal.grace_until = before
            self.tick()

    @contextmanager
    def inside(self, fast_path: str) -> Iterator[None]:
        """Record that a fault in this block may be the fast path's. An exception leaves that set, as evidence."""
        before = self.signal.fast_path
        self.signal.fast_path = FAST_PATHS[fast_path]
        self.signal.fast_paths_in_use |= FAST_PATHS[fast_path]
        yield
        self.signal.fast_path = before

    @contextmanager
    def rewarding(self) -> Iterator[None]:
        before = self.phase
        self.enter(before if before == "evaluation" else "reward")
        yield
        self.enter(before)

    @contextmanager
    def showing(self, given: str) -> Iterator[None]:
        """A reward function may hang where no Python runs, so the monitor must know its input beforehand."""
        before = self.signal.given
        self.signal.given = given.replace("\0", "").encode(errors="replace")[:_GIVEN_BYTES]
        try:
            yield
        finally:
            self.signal.given = before

    def give_up(self, fast_path: str) -> None:
        self.signal.fast_paths_in_use &= ~FAST_PATHS[fast_path]

    @contextmanager
    def flag(self, name: str) -> Iterator[None]:
        """Set the flag `waiting`, `patient` or `saving` within this block. An exception leaves it set, as evidence."""
        setattr(self.signal, name, getattr(self.signal, name) + 1)
        yield
        setattr(self.signal, name, getattr(self.signal, name) - 1)
        self.tick()

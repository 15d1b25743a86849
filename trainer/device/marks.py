"""Marks are CUDA events in the GPU's queue. With them a rank publishes its GPU's progress and times its phases."""

import itertools
import logging
import statistics
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from trainer.device.cuda_queue import CudaQueue
from trainer.errors import first_line
from trainer.threads import at_work
from trainer.watch.heartbeat import PHASES, Heartbeat, milliseconds

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_KEPT = 8192  # a sharded pass has eight for each block
_TIMED_STEPS = 24


class Mark(NamedTuple):
    """A place in a GPU's queue, and the step and phase that the host was in when it put it there."""

    step: int
    phase: str  # the phase that begins here; after a step's end it is "data"
    event: Any
    collectives: int
    replayed: bool


class Marks:
    """Records and follows the marks. It does nothing before `start`, or after any error."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._queue: CudaQueue | None = None
        self._recent: deque[Mark] = deque(maxlen=_KEPT)
        self._in_graph: list[Mark] = []
        self._capturing = False
        self._no_capture = threading.Lock()
        self._closed = threading.Event()
        self._standing: Mark | None = None
        self._timed_step = 0
        self._thread: threading.Thread | None = None
        self.problem: str | None = None

    def start(self, device: torch.device) -> None:
        with self._heartbeat.inside("marks"):
            try:
                # A graph goes on writing to the queue's note after the marks have been turned off.
                self._kept_for_graphs = queue = CudaQueue(device)
                queue.prove()
            except Exception as error:
                self.problem = first_line(error)
                text = "the watchdog follows only the host and not the GPU, whose marks failed: %s"
                return log.warning(text, self.problem, extra={"this_rank_only": True})
        self._queue = queue
        self._thread = threading.Thread(target=self._follow, args=[queue], name="trainer-marks", daemon=True)
        self._thread.start()

    def record(self, phase: str, replayed: bool = False) -> None:
        if queue := self._queue:
            try:
                if self._capturing:
                    queue.note(PHASES.index(phase))
                event = queue.mark(self._capturing)
            except Exception as error:
                return self._turn_off(error)
            mark = Mark(self._heartbeat.signal.step, phase, event, self._heartbeat.count_collectives(), replayed)
            (self._in_graph if self._capturing else self._recent).append(mark)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with self._no_capture:  # querying a stream would spoil its capture
            self._in_graph = []
            self._capturing = True
            try:
                yield
            finally:
                self._capturing = False

    def close(self) -> None:
        self._queue = None
        signal = self._heartbeat.signal
        signal.gpu_asked_at = signal.gpu_answered_at = signal.reads_marks = 0
        self._closed.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(1)

    def _turn_off(self, error: Exception) -> None:
        self.problem = first_line(error)
        log.info("the watchdog no longer sees the GPU: %s", self.problem, extra={"file_only": True})
        self.close()

    def _follow(self, queue: CudaQueue) -> None:
        signal = self._heartbeat.signal
        try:
            queue.attach_thread()
            while not self._closed.wait(_POLL_SECONDS):
                with self._no_capture, at_work():
                    signal.gpu_asked_at = milliseconds()
                    signal.reads_marks = 1
                    self._publish(queue, list(self._recent))
                    signal.gpu_answered_at = milliseconds()
                    signal.reads_marks = 0
        except Exception as error:
            self._turn_off(error)

    def _publish(self, queue: CudaQueue, marks: list[Mark]) -> None:
        signal = self._heartbeat.signal
        passed = next((mark for mark in reversed(marks) if mark.event.query()), None)
        if passed is None:
            return
        moved = passed is not self._standing
        self._standing = passed
        signal.gpu_ticks += moved
        signal.gpu_step = passed.step
        signal.gpu_phase = PHASES.index(passed.phase)
        signal.gpu_busy = passed is not marks[-1] or (not moved and not queue.is_idle())
        if moved:
            return
        if passed.replayed and signal.gpu_busy:
            signal.gpu_phase = queue.read_note()
        own = [(mark.phase, mark.collectives) for mark in marks if mark.step == passed.step]
        called: dict[str, int] = defaultdict(int)
        for (phase, before), (_, after) in itertools.pairwise([*own, ("", self._heartbeat.count_collectives())]):
            called[phase] += after - before
        signal.forward_collectives = called["forward"]
        signal.backward_collectives = called["backward"]

    def seconds(self) -> dict[str, float] | None:
        """Return the GPU's mean time in each phase over recent steps. This may wait for the step that is queued."""
        marks = list(self._recent)
        if not self._queue:
            return None
        try:
            ends = [place for place, mark in enumerate(marks) if mark.phase == "data" and mark.step > self._timed_step]
            steps = [marks[start : end + 1] for start, end in itertools.pairwise(ends[-_TIMED_STEPS:])]
            steps = [step for step in steps if step[1].phase == "forward" and step[-1].event.query()]
            if not steps:
                return None
            self._timed_step = steps[-1][0].step
            in_graph = {}
            if any(step[1].replayed for step in steps):  # a graph's own marks know only its latest replay
                self._in_graph[-1].event.synchronize()
                in_graph = _between(self._in_graph)
            times = [{**_between(step), **(in_graph if step[1].replayed else {})} for step in steps]
            return {phase: statistics.fmean(step.get(phase, 0.0) for step in times) for phase in PHASES}
        except Exception as error:
            self._turn_off(error)
            return None


def _between(marks: list[Mark]) -> dict[str, float]:
    times: dict[str, float] = defaultdict(float)
    for mark, following in itertools.pairwise(marks):
        times[mark.phase] += mark.event.elapsed_time(following.event) / 1000
    return times

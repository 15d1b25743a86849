"""Queues that run behind the host.

Values are computed at once, and a stream only keeps the time at which a GPU would be done with them. Long kernels
and late ranks move that time ahead of the clock. Events pass at it, and a sync waits for it.
"""

import functools
import math
import os
import sys
import threading
import time
import types

import torch

from simulated_gpu import driver
from simulated_gpu.patching import replace

NEVER = math.inf
_CYCLES_A_SECOND = 1.5e9
_ASSERT_SECONDS = 0.3  # until the host hears of a failed assertion

_thread, _streams = threading.local(), []
state = types.SimpleNamespace(sync_is_error=False, fails_at=NEVER, is_silent=False, is_aborted=False)
syncs = []  # each wait of the main thread, as (file, function, what it waited for)


def check():
    """Every call to the driver begins with this."""
    while state.is_silent and threading.current_thread() is not threading.main_thread():
        time.sleep(0.05)
    if time.monotonic() >= state.fails_at:
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def has_passed(moment):
    return moment <= time.monotonic() or (moment == NEVER and state.is_aborted)


def _wait_until(moment):
    check()
    while not has_passed(moment):
        time.sleep(0.001)
        check()


def _note_sync(what):
    if threading.current_thread() is threading.main_thread():
        frame = sys._getframe(1)
        while frame.f_back and "/torch/" in frame.f_code.co_filename:
            frame = frame.f_back
        syncs.append((frame.f_code.co_filename, frame.f_code.co_name, what))


def _note_done(clock):
    for stream, launches in clock.items():
        stream.known_done = max(stream.known_done, launches)


class Stream:
    def __init__(self, device=None, priority=0, *, is_default=False):
        self.device = torch.device("cuda", driver.current() if device is None else driver.index_of(device))
        self.busy_until, self.is_in_collective, self.capture = 0.0, False, None
        # Launches are counted, to tell whether one stream has waited for what another wrote.
        self.launches, self.known_done, self._waited_for = 0, 0, {}
        if not is_default:
            driver.touch(self.device.index)
        _streams.append(self)

    def now(self):
        return max(time.monotonic(), self.busy_until)

    def clock(self):
        return {**self._waited_for, self: self.launches}

    def comes_after(self, other, launch):
        return other is self or launch <= max(other.known_done, self._waited_for.get(other, 0))

    def submit(self, work):
        """For what takes time or tells the time. A capture keeps it for its replays."""
        check()
        if self.capture:
            return self.capture.add(work)
        work(self)
        if driver.settings.blocks_launches:
            _wait_until(self.busy_until)

    def occupy(self, seconds):
        self.busy_until = self.now() + seconds

    def fail_assertion(self):
        state.fails_at, self.busy_until = min(state.fails_at, self.now() + _ASSERT_SECONDS), NEVER

    def _refuse_in_capture(self):
        if self.capture:
            self.capture.is_spoilt = True
            raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")

    def wait_on_host(self, what):
        if state.sync_is_error:
            raise RuntimeError("called a synchronizing CUDA operation")
        self._refuse_in_capture()
        _note_sync(what)
        _wait_until(self.busy_until)
        _note_done(self.clock())

    def synchronize(self):
        self.wait_on_host("a stream")

    def query(self):
        check()
        self._refuse_in_capture()
        return has_passed(self.busy_until) and not self.is_in_collective

    def is_capturing(self):
        return self.capture is not None

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        self.busy_until = max(self.busy_until, event.passes_at)
        for stream, launches in event.clock.items():
            self._waited_for[stream] = max(self._waited_for.get(stream, 0), launches)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        if enable_timing and driver.has_fault("events"):
            raise torch.AcceleratorError("CUDA error: operation not supported")
        self._is_timed, self._is_external = enable_timing, external
        self.passes_at, self.clock, self._process = 0.0, {}, os.getpid()

    def __del__(self, own_process=os.getpid):
        if getattr(self, "clock", None) and own_process() != self._process:
            os.abort()  # freeing it calls the driver, which a fork cannot use

    def record(self, stream=None):
        stream = stream or current_stream()
        driver.touch(stream.device.index)
        if self._is_external or not stream.capture:  # any other event only orders the graph's own work
            stream.submit(self._pass)

    def _pass(self, stream):
        self.passes_at, self.clock = stream.now(), stream.clock()

    def query(self):
        check()
        return has_passed(self.passes_at)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        _note_sync("an event")
        _wait_until(self.passes_at)
        _note_done(self.clock)

    def elapsed_time(self, end_event):
        if not all(event._is_timed and event.clock and event.query() for event in (self, end_event)):
            raise RuntimeError("Both events must be timed, recorded and completed before calculating elapsed time.")
        return 1000 * (end_event.passes_at - self.passes_at)


@functools.cache
def _default_of(gpu):
    return Stream(gpu, is_default=True)


def _resolve(device):
    torch.cuda._lazy_init()
    return driver.current() if device is None else driver.index_of(device)


def default_stream(device=None):
    return _default_of(_resolve(device))


def current_stream(device=None):
    gpu = _resolve(device)
    return vars(_thread).get(str(gpu)) or _default_of(gpu)


def _set_stream(stream):
    if stream.device.index != driver.current():
        driver.set_device(stream.device.index)
    vars(_thread)[str(stream.device.index)] = stream


def wait_for_device(gpu, what):
    driver.touch(gpu)
    _note_sync(what)
    for stream in [stream for stream in _streams if stream.device.index == gpu]:
        stream._refuse_in_capture()
        _wait_until(stream.busy_until)
        _note_done(stream.clock())


def stop_answering():
    """The GPU does no more work, and a question about it never returns."""
    state.is_silent, current_stream().busy_until = True, NEVER


def end_stuck_kernels():
    state.is_aborted = True
    for stream in _streams:
        stream.busy_until = 0.0 if stream.busy_until == NEVER else stream.busy_until


def install():
    replace(torch.Tensor, record_stream=lambda tensor, stream: None)
    replace(
        torch._C,
        _cuda_synchronize=lambda: wait_for_device(driver.current(), "the device"),
        _cuda_sleep=lambda cycles: current_stream().submit(lambda stream: stream.occupy(cycles / _CYCLES_A_SECOND)),
        _cuda_set_sync_debug_mode=lambda mode: setattr(state, "sync_is_error", mode == 2),
        _accelerator_getStream=current_stream,
    )
    replace(
        torch.cuda,
        Stream=Stream,
        Event=Event,
        current_stream=current_stream,
        default_stream=default_stream,
        set_stream=_set_stream,
        is_current_stream_capturing=lambda: torch.cuda.is_initialized() and current_stream().is_capturing(),
    )

"""Signals and the wall-clock budget, turned into a request to stop that the ranks then agree on."""

import signal
import threading
import time
from types import FrameType
from typing import Any

import psutil

from trainer.watch.heartbeat import Heartbeat

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)


class StopRequest:
    """Within its block, a call tells whether this rank has been asked to stop."""

    def __init__(self, max_minutes: float | None, heartbeat: Heartbeat, embedded_since: float | None = None) -> None:
        self.signal_number: int | None = None
        self._heartbeat = heartbeat
        self._embedded = embedded_since is not None
        self._deadline = (embedded_since or psutil.Process().create_time()) + max_minutes * 60 if max_minutes else None
        self._previous: dict[signal.Signals, Any] = {}

    def __call__(self) -> bool:
        return self.signal_number is not None or (self._deadline is not None and time.time() > self._deadline)

    def __enter__(self) -> "StopRequest":
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        handled = [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]
        handled *= threading.current_thread() is threading.main_thread()
        self._previous = {number: signal.signal(number, self._on_signal) for number in handled}
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # torchrun signals the survivors of a failure, and that must not cut their reports short.
        if self.signal_number is None and error_type is None:
            for number, handler in self._previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        self.signal_number = number
        if number == signal.SIGINT and self._embedded:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        elif number == signal.SIGINT:
            # torchrun passes a second Ctrl-C on as SIGTERM. The default action works even inside a collective.
            self._heartbeat.signal.cancelled = 1
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

"""Our background threads, and forking only while none of them is at work.

A child inherits the locks that other threads hold at that moment, and nobody ever releases them.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.busy = 0

    def count(self, change: int) -> None:
        with self.changed:
            self.busy += change
            self.changed.notify_all()


_gate = _Gate()
os.register_at_fork(after_in_child=lambda: _Gate.__init__(_gate))


def start_work(work: Callable[[], object], daemon: bool = False) -> threading.Thread:
    """Start a thread that counts as at work until it ends, so that forks wait for it."""

    def run() -> None:
        try:
            work()
        finally:
            _gate.count(-1)

    _gate.count(1)
    thread = threading.Thread(target=run, daemon=daemon)
    thread.start()
    return thread


@contextmanager
def at_work() -> Iterator[None]:
    """Count the calling thread as at work within this block. Use it in threads that sleep between jobs."""
    _gate.count(1)
    try:
        yield
    finally:
        _gate.count(-1)


@contextmanager
def none_at_work() -> Iterator[None]:
    with _gate.changed:
        _gate.changed.wait_for(lambda: not _gate.busy)
        yield

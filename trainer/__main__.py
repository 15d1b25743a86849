"""The entry point: checks the config, starts the watchdog, and only then imports torch and runs a command."""

import gc
import io
import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from trainer import kubernetes
from trainer.cli.display import show_config, show_mistake
from trainer.cli.help import let_hydra_answer
from trainer.config.overrides import parse
from trainer.config.start import Start
from trainer.errors import Cancelled, OutOfReach, UserError, some
from trainer.given import Given
from trainer.launcher import Launch
from trainer.watch.client import Watch, die_with_parent

_THREAD_GRACE_SECONDS = 20


def main(given: Given | None = None, on_mistake: Callable[[UserError], None] | None = None) -> int:
    launch = Launch.from_environment()
    watch = None
    if launch.attempt_dir:
        die_with_parent()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # the locale may not be able to encode a file name
    try:
        arguments = parse(sys.argv[1:], given)
        if arguments.for_hydra or arguments.show:
            if launch.rank == 0:
                if arguments.for_hydra:
                    let_hydra_answer()
                else:
                    show_config(arguments)
            return 0
        launch.refuse_other_launchers()
        start = Start.of(arguments, launch)
        watch = Watch(launch, start.limits, start.failure_dir)
        _cancel_on_signals(watch)
        # Any import may ask whether there is a GPU. That must not start the driver, which reads its variables once.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        gc.disable()  # importing torch makes many objects and no garbage
        from trainer.cli.dispatch import dispatch

        status = dispatch(arguments, launch, watch, start)
        grace = threading.Timer(
            min(_THREAD_GRACE_SECONDS, start.limits.timeout / 2 or math.inf), _leave_threads, [status]
        )
        grace.daemon = True
        grace.start()
        return status
    except Cancelled as cancelled:
        _leave(128 + cancelled.args[0])
    except BaseException as error:
        if isinstance(error, UserError):
            if on_mistake:
                on_mistake(error)
            show_mistake(error, launch)
        elif watch is None:
            raise
        if watch:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            watch.report(error)
        may_pass = isinstance(error, OutOfReach) and kubernetes.is_batch_pod()  # a Job gives up at once after a 2
        _leave(2 if isinstance(error, UserError) and not may_pass else 1)


def _cancel_on_signals(watch: Watch) -> None:
    def cancel(number: int, _frame: FrameType | None) -> None:
        watch.heartbeat.signal.cancelled = 1
        raise Cancelled(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, cancel)


def _leave_threads(status: int) -> None:
    """Exit despite running threads. Python would wait for them, and the watchdog would call that a failure."""
    if left := [t.name for t in threading.enumerate() if not t.daemon and t is not threading.main_thread()]:
        sys.stderr.write(f"warning: the job is done, and does not wait any longer for the thread {some(left)}\n")
        _leave(status)


def _leave(status: int) -> NoReturn:
    """Exit at once. An orderly exit would wait for ranks and workers that may never come."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    sys.exit(main())

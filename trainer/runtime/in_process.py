"""A session for a Python call. It runs in the caller's process, and restores that process afterwards."""

import functools
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

import torch.distributed as dist

from trainer.config.job import Job
from trainer.config.overrides import parse
from trainer.config.start import Start
from trainer.errors import JobError, UserError
from trainer.given import Given
from trainer.launcher import Launch
from trainer.report.logs import RankLog
from trainer.runtime.process_state import borrowed_process
from trainer.runtime.session import Session
from trainer.runtime.startup import open_session
from trainer.storage.files import read_json
from trainer.watch.client import Watch

_calls = itertools.count(1)


@contextmanager
def session_in_process(overrides: list[str], given: Given) -> Iterator[tuple[Job, Session]]:
    launch = Launch.from_environment(next(_calls))
    arguments = parse(overrides, given)
    began = time.time()
    if arguments.multirun or arguments.for_hydra or arguments.show:
        raise UserError("overrides takes only key=value. For a sweep, call trainer.fit in a loop.")
    if dist.is_initialized():
        raise UserError("a process group exists already, and the trainer makes its own. Leave out init_process_group.")
    launch.refuse_other_launchers()
    start = Start.of(arguments, launch)
    with borrowed_process(), ExitStack() as undo:
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        logs = RankLog(launch.rank)
        undo.callback(logs.write_to, None)
        watch = Watch(launch, start.limits, start.failure_dir, embedded=True)
        undo.callback(watch.close)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGURG, functools.partial(_raise_verdict, watch))
        session = None
        try:
            (job,), session = open_session(arguments, launch, watch, start, logs)
            session.embedded_since = began
            if job.folder:
                undo.callback(job.folder.unlock)
            yield job, session
            session.close()
        except BaseException as error:
            watch.has_failed = True
            if isinstance(error, Exception):
                watch.report(error)
            if session:
                with suppress(Exception):
                    session.abandon()
            raise


def _raise_verdict(watch: Watch, _number: int, _frame: FrameType | None) -> None:
    """The monitor interrupts each rank that has not reported a failure. One that is about to must keep its own."""
    if watch.has_failed or isinstance(sys.exc_info()[1], UserError | JobError):
        return
    verdict = read_json(watch.folder.concluded)
    if verdict.get("kind") == "input":
        raise UserError(verdict["message"])
    cause = verdict.get("message", "the job made no progress")
    raise JobError(verdict.get("kind", "hang"), f"{cause}; the verdict is in the run's failure.json", "")

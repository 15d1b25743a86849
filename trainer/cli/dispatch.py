"""Joins the ranks, and runs the module of this package that `command` names."""

import importlib
import signal

from trainer import kubernetes
from trainer.config.overrides import Arguments
from trainer.config.start import Start
from trainer.launcher import Launch
from trainer.report.logs import RankLog
from trainer.runtime.startup import open_session
from trainer.watch.client import Watch


def dispatch(arguments: Arguments, launch: Launch, watch: Watch, start: Start) -> int:
    jobs, session = open_session(arguments, launch, watch, start, RankLog(launch.rank))
    name = "sweep" if arguments.multirun else jobs[0].config.command
    command = importlib.import_module(f"{__package__}.{name}")  # only this command's libraries are imported
    status = command.run(jobs if arguments.multirun else jobs[0], session)
    session.close()
    is_paused = session.is_unfinished and not status and kubernetes.is_batch_pod()
    if is_paused:
        status = kubernetes.pause()
    if status:  # when one rank exits with a failure, torchrun sends the others SIGTERM, which is no new failure
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Under torchrun, any other status than 0 would restart a job that was asked to stop.
    return 128 + session.stop_signal if session.stop_signal and not (launch.distributed or is_paused) else status

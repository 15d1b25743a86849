"""command=train: start a run, or continue the one that run.dir holds."""

from trainer.config.job import Job
from trainer.export.base import merge_base
from trainer.runtime.session import Session
from trainer.training.trainer import train


def run(job: Job, session: Session) -> int:
    train(job, session, merge_base)
    return int(session.wants_restart)

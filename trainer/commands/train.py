"""command=train: start a run, or continue the one that run.dir holds."""

from trainer.api.session import Session
from trainer.api.training import train
from trainer.job import Job


def run(job: Job, session: Session) -> int:
    train(job, session)
    return int(session.wants_restart)

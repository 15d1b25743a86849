"""A training job's mirror, as all ranks see it. Rank 0 does the work, and a job without a mirror does nothing."""

from contextlib import ExitStack, suppress

from trainer.config.job import Job
from trainer.errors import JobError, UserError
from trainer.mirror.client import Mirror
from trainer.runtime.session import Session

_SECONDS_AFTER_FAILURE = 15  # the watchdog gives a rank that is saving 25


class Mirroring(ExitStack):
    """Holds the mirror from `claim` to the end of its block. All ranks make each call."""

    def __init__(self, job: Job, session: Session) -> None:
        super().__init__()
        self._job = job
        self._session = session
        self._world = session.world
        self._mirror: Mirror | None = None

    def claim(self) -> None:
        """Call this once the folder is locked. The folder then has all that the mirror has."""
        if self._job.config.run.mirror:
            self._world.on_first(self._claim)

    def _claim(self) -> None:
        job = self._job
        url = job.config.run.mirror
        assert job.folder and url
        began_in = job.saved and job.saved["run"]["dir"]
        is_copy = job.folder.holds_run() and began_in != str(job.folder.path)
        if is_copy and job.saved and job.saved["run"].get("mirror") and "run.mirror" not in job.overrides:
            raise UserError(
                f"this run comes from {began_in}, and a copy would overwrite the mirror of the original. Give "
                f"run.mirror={url} to go on writing there, or another URL, or run.mirror=null."
            )
        session = self._session
        mirror = Mirror(url, job.folder, session.watch, job.config.watch.timeout, session.allowed_cores)
        self._mirror = self.enter_context(mirror)
        self._mirror.claim()

    def follow(self) -> None:
        if self._mirror:
            self._mirror.follow()

    def is_lost(self) -> bool:
        return self._mirror is not None and self._mirror.is_lost()

    def finish(self) -> None:
        """Wait for the upload, and end the job as a failure if the mirror lacks anything."""
        if self._job.config.run.mirror:
            self._world.heartbeat.enter("checkpoint")
            self._world.on_first(lambda: self._mirror.finish() if self._mirror else None)

    def salvage(self) -> None:
        """After a failure, give the last checkpoint a moment to arrive. This waits for no other rank."""
        if self._mirror:
            with self._world.heartbeat.flag("saving"), suppress(JobError):
                self._mirror.finish(_SECONDS_AFTER_FAILURE)

"""The run's folder at the start of a job. Nothing in it changes until the config, the data and the checkpoint fit."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainer.checkpoint.files import newest_checkpoint, settle_on
from trainer.checkpoint.weights import Weights
from trainer.config.job import Job
from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.migrations import migrated_checkpoint
from trainer.report.metrics_file import read_rows
from trainer.report.trackers import require_trackers
from trainer.runtime.fault_replay import replay_command
from trainer.runtime.session import Session
from trainer.state.train_state import TrainState
from trainer.storage.files import read_json
from trainer.storage.run_folder import RunFolder
from trainer.training.reopening import keep_model
from trainer.training.resume import review_monitor

log = logging.getLogger(__name__)


@contextmanager
def claiming(job: Job, folder: RunFolder, session: Session) -> Iterator[None]:
    """Lock the folder. It becomes this job's if the block succeeds, and is left as it was otherwise."""
    world = session.world
    watch = session.watch
    world.heartbeat.enter("start-up", 0)
    replay = replay_command(session.rendezvous.launch, folder)
    watch.configure(**dataclasses.asdict(job.config.watch), run_dir=str(folder.path), owns_run=False, replay=replay)
    world.on_first(lambda: require_trackers(job.config.log.to))
    world.on_first(folder.lock)
    watch.configure(locked=True)
    try:
        yield
    except BaseException:
        folder.unlock()
        watch.configure(locked=False)
        raise
    watch.configure(owns_run=True)
    session.logs.write_to(folder.logs)


def read_resume_point(folder: RunFolder, verify: bool) -> Weights | None:
    """Read the newest undamaged checkpoint. A run that never saved starts over; one that lost its files is refused."""
    if found := newest_checkpoint(folder, verify):
        path, content = found
        return dataclasses.replace(Weights.of_checkpoint(path, content), checkpoint=migrated_checkpoint(content))
    logged = max((row["step"] for row in read_rows(folder.metrics)), default=0)
    if logged and (not folder.checkpoints.is_dir() or read_json(folder.summary).get("status") == "finished"):
        raise UserError(
            f"the run in {folder.path} reached step {logged}, and its checkpoints are gone. Copy checkpoints/ too, "
            "or start a new run.dir."
        )
    if logged:
        log.warning("the run reached step %d but has no checkpoint, so it starts over. Its log moves to logs/.", logged)
    return None


def begin(
    job: Job, config: Config, state: TrainState, *, checkpoint: Path | None, files: dict[str, bytes]
) -> dict[str, Any]:
    """On rank 0, write what a run starts with. Return the progress, which a changed train.monitor may have changed."""
    folder = job.folder
    assert folder
    progress = review_monitor(config, folder, state.progress).state_dict()
    try:
        folder.begin(job.config_text)
        for name, content in files.items():
            (folder.path / name).write_bytes(content)
        keep_model(job, folder, state.model, state.facts["info"])
        if checkpoint:
            settle_on(folder, checkpoint, progress)
        elif folder.metrics.exists() and folder.metrics.stat().st_size:
            folder.metrics.rename(folder.logs / f"metrics-{len(list(folder.logs.glob('metrics-*'))) + 1}.jsonl")
    except OSError as error:
        raise UserError(f"cannot write to run.dir={folder.path}: {error.strerror}. Free some space.") from None
    return progress

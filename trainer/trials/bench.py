"""Where trials of a job run: each is a new run in a hidden folder, with its own copy of the caller's objects."""

import copy
import gc
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from trainer.config.job import Job
from trainer.errors import UserError, first_line
from trainer.export.base import merge_base
from trainer.given import TARGET, Given
from trainer.parallel.world import World
from trainer.runtime.session import Session
from trainer.storage.run_folder import RunFolder

Changes = Mapping[str, Any]  # values by their dotted keys


class Bench:
    """All ranks enter its block. No run is read from it but the job's own, and none is changed."""

    def __init__(self, job: Job, session: Session) -> None:
        self._job = job
        self.session = session

    def __enter__(self) -> "Bench":
        self.folder = RunFolder(self.session.world.on_first(self._make_folder))
        self._weights = self.session.world.on_first(self._starting_weights)
        try:
            self.session.world.on_first(lambda: merge_base(self.job({}, with_objects=False)))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self.session.world.rank == 0:
            shutil.rmtree(self.folder.path, ignore_errors=True)

    def _make_folder(self) -> str:
        """It lies beside the run's, where all ranks of a sharded job can see it and there is room for a checkpoint."""
        run = self._job.folder
        places = [*(run.path.parents if run else ()), Path("runs").absolute(), Path.cwd()]
        place = next((path for path in places if path.is_dir() and os.access(path, os.W_OK)), None)
        folder = tempfile.mkdtemp(prefix=".trial-", dir=place)
        for pickle in run.path.glob("*.pickle") if run else ():
            shutil.copy(pickle, folder)
        return folder

    def _starting_weights(self) -> str | None:
        """The pickle of a model that `fit` was given has no values, so such a model starts from the run's."""
        job = self._job
        is_pickled = job.config.model["_target_"] == TARGET and "model" not in job.given.objects
        if is_pickled and job.folder and not job.config.weights:
            return str(job.folder.checkpoints / "last.pt")
        return job.config.weights

    def job(self, changes: Changes, with_objects: bool = True) -> Job:
        """Return the job as a new run with these changes."""
        job = self._job
        config = copy.deepcopy(job.config)
        tree = copy.deepcopy(job.tree)
        own = {"command": "train", "run.dir": str(self.folder.path), "run.mirror": None, "train.max_steps": None}
        for key, value in {**own, "weights": self._weights, **changes}.items():
            section, _, name = key.rpartition(".")
            holder = getattr(config, section) if section else config
            (holder if isinstance(holder, dict) else vars(holder))[name] = value
            if key in own:
                (tree[section] if section else tree)[name] = value
        given = _copied(job.given) if with_objects else job.given
        return Job(job.name, config, tree, None, job.overrides, [], given)

    @contextmanager
    def trial(self, is_alone: bool = False) -> Iterator[Session]:
        """Yield the session for one trial, and then free what it has built. `is_alone` leaves out the other ranks."""
        session = replace(self.session, cleanup=ExitStack())
        if is_alone:
            session.world = World(session.world.device, session.world.heartbeat)
        logging.disable(logging.WARNING)  # each trial would say again what a run says at its start
        try:
            with session.cleanup:
                yield session
        finally:
            logging.disable(logging.NOTSET)
            session.world.marks.close()
            gc.collect()  # the model is part of a reference cycle

    def forget_checkpoints(self) -> None:
        """Make the next trial a new run again. All ranks must call it."""
        self.session.world.on_first(lambda: shutil.rmtree(self.folder.checkpoints, ignore_errors=True))


def _copied(given: Given) -> Given:
    """Training changes the model, the task, the hooks and a stream. Other data may be large, and is shared."""
    changing = {
        key: value
        for key, value in given.objects.items()
        if not key.startswith("data.") or isinstance(value, IterableDataset)
    }
    try:
        copies = copy.deepcopy(changing)
    except Exception as error:
        raise UserError(
            f"each trial needs a copy of the objects that fit was given, and deepcopy fails ({first_line(error)}). "
            "Name them in the config instead, as in model=custom model._target_=my.Net."
        ) from None
    return replace(given, objects=given.objects | copies)

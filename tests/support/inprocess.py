"""A training step, or a whole command, in this process."""

import gc
import importlib
import json
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from trainer.given import Given
from trainer.parallel.world import World
from trainer.runtime.in_process import session_in_process
from trainer.training.trainer import Trainer
from trainer.watch.client import Watch
from trainer.watch.heartbeat import Heartbeat


def alone(device="cpu"):
    return World(torch.device(device), Heartbeat())


@contextmanager
def unwatched():
    """Start no monitor, which is a fresh interpreter for each job. A failure then raises, and leaves no verdict."""
    folders = set()
    with (
        mock.patch.object(Watch, "_ensure_monitor", lambda watch: folders.add(watch.folder.path)),
        mock.patch.object(Watch, "report"),
    ):
        try:
            yield
        finally:
            for folder in folders if "TORCHELASTIC_RUN_ID" not in os.environ else ():  # ranks share theirs
                shutil.rmtree(folder)


@contextmanager
def trainer_of(objects, *overrides):
    """A Trainer that is set up, and has no folder. `objects` are by config key, such as model or data."""
    with unwatched(), session_in_process(["devices=cpu", *overrides], Given(objects)) as (job, session):
        yield Trainer(job, session)


def command(overrides):
    with session_in_process([*map(str, overrides)], Given()) as (job, session):
        importlib.import_module(f"trainer.cli.{job.config.command}").run(job, session)


def here(*overrides):
    """A command in this process, which has imported transformers once. Mistakes raise."""
    gc.freeze()  # a job's collections would go through all that is imported
    with unwatched():
        command([*overrides, "devices=cpu"])


if __name__ == "__main__":  # a rank of harness.in_turn
    for words in json.loads(Path("jobs.json").read_text()):
        command([*sys.argv[1:], *words])

"""A training step, or a whole command, in this process."""

import importlib
import json
import sys
from pathlib import Path

import torch

from trainer.engine.parts import Parts
from trainer.engine.preparing import assemble
from trainer.engine.task import BoundTask
from trainer.loader.indexed import IndexedLoader
from trainer.loader.split import OpenSplit
from trainer.parallel.world import World
from trainer.protocols import DataInfo
from trainer.runtime.in_process import embedded
from trainer.watch.heartbeat import Heartbeat


def alone(device="cpu"):
    return World(torch.device(device), Heartbeat())


def training_of(model, task, dataset, config):
    world = alone()
    loaders = {"train": IndexedLoader(OpenSplit.of(dataset), world, config.loader)}
    return assemble(Parts(DataInfo(), model, BoundTask.of(task)), loaders, config, config.train.precision, world)


def take_step(training, step, **requests):
    return training.step(step, training.loaders["train"].read(training.sampler.micro_batches(step)), **requests)


def command(overrides):
    with embedded([*map(str, overrides)], {}) as (job, session):
        importlib.import_module(f"trainer.cli.{job.config.command}").run(job, session)


def here(*overrides):
    """A command in this process, which has imported transformers once. Mistakes raise."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on tiny models, more would only spin, and slow the test that runs beside
    try:
        command([*overrides, "devices=cpu"])
    finally:
        torch.set_num_threads(threads)


if __name__ == "__main__":  # a rank of harness.in_turn
    for words in json.loads(Path("jobs.json").read_text()):
        command([*sys.argv[1:], *words])

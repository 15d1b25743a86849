"""A training step put together in this process, with no command around it."""

import torch

from trainer.api.parts import Parts
from trainer.api.preparing import assemble
from trainer.distributed.world import World
from trainer.engine.task import BoundTask
from trainer.feed.indexed import IndexedFeed
from trainer.feed.split import OpenSplit
from trainer.protocols import DataInfo
from trainer.watch.beacon import Beacon


def alone(device="cpu"):
    return World(torch.device(device), Beacon())


def training_of(model, task, dataset, config):
    world = alone()
    feeds = {"train": IndexedFeed(OpenSplit.of(dataset), world, config.loader)}
    return assemble(Parts(DataInfo(), model, BoundTask.of(task)), feeds, config, config.train.precision, world)


def take_step(training, step, **requests):
    return training.step(step, training.feeds["train"].read(training.plan.slots(step)), **requests)

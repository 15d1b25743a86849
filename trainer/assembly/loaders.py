"""Choosing a loader for each split."""

import math
from collections.abc import Callable
from typing import Any

from trainer.config.schema import Config
from trainer.device import host
from trainer.loader.base import Loader
from trainer.loader.choice import count_workers
from trainer.loader.indexed import IndexedLoader
from trainer.loader.resident import fits, proven_loader
from trainer.loader.sampler import ceil_div
from trainer.loader.split import EpochTeller, OpenSplit
from trainer.loader.stream import StreamLoader
from trainer.loader.workers import Workers
from trainer.parallel.world import World
from trainer.protocols import DataInfo
from trainer.runtime.session import Session


def build_loaders(
    splits: dict[str, OpenSplit],
    config: Config,
    info: DataInfo,
    session: Session,
    check: Callable[[Any], object] | None = None,
) -> dict[str, Loader]:
    """Build a loader for each split. They share one set of workers, whose number suits the first split."""
    world = session.world
    setup = session.watch.worker_setup
    session.worker_count = _worker_count(next(iter(splits.values())), config, info, session)
    workers = None
    if session.worker_count:
        workers = Workers(session.worker_count, config.loader, world, setup)
        session.cleanup.callback(workers.close)
    epochs = EpochTeller()
    loaders: dict[str, Loader] = {}
    for name, split in splits.items():
        if split.is_stream:
            stream = StreamLoader(name, split, config, world, check=check, worker_setup=setup)
            session.cleanup.callback(stream.close)
            loaders[name] = stream
        elif _may_reside(split, config, world) and (resident := proven_loader(name, split, world, check)):
            loaders[name] = resident
        else:
            loaders[name] = IndexedLoader(split, world, config.loader, check=check, workers=workers, epochs=epochs)
    return loaders


def _worker_count(split: OpenSplit, config: Config, info: DataInfo, session: Session) -> int:
    world = session.world
    samples = ceil_div(config.train.batch_size, world.size)
    if isinstance(config.train.micro_batch_size, int):
        samples = min(samples, config.train.micro_batch_size)
    return count_workers(
        config,
        split,
        batch_values=samples * (math.prod(info.input_shape) if info.input_shape else split.media_bytes) or None,
        cores=session.own_cores(),
        shared_bytes=host.free_shared_memory() / world.local_size,
        on_gpu=world.on_gpu,
    )


def _may_reside(split: OpenSplit, config: Config, world: World) -> bool:
    """Whether the split is to be kept whole on the device. This is a collective."""
    if world.on_gpu and not config.train.fast_paths:
        return False
    wants_workers = not world.on_gpu and config.data.get("workers", 0) not in (0, "auto")
    is_cropped_on_device = split.resident is not None and split.resident.draw is not None
    if wants_workers and not is_cropped_on_device:
        return False
    return fits(split, config.loader.resident_share, world)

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
from trainer.loader.split import OpenSplit
from trainer.loader.stream import StreamLoader
from trainer.loader.workers import Workers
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
    world, size = session.world, config.train.micro_batch_size
    share = ceil_div(config.train.batch_size, world.size)
    samples = min(share, size) if isinstance(size, int) else share
    values = samples * math.prod(info.input_shape) if info.input_shape else None
    room = host.free_shared_memory() / world.local_size
    count = session.worker_count = count_workers(
        config, next(iter(splits.values())), values, session.own_cores(), room, world.on_gpu
    )
    workers = Workers(count, config.loader, world, session.watch.worker_setup)
    session.cleanup.callback(workers.close)
    wants_workers = not world.on_gpu and config.data.get("workers", 0) not in (0, "auto")
    allowed = config.loader.resident_share * (config.train.fast_paths or not world.on_gpu)
    loaders: dict[str, Loader] = {}
    for name, split in splits.items():
        may_reside = not wants_workers or (split.resident and split.resident.draw)
        if split.is_stream:
            loaders[name] = stream = StreamLoader(name, split, config, world, check, session.watch.worker_setup)
            session.cleanup.callback(stream.close)
        elif may_reside and fits(split, allowed, world) and (loader := proven_loader(name, split, world, check)):
            loaders[name] = loader
        else:
            loaders[name] = IndexedLoader(split, world, config.loader, check, workers if count else None)
    return loaders

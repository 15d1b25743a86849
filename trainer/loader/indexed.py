"""A map-style dataset's samples, collated into batches in this process or in workers."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from trainer.config.schema import LoaderConfig
from trainer.loader.base import Loaded, load
from trainer.loader.sampler import MicroBatch
from trainer.loader.split import EpochTeller, OpenSplit
from trainer.loader.workers import Workers
from trainer.parallel.world import World

log = logging.getLogger(__name__)

_GROWING = (
    "a loader worker's own memory has grown by %d MB, and keeps growing. Reading a large Python list or dict copies it "
    "into each worker: keep paths and labels in NumPy arrays or tensors, or lower data.workers."
)


class IndexedLoader:
    """Reads samples by their indices. It skips and reports those that cannot be read."""

    regular = False

    def __init__(
        self,
        split: OpenSplit,
        world: World,
        config: LoaderConfig,
        check: Callable[[Any], object] | None = None,
        workers: Workers | None = None,
        epochs: EpochTeller | None = None,
    ) -> None:
        self.split = split
        self._world = world
        self._max_unreadable = config.max_unreadable
        self._check = check
        self._workers = workers
        self._epochs = epochs or EpochTeller()
        self._has_warned = False
        self.unreadable: dict[str, None] = {}
        self._number = workers.add(split) if workers else 0
        self._peeked: Loaded | None = None

    def peek(self, micro_batch: MicroBatch) -> Any:
        if self._workers:
            (loaded,) = self._workers.read(self._number, [micro_batch])
        else:
            loaded = self._peeked = self._load(micro_batch)
        return self._decoded(loaded).batch

    def _decoded(self, loaded: Loaded) -> Loaded:
        decode = self.split.decode_on_device
        world = self._world
        if decode is None or loaded.batch is None:
            return loaded
        with world.heartbeat.inside("decoding"):
            batch, failed = world.on_side_stream(lambda: decode(loaded.batch, world.device))
        places = [place for place in range(len(loaded.micro_batch.samples)) if place not in loaded.unreadable]
        undecodable = {places[number]: reason for number, reason in failed.items()}
        return loaded._replace(batch=batch, unreadable=loaded.unreadable | undecodable)

    def _load(self, micro_batch: MicroBatch) -> Loaded:
        """Load the micro-batch, unless `peek` has just done so."""
        peeked = self._peeked
        self._peeked = None
        if (
            peeked
            and peeked.micro_batch.step_seed == micro_batch.step_seed
            and np.array_equal(peeked.micro_batch.samples, micro_batch.samples)
        ):
            return peeked
        return load(self.split, micro_batch, self._epochs)

    def read(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        items = self._workers.read(self._number, micro_batches) if self._workers else map(self._load, micro_batches)
        for item in map(self._decoded, items):
            if item.worker_growth_mb and not self._has_warned:
                self._has_warned = True
                log.warning(_GROWING, item.worker_growth_mb)
            for reason in item.unreadable.values():
                if reason not in self.unreadable and len(self.unreadable) <= self._max_unreadable:
                    self.unreadable[reason] = None
                    log.warning("skipping %s", reason, extra={"this_rank_only": True})
            if self._check and item.batch is not None:
                self._check(item.batch)
            yield item

    def finish(self, batch: Any) -> Any:
        return self.split.finish(batch)

"""A map-style dataset's samples, collated into batches in this process or in workers."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from trainer.config import LoaderConfig
from trainer.feed.loaded import Loaded, load
from trainer.feed.plan import Slot
from trainer.feed.split import OpenSplit
from trainer.feed.workers import Workers

log = logging.getLogger(__name__)


class IndexedFeed:
    regular = False

    def __init__(
        self,
        split: OpenSplit,
        config: LoaderConfig,
        check: Callable[[Any], object] | None = None,
        workers: Workers | None = None,
    ) -> None:
        self.split, self._max_unreadable, self._check, self._workers = split, config.max_unreadable, check, workers
        self.unreadable: dict[str, None] = {}
        self._number = workers.add(split) if workers else 0
        self._peeked: Loaded | None = None

    def peek(self, slot: Slot) -> Any:
        if self._workers:
            (loaded,) = self._workers.read(self._number, [slot])
            return loaded.batch
        self._peeked = self._load(slot)
        return self._peeked.batch

    def _load(self, slot: Slot) -> Loaded:
        peeked, self._peeked = self._peeked, None
        if peeked and peeked.slot.step_seed == slot.step_seed and np.array_equal(peeked.slot.samples, slot.samples):
            return peeked
        return load(self.split, slot)

    def read(self, slots: Iterable[Slot]) -> Iterator[Loaded]:
        for item in self._workers.read(self._number, slots) if self._workers else map(self._load, slots):
            for reason in item.unreadable.values():
                if reason not in self.unreadable and len(self.unreadable) <= self._max_unreadable:
                    self.unreadable[reason] = None
                    log.warning("skipping %s", reason, extra={"this_rank_only": True})
            if self._check and item.batch is not None:
                self._check(item.batch)
            yield item

    def finish(self, batch: Any) -> Any:
        return self.split.finish(batch)

"""Turns slots into batches, in this process or in workers that last for the whole run."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from trainer import compat
from trainer.config import LoaderConfig
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.feed.loaded import Loaded, load
from trainer.feed.plan import Slot
from trainer.feed.split import OpenSplit, unchanged

log = logging.getLogger(__name__)


class _SlotReader(Dataset):
    def __init__(self, split: OpenSplit) -> None:
        self.split = split

    def __getitem__(self, slot: Slot) -> Loaded | UserError:
        try:
            return load(self.split, slot)
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback


class _Schedule:
    """A sampler whose content is set anew for each pass."""

    slots: Iterable[Slot] = ()

    def __iter__(self) -> Iterator[Slot]:
        return iter(self.slots)


class IndexedFeed:
    regular = False

    def __init__(
        self,
        split: OpenSplit,
        world: World,
        config: LoaderConfig,
        check: Callable[[Any], object] | None = None,
        workers: int = 0,
        worker_setup: Callable[[int], None] | None = None,
    ) -> None:
        self.split, self._max_unreadable, self._world, self._check = split, config.max_unreadable, world, check
        self.unreadable: dict[str, None] = {}
        self._schedule = _Schedule()
        self._workers: DataLoader | None = None
        if workers:
            self._workers = DataLoader(
                _SlotReader(split),
                batch_size=None,
                sampler=self._schedule,
                collate_fn=unchanged,
                num_workers=workers,
                worker_init_fn=worker_setup,
                multiprocessing_context=config.start_method,
                prefetch_factor=config.prefetch,
                persistent_workers=True,
                pin_memory=world.on_gpu,
                generator=torch.Generator(),  # or starting a pass would draw from the global one
            )
        self._starts_slowly = config.start_method != "fork"  # fresh interpreters must import torch

    def read(self, slots: Iterable[Slot]) -> Iterator[Loaded]:
        items = (load(self.split, slot) for slot in slots) if self._workers is None else self._from_workers(slots)
        for item in items:
            for reason in item.unreadable.values():
                if reason not in self.unreadable and len(self.unreadable) <= self._max_unreadable:
                    self.unreadable[reason] = None
                    log.warning("skipping %s", reason, extra={"this_rank_only": True})
            if self._check and item.batch is not None:
                self._check(item.batch)
            yield item

    def _from_workers(self, slots: Iterable[Slot]) -> Iterator[Loaded]:
        assert self._workers is not None
        self._schedule.slots = slots
        with self._world.beacon.flag("patient") if self._starts_slowly else nullcontext():
            items = iter(self._workers)
            first = list(itertools.islice(items, 1))
        self._starts_slowly = False
        for item in itertools.chain(first, items):
            if isinstance(item, UserError):
                raise item
            yield item

    def finish(self, batch: Any) -> Any:
        return self.split.finish_on_device(batch)

    def close(self) -> None:
        """End the workers. They ignore SIGTERM, so one that is stuck in a sample nobody needs is killed."""
        if self._workers is not None:
            compat.kill_workers(self._workers)
        self._workers = None

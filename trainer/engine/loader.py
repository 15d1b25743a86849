"""Turns slots into batches, in this process or in workers that last for the whole run."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from trainer.config import LoaderConfig
from trainer.distributed.world import World
from trainer.engine.plan import Slot
from trainer.engine.seeds import seed_host, spread
from trainer.errors import UserError
from trainer.protocols import UnreadableSample

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    slot: Slot
    batch: Any  # None if no sample could be read
    # Each skipped sample's place in the slot, and what is wrong with it.
    unreadable: dict[int, str]

    @property
    def samples(self) -> list[Any]:
        return [sample for place, sample in enumerate(self.slot.samples) if place not in self.unreadable]


def load(split: Any, slot: Slot) -> Loaded:
    if (tensors := _index_tensors(split, slot.samples)) is not None:
        return Loaded(slot, tensors, {})
    seeds = spread(slot.step_seed, slot.start, len(slot.samples))
    if hasattr(split, "fetch_batch"):
        return Loaded(slot, split.fetch_batch(slot.samples, seeds), {})
    samples, unreadable = [], {}
    for place, (index, seed) in enumerate(zip(slot.samples.tolist(), seeds.tolist(), strict=True)):
        seed_host(seed)
        try:
            samples.append(split[index])
        except UnreadableSample as error:
            unreadable[place] = str(error)
    collate = getattr(split, "collate_samples", default_collate)
    return Loaded(slot, collate(samples) if samples else None, unreadable)


def _index_tensors(split: Any, indices: np.ndarray) -> list[torch.Tensor] | None:
    """A whole batch of a TensorDataset, or of a Subset of one, unless a subclass changes what a sample is."""
    getitem = getattr(type(split), "__getitem__", None)
    if getitem is TensorDataset.__getitem__:
        return [tensor[torch.from_numpy(indices)] for tensor in split.tensors]
    if getitem is Subset.__getitem__ and isinstance(split.dataset, TensorDataset | Subset):
        return _index_tensors(split.dataset, np.array([int(split.indices[index]) for index in indices]))
    return None


class _SlotReader(Dataset):
    def __init__(self, split: Any) -> None:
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


def _unchanged(item: Any) -> Any:
    return item


class Loader:
    def __init__(
        self,
        split: Any,
        world: World,
        config: LoaderConfig,
        workers: int = 0,
        worker_setup: Callable[[int], None] | None = None,
    ) -> None:
        self.split, self.max_unreadable, self._world = split, config.max_unreadable, world
        self.unreadable: dict[str, None] = {}  # what this rank has passed over, in order
        self._finish = getattr(split, "finish_on_device", _unchanged)
        self._schedule = _Schedule()
        self._workers: DataLoader | None = None
        if workers:
            self._workers = DataLoader(
                _SlotReader(split),
                batch_size=None,
                sampler=self._schedule,
                collate_fn=_unchanged,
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
                if reason not in self.unreadable and len(self.unreadable) <= self.max_unreadable:
                    self.unreadable[reason] = None
                    log.warning("skipping %s", reason, extra={"this_rank_only": True})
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

    def to_device(self, batch: Any) -> Any:
        return self._finish(self._world.upload(batch))

    def close(self) -> None:
        """End the workers. They ignore SIGTERM, so one that is stuck in a sample nobody needs is killed."""
        iterator: Any = self._workers._iterator if self._workers is not None else None
        if iterator is not None:
            iterator._shutdown_workers()
            for worker in iterator._workers:
                worker.kill()
        self._workers = None

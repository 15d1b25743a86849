"""What every feed is, and what it yields."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from trainer.feed.plan import Slot
from trainer.feed.seeds import seed_host, spread
from trainer.feed.split import OpenSplit
from trainer.protocols import UnreadableSample


class Loaded(NamedTuple):
    slot: Slot
    batch: Any  # as it goes to the device; None if no sample could be read
    # Each skipped sample's place in the slot, and what is wrong with it.
    unreadable: dict[int, str]
    worker_growth_mb: int = 0  # set once by a worker whose own memory keeps growing

    @property
    def samples(self) -> list[Any]:
        return [sample for place, sample in enumerate(self.slot.samples) if place not in self.unreadable]


class Feed(Protocol):
    split: OpenSplit
    unreadable: dict[str, None]  # why this rank has skipped samples, in order
    regular: bool  # slots of one size always give batches of one shape

    def read(self, slots: Iterable[Slot]) -> Iterator[Loaded]:
        """On the host."""

    def finish(self, batch: Any) -> Any:
        """On the device: from what was sent there to what the task gets."""

    def peek(self, slot: Slot) -> Any:
        """The batch that `read` will give for it. This process reads no sample that it would not have read."""


def indices_and_seeds(slot: Slot) -> Tensor:
    both = np.empty((2, len(slot.samples)), np.int64)
    both[0], both[1] = slot.samples, spread(slot.step_seed, slot.start, len(slot.samples))
    return torch.from_numpy(both)


def load(split: OpenSplit, slot: Slot) -> Loaded:
    """The slot's batch, made on the host."""
    if split.resident and not split.resident.draw:
        return Loaded(slot, split.resident.take(split.resident.tensors, *indices_and_seeds(slot)), {})
    seeds = spread(slot.step_seed, slot.start, len(slot.samples))
    if split.fetch_batch:
        return Loaded(slot, split.fetch_batch(slot.samples, seeds), {})
    if split.get_samples:
        seed_host(int(seeds[0]))
        return Loaded(slot, split.collate_samples(split.get_samples(slot.samples.tolist())), {})
    samples, unreadable = [], {}
    for place, (index, seed) in enumerate(zip(slot.samples.tolist(), seeds.tolist(), strict=True)):
        seed_host(seed)
        try:
            samples.append(split.dataset[index])
        except UnreadableSample as error:
            unreadable[place] = str(error)
    return Loaded(slot, split.collate_samples(samples) if samples else None, unreadable)

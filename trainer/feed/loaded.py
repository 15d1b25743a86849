"""What every feed is, and what it yields."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from trainer.feed.plan import Slot
from trainer.feed.seeds import seed_host, spread
from trainer.feed.split import OpenSplit
from trainer.protocols import UnreadableSample


class Loaded(NamedTuple):
    slot: Slot
    batch: Any  # as it goes to the device; None if no sample could be read
    # Each skipped sample's place in the slot, and what is wrong with it.
    unreadable: dict[int, str]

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

    def close(self) -> None: ...


def load(split: OpenSplit, slot: Slot) -> Loaded:
    """The slot's batch, made on the host."""
    seeds = spread(slot.step_seed, slot.start, len(slot.samples))
    if split.rows:
        batch = split.rows.take(torch.from_numpy(slot.samples), torch.from_numpy(seeds.astype("int64")))
        return Loaded(slot, batch, {})
    if split.fetch_batch:
        return Loaded(slot, split.fetch_batch(slot.samples, seeds), {})
    samples, unreadable = [], {}
    for place, (index, seed) in enumerate(zip(slot.samples.tolist(), seeds.tolist(), strict=True)):
        seed_host(seed)
        try:
            samples.append(split.dataset[index])
        except UnreadableSample as error:
            unreadable[place] = str(error)
    return Loaded(slot, split.collate_samples(samples) if samples else None, unreadable)

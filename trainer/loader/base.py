"""What every loader is, and what it yields."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from trainer.device import cuda
from trainer.loader.sampler import MicroBatch
from trainer.loader.seeds import derive, seed_host, spread
from trainer.loader.split import EpochTeller, OpenSplit
from trainer.parallel.world import World
from trainer.protocols import UnreadableSample


class Loaded(NamedTuple):
    """A micro-batch with its batch, as a loader yields it on the host."""

    micro_batch: MicroBatch
    batch: Any  # as it goes to the device; None if no sample could be read
    # Each skipped sample's place in the micro-batch, and what is wrong with it.
    unreadable: dict[int, str]
    worker_growth_mb: int = 0  # set once by a worker whose own memory keeps growing

    @property
    def samples(self) -> list[Any]:
        return [sample for place, sample in enumerate(self.micro_batch.samples) if place not in self.unreadable]


class Loader(Protocol):
    """Turns micro-batches into batches. Indexed datasets, resident ones and streams each have their own."""

    split: OpenSplit
    unreadable: dict[str, None]  # why this rank has skipped samples, in order
    regular: bool  # micro-batches of one size always give batches of one shape

    def read(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        """Load the micro-batches on the host, in order."""

    def finish(self, batch: Any) -> Any:
        """Turn what was sent to the device into the batch that the task gets."""

    def peek(self, micro_batch: MicroBatch) -> Any:
        """Return the batch that `read` will give. This process reads no sample that it would not have read anyway."""


def indices_and_seeds(micro_batch: MicroBatch) -> Tensor:
    """Return a row of the samples' indices, and a row of their seeds."""
    both = np.empty((2, len(micro_batch.samples)), np.int64)
    both[0] = micro_batch.samples
    both[1] = spread(micro_batch.step_seed, micro_batch.start, len(micro_batch.samples))
    return torch.from_numpy(both)


def seed_micro_batch(micro_batch: MicroBatch, world: World) -> None:
    """Seed dropout and the like, so that they depend on the micro-batch and not on the rank."""
    seed = derive(micro_batch.step_seed, micro_batch.index)
    seed_host(seed)
    if world.on_gpu:
        cuda.seed(world.device, seed)


def load(split: OpenSplit, micro_batch: MicroBatch, epochs: EpochTeller | None = None) -> Loaded:
    """Load and collate the micro-batch's samples on the host. With `epochs`, set_epoch is called only on a change."""
    if split.epoch_listeners:
        (epochs or EpochTeller()).enter(split, micro_batch.epoch)
    if split.resident and not split.resident.draw:
        return Loaded(micro_batch, split.resident.take(split.resident.tensors, *indices_and_seeds(micro_batch)), {})
    seeds = spread(micro_batch.step_seed, micro_batch.start, len(micro_batch.samples))
    if split.fetch_batch:
        return Loaded(micro_batch, split.fetch_batch(micro_batch.samples, seeds), {})
    if split.get_samples:
        seed_host(int(seeds[0]))
        return Loaded(micro_batch, split.collate_samples(split.get_samples(micro_batch.samples.tolist())), {})
    samples = []
    unreadable = {}
    for place, (index, seed) in enumerate(zip(micro_batch.samples.tolist(), seeds.tolist(), strict=True)):
        seed_host(seed)
        try:
            samples.append(split.dataset[index])
        except UnreadableSample as error:
            unreadable[place] = str(error)
    return Loaded(micro_batch, split.collate_samples(samples) if samples else None, unreadable)

"""Which samples each step holds, and how they are cut into micro-batches and dealt to ranks.

Everything follows from the seed and the step. So the step number is the position in the data, and every rank
knows the shape of every step without asking.
"""

import bisect
import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.config.schema import TrainConfig
from trainer.errors import UserError
from trainer.loader.order import InterleavedOrder, MixedOrder, Order, OwnOrder, across_passes
from trainer.loader.seeds import derive
from trainer.loader.split import OpenSplit

# An invariant run's micro-batches may not depend on the number of ranks.
_INVARIANT_MICRO_BATCHES = 4
_STREAM_GROUPS = 4
_MOST_EVALUATION_SAMPLES, _MOST_ON_A_GPU = 64, 1024
_GPU_EVALUATION_VALUES = 1 << 20  # as many as seven ImageNet inputs have


@dataclass(frozen=True)
class MicroBatch:
    index: int
    start: int  # its first sample's place in the global batch
    samples: Any  # indices into the split
    step_seed: int
    epoch: int = 0


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass
class BatchSampler:
    size: int
    batch_size: int
    micro_batch_size: int
    seed: int = 0
    shuffle: bool = False
    drop_last: bool = False
    # With a fixed epoch, the passes over the data follow each other with no regard to epochs.
    fixed_epoch_steps: int | None = None
    weights: Any = None
    interleave: int | None = None
    # With these, a step's samples are sorted by length, and cut into micro-batches of like padded sizes.
    lengths: np.ndarray | None = None
    most_samples: int | None = None  # in such a micro-batch
    packs: bool = False  # samples are laid end to end, so the micro-batches get like sums of lengths
    order: MixedOrder | OwnOrder | None = None

    @property
    def steps_per_epoch(self) -> int:
        if self.fixed_epoch_steps:
            return self.fixed_epoch_steps
        return self.size // self.batch_size if self.drop_last else ceil_div(self.size, self.batch_size)

    def span(self, step: int) -> tuple[int, int]:
        """Return the step's first position, counted over all passes over the data, and its number of samples."""
        if self.fixed_epoch_steps:
            return step * self.batch_size, self.batch_size
        epoch, number = divmod(step, self.steps_per_epoch)
        done = number * self.batch_size
        return epoch * self.size + done, min(self.batch_size, self.size - done)

    def dealt(self, step: int, rank: int, ranks: int) -> range:
        """The indices of the rank's micro-batches."""
        return range(rank, ceil_div(self.span(step)[1], self.micro_batch_size), ranks)

    def micro_batches(self, step: int, rank: int = 0, ranks: int = 1) -> list[MicroBatch]:
        position, samples = self.span(step)
        count = ceil_div(samples, self.micro_batch_size)
        step_seed = derive(self.seed, step, self.shuffle)
        epoch = step // self.steps_per_epoch
        if self.lengths is not None:
            chosen = self._take(position, position + samples)
            chosen = chosen[np.argsort(-self.lengths[chosen], kind="stable")]
            lengths, most = self.lengths[chosen].tolist(), self.most_samples or samples
            if self.packs:
                groups = _balanced_groups(lengths, count, most)
                chosen, cuts = chosen[np.concatenate(groups)], [0, *itertools.accumulate(map(len, groups))]
            else:
                cuts = _balanced_cuts(lengths, count, most)
            dealt = self.dealt(step, rank, ranks)
            return [
                MicroBatch(index, cuts[index], chosen[cuts[index] : cuts[index + 1]], step_seed, epoch)
                for index in dealt
            ]
        micro_batches = []
        for index in self.dealt(step, rank, ranks):
            # Even cuts: 33 samples become 16 and 17, not 32 and a lone one, which BatchNorm would refuse.
            start, stop = samples * index // count, samples * (index + 1) // count
            micro_batches.append(
                MicroBatch(index, start, self._take(position + start, position + stop), step_seed, epoch)
            )
        return micro_batches

    def work(self, micro_batch: MicroBatch) -> int:
        """Return the micro-batch's samples or padded tokens, to which its time should be proportional."""
        if self.packs and self.lengths is not None:
            return int(self.lengths[micro_batch.samples].sum())
        return len(micro_batch.samples) * (1 if self.lengths is None else int(self.lengths[micro_batch.samples].max()))

    def _take(self, start: int, stop: int) -> np.ndarray:
        part = self._order.part if self.shuffle else lambda _, start, stop: np.arange(start, stop)
        return across_passes(part, self.size, start, stop)

    @functools.cached_property
    def _order(self) -> Any:
        if self.order:
            return self.order
        if self.interleave:
            return InterleavedOrder(self.size, self.seed, self.interleave)
        return Order(self.size, self.seed, self.weights)


def _balanced_cuts(lengths: list[int], count: int, most_samples: int) -> list[int]:
    """Cut the descending lengths into `count` micro-batches, minimising the padded tokens of the largest."""

    def cuts(most_tokens: int) -> list[int]:
        found = [0]
        for later in reversed(range(count)):
            size = min(most_tokens // max(lengths[found[-1]], 1), most_samples)
            found.append(min(found[-1] + size, len(lengths) - later))
        return found

    longest = max(lengths[0], 1)
    limits = range(longest, longest * len(lengths) + 1)
    return cuts(limits[bisect.bisect_left(limits, len(lengths), key=lambda limit: cuts(limit)[-1])])


def _balanced_groups(lengths: list[int], count: int, most_samples: int) -> list[list[int]]:
    """Give each of the descending lengths to the micro-batch that has the fewest tokens, and still has room."""
    groups, loads = [list[int]() for _ in range(count)], [(0, number) for number in range(count)]
    for place, length in enumerate(lengths):
        load, number = heapq.heappop(loads)
        groups[number].append(place)
        if len(groups[number]) < most_samples:
            heapq.heappush(loads, (load + length, number))
    # Micro-batches are dealt in turn, so the lightest should go to the ranks that get one more than the others.
    return sorted(groups, key=lambda group: sum(lengths[place] for place in group))


def training_sampler(split: OpenSplit, config: TrainConfig, seed: int, ranks: int) -> BatchSampler:
    own = split.order(seed)
    size, batch = own.size if isinstance(own, OwnOrder) else len(split), config.batch_size
    if split.is_stream and not config.steps_per_epoch:
        raise UserError("data.train is a stream, so an epoch has no length of its own. Set train.steps_per_epoch.")
    if config.drop_last and size < batch and not config.steps_per_epoch:
        raise UserError(
            f"train.drop_last leaves nothing of {size} samples at train.batch_size={batch}. Lower the batch size."
        )
    if config.invariant:
        micro_batch_size = config.micro_batch_size or ceil_div(batch, _INVARIANT_MICRO_BATCHES)
    else:
        micro_batch_size = config.micro_batch_size or batch
        if ceil_div(batch, micro_batch_size) < ranks:
            micro_batch_size = ceil_div(batch, ranks)
        elif config.even_shares:
            finer = ceil_div(batch, ceil_div(ceil_div(batch, micro_batch_size), ranks) * ranks)
            micro_batch_size = min(micro_batch_size, finer, key=lambda size: _largest_share(batch, size, ranks))
    streams = split.stream_count
    if streams and streams != batch:
        raise UserError(f"the training data has {streams} streams. Set train.batch_size={streams}.")
    if split.is_stream:
        return BatchSampler(batch, batch, micro_batch_size, seed, fixed_epoch_steps=config.steps_per_epoch)
    order = split.sample_weights, split.interleave, split.sample_lengths, config.micro_batch_size, split.is_packed
    return BatchSampler(
        size, batch, micro_batch_size, seed, not streams, config.drop_last, config.steps_per_epoch, *order, own
    )


def _largest_share(batch: int, micro_batch_size: int, ranks: int) -> int:
    count = ceil_div(batch, micro_batch_size)
    sizes = np.diff(batch * np.arange(count + 1) // count)
    return int(np.bincount(np.arange(count) % ranks, sizes).max())


def evaluation_batch_size(config: TrainConfig, input_shape: list[int] | None = None, on_gpu: bool = False) -> int:
    usual = min(config.micro_batch_size or config.batch_size, _MOST_EVALUATION_SAMPLES)
    # A GPU waits for launches unless small inputs come in large batches.
    roomy = min(_GPU_EVALUATION_VALUES // math.prod(input_shape), _MOST_ON_A_GPU) if on_gpu and input_shape else 0
    return config.eval_batch_size or max(usual, roomy)


def evaluation_micro_batches(
    split: OpenSplit,
    config: TrainConfig,
    seed: int,
    rank: int,
    ranks: int,
    input_shape: list[int] | None = None,
    on_gpu: bool = False,
    group: int | None = None,
) -> Iterator[MicroBatch]:
    """Put each sample on exactly one rank, unpadded, in batches that are the same on any number of ranks.

    The samples of a `group` go to one rank, in as many micro-batches as it takes.
    """
    if streams := split.stream_count:
        roomy = (config.micro_batch_size or config.batch_size) if on_gpu else 0
        micro_batch_size = config.eval_batch_size or max(ceil_div(streams, _STREAM_GROUPS), roomy)
        sampler = BatchSampler(len(split), streams, micro_batch_size, seed)
        for step in range(sampler.steps_per_epoch):
            yield from sampler.micro_batches(step, rank, ranks)
    else:
        batch = evaluation_batch_size(config, input_shape, on_gpu)
        sampler = BatchSampler(
            len(split), group or batch, min(batch, config.micro_batch_size or batch) if group else batch, seed
        )
        for step in range(rank, sampler.steps_per_epoch, ranks):
            yield from sampler.micro_batches(step)

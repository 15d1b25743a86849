"""Which samples each step holds, and how they are cut into micro-batches and dealt to ranks.

Everything follows from the seed and the step. So the step number is the position in the data, and every rank
knows the shape of every step without asking. A "pass over the data" visits each sample once, and has nothing to do
with the forward and backward pass of a micro-batch.
"""

import bisect
import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trainer.config.schema import LEAST_AUTO_BATCH, TrainConfig
from trainer.errors import UserError
from trainer.loader.order import InterleavedOrder, MixedOrder, Order, OwnOrder, across_passes
from trainer.loader.seeds import derive
from trainer.loader.split import OpenSplit

# An invariant run's micro-batches may not depend on the number of ranks.
_INVARIANT_MICRO_BATCHES = 4
_STREAM_GROUPS = 4
_AUTO_BATCHES = (32, 64, 128)
_LEAST_AUTO_STEPS = 500
_KEPT_CUTS = 64
_MOST_EVALUATION_SAMPLES = 64
_MOST_ON_A_GPU = 1024
_GPU_EVALUATION_VALUES = 1 << 20  # as many as seven ImageNet inputs have


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward and backward pass. Its seeds follow from its place, and not from its rank."""

    index: int  # its number within the step
    start: int  # its first sample's place in the global batch
    samples: Any  # indices into the split
    step_seed: int
    epoch: int = 0


@dataclass(frozen=True)
class TokenBudget:
    """The limit on the tokens of a micro-batch. A longer sample goes alone."""

    tokens: int
    longest: int  # no sample has more tokens
    ranks: int = 1  # further micro-batches come in multiples of this, so that no rank waits for the others


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass
class BatchSampler:
    """Gives the micro-batches of any step, for any rank. It has no position to save."""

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
    budget: TokenBudget | None = None
    _recent_cuts: dict[int, list[np.ndarray]] = field(default_factory=dict, repr=False)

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
        if self.budget and self.lengths is not None:
            return range(rank, len(self._cut_by_lengths(step)), ranks)
        return range(rank, ceil_div(self.span(step)[1], self.micro_batch_size), ranks)

    def micro_batches(self, step: int, rank: int = 0, ranks: int = 1) -> list[MicroBatch]:
        position, samples = self.span(step)
        count = ceil_div(samples, self.micro_batch_size)
        step_seed = derive(self.seed, step, self.shuffle)
        epoch = step // self.steps_per_epoch
        if self.lengths is not None:
            parts = self._cut_by_lengths(step)
            starts = [0, *itertools.accumulate(map(len, parts))]
            dealt = self.dealt(step, rank, ranks)
            return [MicroBatch(index, starts[index], parts[index], step_seed, epoch=epoch) for index in dealt]
        micro_batches = []
        for index in self.dealt(step, rank, ranks):
            # Even cuts: 33 samples become 16 and 17, not 32 and a lone one, which BatchNorm would refuse.
            start = samples * index // count
            stop = samples * (index + 1) // count
            chosen = self._take(position + start, position + stop)
            micro_batches.append(MicroBatch(index, start, chosen, step_seed, epoch=epoch))
        return micro_batches

    def _cut_by_lengths(self, step: int) -> list[np.ndarray]:
        """Return the samples of each of the step's micro-batches. The loader asks first, and then the step."""
        if step not in self._recent_cuts:
            assert self.lengths is not None
            position, samples = self.span(step)
            chosen = self._take(position, position + samples)
            chosen = chosen[np.argsort(-self.lengths[chosen], kind="stable")]
            cutter = _Cutter(self.lengths[chosen].tolist(), self.most_samples or samples, self.packs)
            count = ceil_div(samples, self.micro_batch_size)
            groups = cutter.within(self.budget, count) if self.budget else cutter.into(count)
            if len(self._recent_cuts) == _KEPT_CUTS:
                del self._recent_cuts[next(iter(self._recent_cuts))]
            self._recent_cuts[step] = [chosen[group] for group in groups]
        return self._recent_cuts[step]

    def work(self, micro_batch: MicroBatch) -> int:
        """Return the micro-batch's tokens, padding included, or its samples if they have no lengths."""
        if self.lengths is not None:
            return _tokens(self.lengths[micro_batch.samples].tolist(), self.packs)
        return len(micro_batch.samples) * (self.budget.longest if self.budget else 1)

    def _take(self, start: int, stop: int) -> np.ndarray:
        part = self._order.part if self.shuffle else _in_stored_order
        return across_passes(part, self.size, start, stop)

    @functools.cached_property
    def _order(self) -> Order | InterleavedOrder | MixedOrder | OwnOrder:
        if self.order:
            return self.order
        if self.interleave:
            return InterleavedOrder(self.size, self.seed, self.interleave)
        return Order(self.size, self.seed, self.weights)


def _in_stored_order(number: int, start: int, stop: int) -> np.ndarray:
    return np.arange(start, stop)


def _tokens(lengths: list[int], packs: bool) -> int:
    return sum(lengths) if packs else len(lengths) * max(lengths)


@dataclass
class _Cutter:
    """Groups a step's samples, given their descending lengths. A group is a list of places among those."""

    lengths: list[int]
    most_samples: int
    packs: bool

    def into(self, count: int) -> list[list[int]]:
        if self.packs:
            return _balanced_groups(self.lengths, count, self.most_samples)
        cuts = _balanced_cuts(self.lengths, count, self.most_samples)
        return [list(range(start, stop)) for start, stop in itertools.pairwise(cuts)]

    def within(self, budget: TokenBudget, least: int) -> list[list[int]]:
        """Return at least `least` groups, and no more than the budget makes necessary."""
        groups = self.into(least)
        if self._keeps(budget, groups):
            return groups
        lone = sum(length > budget.tokens for length in self.lengths)  # so many samples each go alone
        rest = _Cutter(self.lengths[lone:], self.most_samples, self.packs)
        needed = lone + max(ceil_div(sum(rest.lengths), budget.tokens), ceil_div(len(rest.lengths), self.most_samples))
        first = ceil_div(max(needed, least), budget.ranks) * budget.ranks
        groups = [[place] for place in range(len(self.lengths))]
        for count in range(first, len(self.lengths), budget.ranks):
            others = rest.into(count - lone)
            if rest._keeps(budget, others):
                groups = [*groups[:lone], *([lone + place for place in group] for group in others)]
                break
        # The ranks of a sharded model take each round of passes together, so a round should hold like sizes.
        return sorted(groups, key=self._tokens)

    def _tokens(self, group: list[int]) -> int:
        return _tokens([self.lengths[place] for place in group], self.packs)

    def _keeps(self, budget: TokenBudget, groups: list[list[int]]) -> bool:
        return all(len(group) == 1 or self._tokens(group) <= budget.tokens for group in groups)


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
    lowest_that_takes_all = bisect.bisect_left(limits, len(lengths), key=lambda limit: cuts(limit)[-1])
    return cuts(limits[lowest_that_takes_all])


def _balanced_groups(lengths: list[int], count: int, most_samples: int) -> list[list[int]]:
    """Give each of the descending lengths to the micro-batch that has the fewest tokens, and still has room."""
    groups = [list[int]() for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for place, length in enumerate(lengths):
        load, number = heapq.heappop(loads)
        groups[number].append(place)
        if len(groups[number]) < most_samples:
            heapq.heappush(loads, (load + length, number))
    # Micro-batches are dealt in turn, so the lightest should go to the ranks that get one more than the others.
    return sorted(groups, key=lambda group: sum(lengths[place] for place in group))


def training_sampler(
    split: OpenSplit, config: TrainConfig, seed: int, ranks: int, longest: int | None = None
) -> BatchSampler:
    """With the tokens of the `longest` sample, the micro-batches keep to train.micro_batch_tokens."""
    own = split.order(seed)
    size = own.size if isinstance(own, OwnOrder) else len(split)
    batch = config.batch_size
    if split.is_stream and not config.steps_per_epoch:
        raise UserError("data.train is a stream, so an epoch has no length of its own. Set train.steps_per_epoch.")
    if config.drop_last and size < batch and not config.steps_per_epoch:
        raise UserError(
            f"train.drop_last leaves nothing of {size} samples at train.batch_size={batch}. Lower the batch size."
        )
    budget = None
    if longest and config.micro_batch_tokens:
        budget = TokenBudget(config.micro_batch_tokens, longest, ranks)
    most_samples = _most_samples(config, budget, has_lengths=split.sample_lengths is not None)
    micro_batch_size = _micro_batch_size(config, most_samples, ranks)
    streams = split.stream_count
    if streams and streams != batch:
        raise UserError(f"the training data has {streams} streams. Set train.batch_size={streams}.")
    if split.is_stream:
        return BatchSampler(
            batch, batch, micro_batch_size, seed, fixed_epoch_steps=config.steps_per_epoch, budget=budget
        )
    return BatchSampler(
        size,
        batch,
        micro_batch_size,
        seed,
        shuffle=not streams,
        drop_last=config.drop_last,
        fixed_epoch_steps=config.steps_per_epoch,
        weights=split.sample_weights,
        interleave=split.interleave,
        lengths=split.sample_lengths,
        most_samples=most_samples,
        packs=split.is_packed,
        order=own,
        budget=budget,
    )


def _most_samples(config: TrainConfig, budget: TokenBudget | None, has_lengths: bool) -> int | None:
    """Return the limit on the samples of a micro-batch, if there is one."""
    if budget is None or (has_lengths and not config.invariant):
        return config.micro_batch_size
    # All steps are cut alike, for the worst case.
    usual = ceil_div(config.batch_size, _INVARIANT_MICRO_BATCHES) if config.invariant else config.batch_size
    return min(config.micro_batch_size or usual, max(budget.tokens // budget.longest, 1))


def _micro_batch_size(config: TrainConfig, most_samples: int | None, ranks: int) -> int:
    """Return the size within the limit that keeps all ranks busy."""
    batch = config.batch_size
    if config.invariant:
        return most_samples or ceil_div(batch, _INVARIANT_MICRO_BATCHES)
    size = most_samples or batch
    count = ceil_div(batch, size)
    if count < ranks:
        return ceil_div(batch, ranks)
    if not config.even_shares:
        return size
    finer = ceil_div(batch, ceil_div(count, ranks) * ranks)  # every rank then gets equally many
    return min(size, finer, key=lambda each: _largest_share(batch, each, ranks))


def batch_size_for(samples: int) -> int:
    """train.batch_size=auto: large enough to keep many ranks busy, and small enough to leave an epoch its steps."""
    return max((size for size in _AUTO_BATCHES if samples >= _LEAST_AUTO_STEPS * size), default=LEAST_AUTO_BATCH)


def _largest_share(batch: int, micro_batch_size: int, ranks: int) -> int:
    """Return the samples of the busiest rank, for which the others wait."""
    count = ceil_div(batch, micro_batch_size)
    sizes = np.diff(batch * np.arange(count + 1) // count)
    return int(np.bincount(np.arange(count) % ranks, sizes).max())


def evaluation_batch_size(config: TrainConfig, input_shape: list[int] | None = None, on_gpu: bool = False) -> int:
    usual = min(config.micro_batch_size or config.batch_size, _MOST_EVALUATION_SAMPLES)
    # A GPU waits for launches unless small inputs come in large batches.
    roomy = 0
    if on_gpu and input_shape:
        roomy = min(_GPU_EVALUATION_VALUES // math.prod(input_shape), _MOST_ON_A_GPU)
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
        micro_batch_size = min(batch, config.micro_batch_size or batch) if group else batch
        sampler = BatchSampler(len(split), group or batch, micro_batch_size, seed)
        for step in range(rank, sampler.steps_per_epoch, ranks):
            for micro_batch in sampler.micro_batches(step):
                yield from _runs_within(micro_batch, split.sample_lengths, config.micro_batch_tokens)


def _runs_within(micro_batch: MicroBatch, lengths: np.ndarray | None, tokens: object) -> Iterator[MicroBatch]:
    """Cut the micro-batch, in its order, so that no part has more padded tokens."""
    if lengths is None or type(tokens) is not int:
        yield micro_batch
        return
    samples = micro_batch.samples
    start = 0
    widest = 0
    for place, length in enumerate(lengths[samples].tolist()):
        widest = max(widest, length)
        if place > start and (place + 1 - start) * widest > tokens:
            yield replace(micro_batch, start=micro_batch.start + start, samples=samples[start:place])
            start = place
            widest = length
    yield replace(micro_batch, start=micro_batch.start + start, samples=samples[start:])

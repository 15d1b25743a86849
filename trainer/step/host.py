"""The host half of an optimizer step.

It picks the samples, seeds the generators and writes what changes into tensors. Then it hands over to the device
half, in device.py, or to a CUDA graph that replays the device half.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trainer.loader.base import Loaded, seed_micro_batch
from trainer.loader.sampler import BatchSampler
from trainer.optim.optimizer import Optimizer
from trainer.parallel.blocks import Recomputing
from trainer.parallel.world import World
from trainer.state.train_state import TrainState
from trainer.step.cuda_graph.graphed_step import GraphedStep
from trainer.step.device import DeviceHalf
from trainer.step.memory_guard import MemoryGuard
from trainer.step.observer import RateFactors
from trainer.step.padding import Padding
from trainer.step.types import BatchStage, Executed, PendingStep, Prepared, PreparedStep, Staged


@dataclass(kw_only=True)
class TrainStep:
    """Takes one optimizer step on this rank's share of a global batch."""

    state: TrainState
    optimizer: Optimizer
    schedule: RateFactors
    sampler: BatchSampler
    device_half: DeviceHalf
    graphed: GraphedStep
    world: World
    arrange: Callable[[Any], Any]  # gives a batch the form that the task wants, before it leaves the host
    padding: Padding | None  # only where every pass is a collective, so that all ranks must make as many
    batch_stage: BatchStage | None
    recomputing: Recomputing | None
    guard: MemoryGuard | None  # only where a step that runs out of memory can be taken again

    def __call__(self, step: int, batches: Iterator[Loaded], stop: bool = False, save: bool = False) -> PendingStep:
        """`stop` and `save` are this rank's requests. The result tells every rank whether any rank made them."""
        lr = self._set_rates(step)
        prepared = self._prepare(step, batches)
        feed = _Feed(self, step, iter(prepared.micro_batches), stop=stop, save=save)
        executed = self._execute(step, feed, prepared.passes)
        for loaded, recurrent in zip(feed.taken, executed.states, strict=False):
            self.state.recurrent.after(loaded.micro_batch, recurrent)
        figures = self.world.download(executed.figures)
        return PendingStep(
            number=step + 1,
            lr=lr,
            own_work=feed.work,
            own_tokens=sum(tokens_in(loaded.batch) for loaded in feed.taken),
            result=lambda: self.device_half.result(figures(), executed.metric_names),
            figures=prepared.figures,
            answers=prepared.text,
        )

    def _set_rates(self, step: int) -> float:
        """Write this step's learning rates and the EMA's decay. Return the rate that is logged."""
        state = self.state
        factor = self.schedule.factor(step, state.progress.plateau_drops)
        scheduled = state.scheduler.at(step) if state.scheduler else None
        lr = self.optimizer.set_lr(factor, step // state.steps_per_epoch, scheduled)
        if state.ema:
            state.ema.set_decay(step)
        return lr

    def _count_passes(self, step: int) -> int:
        if self.padding:  # micro-batches are dealt in turn, so rank 0 has the most
            return len(self.sampler.dealt(step, 0, self.world.size))
        # A rank with no samples still makes one pass, to join the all-reduce.
        return max(len(self.sampler.dealt(step, self.world.rank, self.world.size)), 1)

    def _prepare(self, step: int, batches: Iterator[Loaded]) -> PreparedStep:
        passes = self._count_passes(step)
        own = own_micro_batches(step, batches, self.sampler, self.state, self.world)
        if not self.batch_stage:
            return PreparedStep(map(Prepared, own), passes)
        self.world.heartbeat.enter("data", step + 1)
        return self.batch_stage.begin(step, list(own), passes)

    def _execute(self, step: int, feed: "_Feed", passes: int) -> Executed:
        if not self.graphed.given_up and self._is_usual(step):
            staged = feed.stage()
            (only,) = feed.taken
            reseed = functools.partial(seed_micro_batch, only.micro_batch, self.world)
            return self.graphed.run(staged, not only.unreadable, reseed)
        guard = self.guard if self.graphed.given_up else None
        # Each micro-batch is read and sent only when its turn comes, so the device holds one at a time.
        micro_batches = (feed.stage() for _ in range(passes))
        return self.device_half.run(micro_batches, passes, guard, feed.nothing)

    def _is_usual(self, step: int) -> bool:
        """Whether the step has the first step's size, and a recurrent state to carry if the job has one."""
        position, samples = self.sampler.span(step)
        starts_streams = self.state.recurrent.stream_count and position % self.sampler.size == 0
        return samples == self.sampler.span(0)[1] and not starts_streams


def own_micro_batches(
    step: int, batches: Iterator[Loaded], sampler: BatchSampler, state: TrainState, world: World
) -> Iterator[Loaded]:
    """Return this rank's micro-batches of the step, which are read as they are asked for. All ranks must call it."""
    if state.stream:  # its ranks first send each other the samples that they have read
        world.heartbeat.enter("data", step + 1)
        state.stream.deal(sampler.micro_batches(step))
    return (next(batches) for _ in sampler.dealt(step, world.rank, world.size))


class _Feed:
    """Puts one step's micro-batches on the device, one for each pass."""

    def __init__(self, host: TrainStep, step: int, own: Iterator[Prepared], *, stop: bool, save: bool) -> None:
        self._host = host
        self._step = step
        self._own = own
        self._samples = host.sampler.span(step)[1]
        self._stop = stop
        self._save = save
        self.taken: list[Loaded] = []
        self.work = 0  # the samples of those, or their padded tokens

    def stage(self) -> Staged:
        """Return the inputs of the next pass."""
        host = self._host
        host.world.heartbeat.enter("data", self._step + 1)
        prepared = next(self._own, None)
        unreadable = len(prepared.loaded.unreadable) if prepared else 0
        host.device_half.set_controls(self._samples, unreadable, self._stop, self._save)
        if prepared is None:
            return self.nothing()
        loaded = prepared.loaded
        size = prepared.size or host.sampler.work(loaded.micro_batch)
        self.taken.append(loaded)
        self.work += size
        # The seed belongs to the micro-batch, so dropout draws the same masks on whichever rank it lands.
        seed_micro_batch(loaded.micro_batch, host.world)
        if loaded.batch is None:  # none of its samples could be read
            return self.nothing()
        batch = host.world.upload(host.arrange(loaded.batch))
        if host.recomputing:
            host.recomputing.before_pass(size)
        state = prepared.state if host.batch_stage else host.state.recurrent.before(loaded.micro_batch)
        samples = prepared.samples or len(loaded.micro_batch.samples) - unreadable
        return Staged(batch, state, samples=samples, size=size)

    def nothing(self) -> Staged:
        """Return the inputs of a pass that adds nothing to the step."""
        host = self._host
        if host.recomputing:  # padding is short, and must fit where another pass has not
            host.recomputing.before_pass(math.inf)
        if host.padding:
            return Staged(host.padding.batch(), padding=host.padding)
        return Staged()


def tokens_in(batch: Any) -> int:
    """Return the tokens of a batch on the host without its padding, or 0 if it has none."""
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(tokens, Tensor):
        return 0
    mask = batch.get("attention_mask")
    return int(mask.count_nonzero()) if isinstance(mask, Tensor) and mask.shape == tokens.shape else tokens.numel()

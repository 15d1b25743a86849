"""One optimizer step, in two halves.

The host half, TrainStep, picks the samples, seeds the generators and writes what changes into tensors. The device half
works on tensors alone and never waits for the GPU, so that a CUDA graph can replay it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from trainer.config.schema import Config
from trainer.device.choice import autocast
from trainer.device.host_values import HostValues
from trainer.errors import UserError
from trainer.loader.base import Loaded, seed_micro_batch
from trainer.loader.sampler import BatchSampler
from trainer.loader.seeds import derive
from trainer.optim.loss_scale import LOWEST_SCALE
from trainer.optim.schedule import Schedule
from trainer.parallel.blocks import Recomputing
from trainer.parallel.buffers import Snapshot
from trainer.parallel.strategy import StepStats
from trainer.parallel.world import World
from trainer.protocols import Outcome, Phase
from trainer.state.train_state import TrainState
from trainer.step.first_gradients import FirstGradients
from trainer.step.mean_check import MeanCheck
from trainer.step.memory_guard import MemoryGuard
from trainer.step.padding import Padding
from trainer.training.tokens import tokens_in

if TYPE_CHECKING:
    from trainer.step.cuda_graph.graphed_step import GraphedStep
    from trainer.step.whole_batch import Coupling


class Staged(NamedTuple):
    """A micro-batch's inputs, on the device. A rank with no samples has no batch, or a batch of padding."""

    batch: Any = None
    state: Any = None
    padding: Padding | None = None
    samples: int = 0
    size: int = 0  # its tokens, or its samples if they have no lengths


class Executed(NamedTuple):
    figures: Tensor  # what DeviceHalf.result reads
    states: list[Any]  # each micro-batch's next recurrent state
    metric_names: list[str]


@dataclass
class StepResult:
    """A step's result. It is the same on every rank, so the loop may branch on it."""

    loss_sum: float
    weight: float
    gradient_norm: float
    skipped: bool
    non_finite: bool  # skipped for NaN or infinity, and not for an empty batch or while fp16's scale settles
    unreadable: int
    stop: bool
    save: bool
    own_metrics: dict[str, tuple[float, float]]  # the exception: this rank's sums and counts, for the log alone
    phases: tuple[tuple[Phase, "StepResult"], ...] = ()  # those that acted, with their own results


class PendingStep(NamedTuple):
    number: int  # counted from 1
    lr: float
    own_work: int  # this rank's samples, or their padded tokens
    own_tokens: int
    result: Callable[[], StepResult]  # on a GPU this waits for its own step, and for no later one


@dataclass
class TrainStep:
    state: TrainState
    device_half: "DeviceHalf"
    graphed: "GraphedStep"
    sampler: BatchSampler
    schedule: Schedule
    padding: Padding | None
    world: World
    arrange: Callable[[Any], Any]
    coupling: "Coupling | None" = None
    recomputing: Recomputing | None = None
    guard: MemoryGuard | None = None

    def __call__(self, step: int, batches: Iterator[Loaded], stop: bool = False, save: bool = False) -> PendingStep:
        """`stop` and `save` are this rank's requests. The result tells every rank whether any rank made them."""
        state, world, sampler, padding = self.state, self.world, self.sampler, self.padding
        factor = self.schedule.factor(step, state.progress.plateau_drops)
        scheduled = state.scheduler.at(step) if state.scheduler else None
        lr = state.optimizer.set_lr(factor, step // state.steps_per_epoch, scheduled)
        if state.ema:
            state.ema.set_decay(step)
        own, samples = len(sampler.dealt(step, world.rank, world.size)), sampler.span(step)[1]
        passes = len(sampler.dealt(step, 0, world.size)) if padding else max(own, 1)  # rank 0 has the most
        taken: list[Loaded] = []
        if state.stream:
            world.heartbeat.enter("data", step + 1)
            state.stream.deal(sampler.micro_batches(step))
        shares: list[Any] = []
        if self.coupling:
            world.heartbeat.enter("data", step + 1)
            batches = iter(held := [next(batches) for _ in range(own)])
            shares = self.coupling.begin(held, passes, derive(sampler.seed, step), padding, state.strategy.replica)

        def stage() -> Staged:
            world.heartbeat.enter("data", step + 1)
            loaded = next(batches) if len(taken) < own else None
            self.device_half.set_controls(samples, len(loaded.unreadable) if loaded else 0, stop, save)
            if loaded:
                taken.append(loaded)
                seed_micro_batch(loaded.micro_batch, world)
                if loaded.batch is not None:
                    batch, size = world.upload(self.arrange(loaded.batch)), sampler.work(loaded.micro_batch)
                    if self.recomputing:
                        self.recomputing.before_pass(size)
                    carried = shares[len(taken) - 1] if shares else state.recurrent.before(loaded.micro_batch)
                    return Staged(batch, carried, None, len(loaded.micro_batch.samples) - len(loaded.unreadable), size)
            return self._nothing()

        if self.graphed.given_up or not self._is_usual(step):
            guard = self.guard if self.graphed.given_up else None
            executed = self.device_half.run((stage() for _ in range(passes)), passes, guard, self._nothing)
        else:
            staged, (first,) = stage(), taken
            executed = self.graphed.run(
                staged, not first.unreadable, lambda: seed_micro_batch(first.micro_batch, world)
            )
        for loaded, recurrent in zip(taken, executed.states, strict=False):
            state.recurrent.after(loaded.micro_batch, recurrent)
        figures, own_work = world.download(executed.figures), sum(sampler.work(each.micro_batch) for each in taken)
        tokens = sum(tokens_in(each.batch) for each in taken)
        return PendingStep(
            step + 1, lr, own_work, tokens, lambda: self.device_half.result(figures(), executed.metric_names)
        )

    def _nothing(self) -> Staged:
        if self.recomputing:  # padding is short, and must fit where another pass has not
            self.recomputing.before_pass(math.inf)
        return Staged(self.padding.batch(), None, self.padding) if self.padding else Staged()

    def _is_usual(self, step: int) -> bool:
        """Whether the step has the first step's size, and a recurrent state to carry if the job has one."""
        position, samples = self.sampler.span(step)
        starts_streams = self.state.recurrent.stream_count and position % self.sampler.size == 0
        return samples == self.sampler.span(0)[1] and not starts_streams


class DeviceHalf:
    def __init__(
        self,
        state: TrainState,
        finish_batch: Callable[[Any], Any],
        first_gradients: FirstGradients,
        mean_check: MeanCheck,
        config: Config,
        precision: str,
        world: World,
    ) -> None:
        self._state, self._strategy, self._finish_batch = state, state.strategy, finish_batch
        self._config, self._precision, self._world = config.train, precision, world
        self._first_gradients, self._mean_check = first_gradients, mean_check
        self._stats = state.strategy.replica.stats
        self._controls = HostValues(5, self._stats.dtype, world.device)
        self._loss_grad, self._samples, *self._requests = self._controls.tensor.unbind()
        self._numbers: dict[float, Tensor] = {}
        self._zero, self._is_last = self._entry(0.0), False
        self._stats.register_hook(lambda _: world.enter("reduce") if self._is_last else None)

    def set_controls(self, samples: int, unreadable: int, stop: bool, save: bool) -> None:
        """The host half calls this before each micro-batch. `samples` counts the samples of the whole step."""
        # Dividing by the samples at once keeps gradients in fp16's range. The true count is known only later.
        self._controls.write([self._config.loss_multiplier / samples, samples, unreadable, stop, save])

    def run(
        self,
        micro_batches: Iterable[Staged],
        count: int = 1,
        guard: MemoryGuard | None = None,
        nothing: Callable[[], Staged] = Staged,
    ) -> Executed:
        """With a `guard`, a pass that runs out of memory raises PassTooLarge on all ranks, and changes nothing."""
        state, strategy = self._state, self._strategy
        scale = state.loss_scale.scale.clone() if state.loss_scale else None
        strategy.zero_grad()
        buffers_before, states, metrics = state.buffers.snapshot(), [], dict[str, Tensor]()
        for number, staged in enumerate(micro_batches):
            last = number == count - 1
            take = functools.partial(self._forward_and_backward, scale=scale, last=last)
            outcome = guard.run(take, staged, nothing, last) if guard else take(staged)
            if outcome is None:
                continue
            states.append(state.recurrent.cleaned(outcome.state))
            for name, value in (outcome.metrics or {}).items():
                if not name.startswith("_"):
                    pair = torch.stack([self._entry(value), self._entry(outcome.count)])
                    metrics[name] = metrics[name] + pair if name in metrics else pair
            strategy.accumulate(number, count, buffers_before, scale)
        if guard:
            guard.end_passes(undo=functools.partial(state.buffers.restore, buffers_before))
        strategy.reduce(scale)
        self._world.enter("optimizer")
        figures = self._update(scale, buffers_before)
        self._world.marks.record("data")
        return Executed(torch.cat([figures, *metrics.values()]) if metrics else figures, states, list(metrics))

    def _forward_and_backward(self, staged: Staged, scale: Tensor | None, last: bool) -> Outcome:
        self._world.enter("forward")
        batch = None if staged.batch is None else self._finish_batch(staged.batch)
        if is_checked := self._mean_check.is_due and staged.samples:
            self._mean_check.before_forward(batch, staged.samples)
        with staged.padding.applied() if staged.padding else nullcontext(), self._strategy.micro_batch(last):
            with autocast(self._precision, self._world.device):
                anchor, outcome = self._strategy.module(batch, staged.state)
            if not outcome.loss.requires_grad:
                raise UserError("the loss does not depend on any trained parameter. Look for detach or no_grad.")
            if is_checked:
                self._mean_check.before_backward(outcome)
            counted = Outcome(0.0, 0, weight=0) if staged.padding else outcome
            stats = torch.stack([self._entry(counted.loss), self._entry(counted.weight), *self._requests])
            self._world.enter("backward")
            self._is_last = last
            loss_grad = self._loss_grad if scale is None else self._loss_grad * scale
            torch.autograd.backward([outcome.loss, anchor], [self._zero if staged.padding else loss_grad, stats])
        self._first_gradients.after_pass(last)
        if is_checked:
            self._mean_check.after_backward()
        return counted

    def _update(self, scale: Tensor | None, buffers_before: Snapshot) -> Tensor:
        state, stats = self._state, self._strategy.stats()
        gradients = [parameter.grad for parameter in state.trained.values() if parameter.grad is not None]
        if len(gradients) < len(state.trained):
            self._first_gradients.refuse_missing()
        # The gradients and the stats were averaged alike, so the number of ranks cancels.
        divisor = stats.weight / self._samples
        divisor = divisor if scale is None else divisor * scale
        norm = self._strategy.gradient_norm(gradients or [self._zero]) / divisor
        # This is 1 if either is not finite and else 0, in fewer kernels than isfinite takes.
        skip = (norm * self._zero).addcmul_(stats.loss, self._zero).nan_to_num_(1.0)
        if self._config.clip_norm:
            divisor = divisor * (norm / self._config.clip_norm).clamp_(min=1.0)
        state.optimizer.step(divisor.float(), skip.float())
        if buffers_before:
            state.buffers.restore(buffers_before, only_if=skip.bool())
        if state.loss_scale:
            state.loss_scale.update(skip * stats.weight > 0)
        if state.ema:
            state.ema.update()
        return torch.stack([*stats, norm, skip, self._zero if scale is None else scale])

    def _entry(self, value: Any) -> Tensor:
        """The value as a tensor of the stats' dtype, since stacking tensors of one dtype takes a single kernel."""
        if isinstance(value, Tensor):
            return value.detach().to(self._stats.dtype)
        # It is filled on the device, as a copy would wait for it. The first few are kept, as a graph may read them.
        value = float(value)
        number = self._numbers[value] if value in self._numbers else self._stats.new_full((), value)
        if len(self._numbers) < 64:
            self._numbers[value] = number
        return number

    def result(self, figures: list[float], metric_names: list[str]) -> StepResult:
        size, ranks = len(StepStats._fields), self._strategy.averaged_over
        stats, (norm, skipped, scale, *sums) = StepStats(*(part * ranks for part in figures[:size])), figures[size:]
        metrics = dict(zip(metric_names, zip(sums[::2], sums[1::2], strict=True), strict=True))
        non_finite = bool(skipped) and stats.weight != 0 and not (scale > LOWEST_SCALE and math.isfinite(stats.loss))
        requests = round(stats.unreadable), stats.stop > 0, stats.save > 0
        return StepResult(stats.loss, stats.weight, norm, bool(skipped), non_finite, *requests, metrics)

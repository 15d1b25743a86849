"""The device half of an optimizer step: the passes, the sum over the ranks, and the update.

It works on tensors alone and never waits for the GPU, so that a CUDA graph can replay it. So it has no `if` on a
computed value: a step whose loss is not finite is skipped by a flag that the optimizer reads on the device.
"""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from trainer.config.schema import TrainConfig
from trainer.device.choice import autocast
from trainer.device.host_values import HostValues
from trainer.errors import UserError
from trainer.optim.loss_scale import LOWEST_SCALE
from trainer.optim.optimizer import Optimizer
from trainer.parallel.buffers import Snapshot
from trainer.parallel.strategy import StepStats
from trainer.protocols import Outcome
from trainer.state.train_state import TrainState
from trainer.step.first_gradients import FirstGradients
from trainer.step.mean_check import MeanCheck
from trainer.step.memory_guard import MemoryGuard
from trainer.step.observer import StepObserver
from trainer.step.types import Executed, Staged, StepResult

_MOST_KEPT_NUMBERS = 64


class DeviceHalf:
    """Turns a step's staged micro-batches into one update of the weights."""

    def __init__(
        self,
        state: TrainState,
        optimizer: Optimizer,
        *,
        finish_batch: Callable[[Any], Any],
        first_gradients: FirstGradients,
        mean_check: MeanCheck,
        config: TrainConfig,
        precision: str,
        observer: StepObserver | None = None,
    ) -> None:
        self._observer = observer
        self._state = state
        self._optimizer = optimizer
        self._strategy = state.strategy
        self._world = state.strategy.world
        self._finish_batch = finish_batch
        self._first_gradients = first_gradients
        self._mean_check = mean_check
        self._config = config
        self._precision = precision
        self._stats = state.strategy.replica.stats
        self._controls = HostValues(5, self._stats.dtype, self._world.device)
        # The host's stats are the last three fields of StepStats: unreadable, stop and save.
        self._loss_grad, self._samples, *self._host_stats = self._controls.tensor.unbind()
        self._numbers: dict[float, Tensor] = {}
        self._zero = self._entry(0.0)
        self._is_last = False
        self._stats.register_hook(self._note_end_of_own_work)

    def _note_end_of_own_work(self, _gradient: Tensor) -> None:
        """The stats get their gradient last, so from here on the rank only waits for the others."""
        if self._is_last:
            self._world.enter("reduce")

    def set_controls(self, samples: int, unreadable: int, stop: bool, save: bool) -> None:
        """The host half calls this before each micro-batch. `samples` counts the samples of the whole step."""
        # Dividing by the samples at once keeps gradients in fp16's range. The true count is known only later.
        loss_grad = self._config.loss_multiplier / samples
        self._controls.write([loss_grad, samples, unreadable, stop, save])

    def run(
        self,
        micro_batches: Iterable[Staged],
        passes: int = 1,
        guard: MemoryGuard | None = None,
        nothing: Callable[[], Staged] = Staged,
    ) -> Executed:
        """With a `guard`, a pass that runs out of memory raises PassTooLarge on all ranks, and changes nothing."""
        state = self._state
        scale = state.loss_scale.scale.clone() if state.loss_scale else None
        self._strategy.zero_grad()
        buffers_before = state.buffers.snapshot()
        recurrent_states = []
        metrics: dict[str, Tensor] = {}
        for number, staged in enumerate(micro_batches):
            last = number == passes - 1
            take = functools.partial(self._forward_and_backward, scale=scale, last=last)
            outcome = guard.run(take, staged, nothing, last) if guard else take(staged)
            if outcome is None:  # a pass has run out of memory
                continue
            recurrent_states.append(state.recurrent.cleaned(outcome.state))
            self._add_metrics(metrics, outcome)
            self._strategy.accumulate(number, passes, buffers_before, scale)
        if guard:
            guard.end_passes(undo=functools.partial(state.buffers.restore, buffers_before))
        self._strategy.reduce(scale)
        self._world.enter("optimizer")
        figures = self._update(scale, buffers_before)
        self._world.marks.record("data")
        if metrics:
            figures = torch.cat([figures, *metrics.values()])
        return Executed(figures, recurrent_states, list(metrics))

    def _forward_and_backward(self, staged: Staged, scale: Tensor | None, last: bool) -> Outcome:
        self._world.enter("forward")
        if self._observer:
            self._observer.before_pass()
        batch = None if staged.batch is None else self._finish_batch(staged.batch)
        is_checked = self._mean_check.is_due and staged.samples > 0
        if is_checked:
            self._mean_check.before_forward(batch, staged.samples)
        as_padding = staged.padding.applied() if staged.padding else nullcontext()
        with as_padding, self._strategy.micro_batch(last):
            with autocast(self._precision, self._world.device):
                anchor, outcome = self._strategy.module(batch, staged.state)
            if not outcome.loss.requires_grad:
                raise UserError("the loss does not depend on any trained parameter. Look for detach or no_grad.")
            if is_checked:
                self._mean_check.before_backward(outcome)
            counted = Outcome(0.0, 0, weight=0) if staged.padding else outcome
            stats = torch.stack([self._entry(counted.loss), self._entry(counted.weight), *self._host_stats])
            self._world.enter("backward")
            self._is_last = last
            loss_grad = self._loss_grad if scale is None else self._loss_grad * scale
            if staged.padding:
                loss_grad = self._zero
            # `anchor` is a view of a small extra parameter. As its gradient, the stats join the gradients' all-reduce.
            torch.autograd.backward([outcome.loss, anchor], [loss_grad, stats])
        self._first_gradients.after_pass(last)
        if is_checked:
            self._mean_check.after_backward()
        return counted

    def _add_metrics(self, totals: dict[str, Tensor], outcome: Outcome) -> None:
        for name, value in (outcome.metrics or {}).items():
            if name.startswith("_"):  # it is only for `summarize`
                continue
            sum_and_count = torch.stack([self._entry(value), self._entry(outcome.count)])
            totals[name] = totals[name] + sum_and_count if name in totals else sum_and_count

    def _update(self, scale: Tensor | None, buffers_before: Snapshot) -> Tensor:
        """Divide, clip and apply the gradients. Return the step's figures, in the order that `result` reads."""
        state = self._state
        stats = self._strategy.stats()
        gradients = [parameter.grad for parameter in state.trained.values() if parameter.grad is not None]
        if len(gradients) < len(state.trained):
            self._first_gradients.refuse_missing()
        # The passes divided by the step's samples, and the loss is a mean over the task's count, such as its tokens.
        # The gradients and the stats were averaged alike, so the number of ranks cancels.
        divisor = stats.weight / self._samples
        if scale is not None:
            divisor = divisor * scale
        norm = self._strategy.gradient_norm(gradients or [self._zero]) / divisor
        # This is 1 if the norm or the loss is not finite and else 0, in fewer kernels than isfinite takes.
        skip = (norm * self._zero).addcmul_(stats.loss, self._zero).nan_to_num_(1.0)
        if self._observer:
            self._observer.before_update(state.trained, divisor)
        if self._config.clip_norm:  # clipping is a larger divisor, so the gradients are read only once
            divisor = divisor * (norm / self._config.clip_norm).clamp_(min=1.0)
        if not (self._observer and self._observer.holds_weights):
            self._optimizer.step(divisor.float(), skip.float())
        if buffers_before:  # a skipped step must leave no NaN in BatchNorm's statistics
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
        value = float(value)
        if value in self._numbers:
            return self._numbers[value]
        # It is filled on the device, as a copy would wait for it. The first few are kept, as a graph may read them.
        number = self._stats.new_full((), value)
        if len(self._numbers) < _MOST_KEPT_NUMBERS:
            self._numbers[value] = number
        return number

    def result(self, figures: list[float], metric_names: list[str]) -> StepResult:
        """Read the figures that `run` has left, once they have reached the host."""
        size = len(StepStats._fields)
        stats = StepStats(*(mean * self._strategy.averaged_over for mean in figures[:size]))
        norm, skipped, scale, *of_metrics = figures[size:]
        sums_and_counts = zip(of_metrics[::2], of_metrics[1::2], strict=True)
        is_scale_settling = scale > LOWEST_SCALE and math.isfinite(stats.loss)
        return StepResult(
            loss_sum=stats.loss,
            weight=stats.weight,
            gradient_norm=norm,
            skipped=bool(skipped),
            non_finite=bool(skipped) and stats.weight != 0 and not is_scale_settling,
            unreadable=round(stats.unreadable),
            stop=stats.stop > 0,
            save=stats.save > 0,
            own_metrics=dict(zip(metric_names, sums_and_counts, strict=True)),
        )

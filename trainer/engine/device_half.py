"""The device half of a step: tensors in, tensors out, with no sync and no host value that changes.

The eager step runs it, and the graphed step replays it.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer import compat
from trainer.checkpoint.state import TrainState
from trainer.config.schema import Config
from trainer.device.choice import autocast
from trainer.device.host_values import HostValues
from trainer.engine.first_gradients import FirstGradients
from trainer.engine.task import BoundTask
from trainer.errors import UserError
from trainer.optim.loss_scale import LOWEST_SCALE
from trainer.parallel.buffers import Buffers, Snapshot
from trainer.parallel.strategy import (
    ENTRIES,
    LOSS,
    SAVE,
    STOP,
    UNREADABLE,
    WEIGHT,
    ExactSum,
    FloatSum,
    GradientSum,
    ModelWithLoss,
)
from trainer.parallel.world import World
from trainer.protocols import Outcome


class Staged(NamedTuple):
    """A micro-batch's inputs, on the device. A rank with no samples has no batch."""

    batch: Any = None
    state: Any = None


class Executed(NamedTuple):
    figures: Tensor  # for DeviceHalf.result
    states: list[Any]  # each micro-batch's next recurrent state
    metric_names: list[str]


@dataclass
class StepResult:
    """The same on every rank, so any decision may rest on it."""

    loss_sum: float
    weight: float
    gradient_norm: float
    skipped: bool
    non_finite: bool  # skipped for a fault, not for an empty batch or in the search for fp16's scale
    unreadable: int
    stop: bool
    save: bool
    own_metrics: dict[str, tuple[float, float]]  # the exception: this rank's sums and counts, for the log alone


class DeviceHalf:
    def __init__(
        self,
        state: TrainState,
        task: BoundTask,
        finish_batch: Callable[[Any], Any],
        most_micro_batches: int,
        config: Config,
        precision: str,
        world: World,
    ) -> None:
        self._state, self._finish_batch, self._config = state, finish_batch, config.train
        self._precision, self._world = precision, world
        self._compiles_graphs = world.on_gpu and config.train.compiles_graphs
        run_task = functools.partial(task, _compiled(state.model, config, world))
        self._replica = replica = ModelWithLoss(
            state.model, list(state.trained.values()), run_task, world, config.distributed
        )
        self.gradient_sum: GradientSum
        if config.train.invariant:
            self.gradient_sum = ExactSum(replica, world, most_micro_batches)
        else:
            self.gradient_sum = FloatSum(replica, world, config.distributed)
        self._first_gradients = FirstGradients(state.trained, config.distributed.find_unused_parameters, state.progress)
        self._buffers = Buffers(state.model)
        self._initial_buffers = Buffers(state.model, with_norms=False).snapshot()
        self._buffers_move: bool | None = None if self._initial_buffers else False  # known after the first step
        self._controls = HostValues(5, replica.ledger.dtype, world.device)
        self._loss_grad, self._samples, *self._requests = self._controls.tensor.unbind()
        self._numbers: dict[float, Tensor] = {}
        self._zero = self._number(0.0)
        self.observe_batch: Callable[[Any], None] | None = None
        self._finishing = False
        replica.ledger.register_hook(self._on_backward_done)

    def _on_backward_done(self, _gradient: Tensor) -> None:
        if self._finishing:
            self._world.enter("reduce")

    def set_controls(self, samples: int, unreadable: int, stop: bool, save: bool) -> None:
        """For the host half, before each micro-batch. `samples` are the whole step's."""
        # Dividing by the samples at once keeps gradients in fp16's range. The true count is known only later.
        self._controls.write([self._config.loss_multiplier / samples, samples, unreadable, stop, save])

    def run(self, micro_batches: Iterable[Staged], count: int = 1) -> Executed:
        invariant, loss_scale = self._config.invariant, self._state.loss_scale
        scale = loss_scale.scale.clone() if loss_scale else None
        for parameter in (*self._replica.trained, self._replica.ledger):
            parameter.grad = None
        before = after_first = self._buffers.snapshot()
        states, metrics = [], dict[str, Tensor]()
        for number, staged in enumerate(micro_batches):
            outcome = self._run_micro_batch(staged, scale, last=number == count - 1)
            states.append(self._state.recurrent.cleaned(outcome.state))
            for name, value in (outcome.metrics or {}).items():
                if name.startswith("_"):
                    continue
                pair = torch.stack([self._entry(value), self._entry(outcome.count)])
                metrics[name] = metrics[name] + pair if name in metrics else pair
            self.gradient_sum.absorb(scale)
            if self._compiles_graphs and number == 0 and count > 1:
                for parameter in self._replica.trained:  # the next pass overwrites the graph's own memory
                    parameter.grad = None if parameter.grad is None else parameter.grad.clone()
            if invariant and before:  # every micro-batch starts from the same statistics, and micro-batch 0's are kept
                after_first = after_first if number else self._buffers.snapshot()
                self._buffers.restore(before if number < count - 1 else after_first)
        self.gradient_sum.finish(scale)
        if invariant or self._own_buffers_move():
            self._world.broadcast(self._buffers.tensors())
        self._world.enter("optimizer")
        figures = self._update(scale, before)
        self._world.marks.record("data")
        return Executed(torch.cat([figures, *metrics.values()]) if metrics else figures, states, list(metrics))

    def _own_buffers_move(self) -> bool:
        """Training never reads a norm's statistics, but it reads a codebook: replicas must share those."""
        if self._buffers_move is None:
            now = Buffers(self._state.model, with_norms=False).snapshot()
            self._buffers_move = not self._world.all_agree(all(map(torch.equal, now, self._initial_buffers)))
            self._initial_buffers = []
        return self._buffers_move

    def _run_micro_batch(self, staged: Staged, scale: Tensor | None, last: bool) -> Outcome:
        self._world.enter("forward")
        batch = None if staged.batch is None else self._finish_batch(staged.batch)
        if self.observe_batch:
            self.observe_batch(batch)
        with self.gradient_sum.micro_batch(last):
            with autocast(self._precision, self._world.device):
                anchor, outcome = self.gradient_sum.module(batch, staged.state)
            if not outcome.loss.requires_grad:
                raise UserError("the loss does not depend on any trained parameter. Look for detach or no_grad.")
            self._first_gradients.before_backward(outcome)
            ledger = torch.stack([self._entry(outcome.loss), self._entry(outcome.weight), *self._requests])
            self._world.enter("backward")
            self._finishing = last
            loss_grad = self._loss_grad if scale is None else self._loss_grad * scale
            torch.autograd.backward([outcome.loss, anchor], [loss_grad, ledger])
        self._first_gradients.after_pass(last)
        return outcome

    def _number(self, value: float) -> Tensor:
        """Filled on the device, as a copy would wait for it. The first few are kept for good: a graph may read them."""
        number = self._numbers[value] if value in self._numbers else self._replica.ledger.new_full((), value)
        if len(self._numbers) < 64:
            self._numbers[value] = number
        return number

    def _entry(self, value: Tensor | float) -> Tensor:
        # In one type, stacking takes one kernel and not one for each entry.
        return value.detach().to(self._zero.dtype) if isinstance(value, Tensor) else self._number(float(value))

    def _update(self, scale: Tensor | None, buffers_before: Snapshot) -> Tensor:
        state = self._state
        gradients = [parameter.grad for parameter in self._replica.trained if parameter.grad is not None]
        if len(gradients) < len(self._replica.trained):
            self._first_gradients.refuse_missing()
        ledger: Any = self._replica.ledger.grad.unbind()  # type: ignore[union-attr]
        # Gradients and ledger were averaged alike, so the number of ranks cancels.
        divisor = ledger[WEIGHT] / self._samples
        divisor = divisor if scale is None else divisor * scale
        norm = compat.total_norm(gradients or [self._zero]) / divisor
        # 1 if either is not finite and else 0, in fewer kernels than isfinite takes.
        skip = (norm * self._zero).addcmul_(ledger[LOSS], self._zero).nan_to_num_(1.0)
        if self._config.clip_norm:
            divisor = divisor * (norm / self._config.clip_norm).clamp_(min=1.0)
        state.optimizer.step(divisor.float(), skip.float())
        if buffers_before:
            self._buffers.restore(buffers_before, only_if=skip.bool())
        if state.loss_scale:
            state.loss_scale.update(skip * ledger[WEIGHT] > 0)
        if state.ema:
            state.ema.update()
        return torch.stack([*ledger, norm, skip, self._zero if scale is None else scale])

    def close(self) -> None:
        """Leaves the model with no hook of ours."""
        self.gradient_sum.close()
        self._first_gradients.close()
        self._replica.zero_grad()

    def result(self, figures: list[float], metric_names: list[str]) -> StepResult:
        ledger, (norm, skipped, scale, *sums) = figures[: len(ENTRIES)], figures[len(ENTRIES) :]
        metrics = dict(zip(metric_names, zip(sums[::2], sums[1::2], strict=True), strict=True))
        loss, weight, unreadable = (
            ledger[entry] * self.gradient_sum.averaged_over for entry in (LOSS, WEIGHT, UNREADABLE)
        )
        excused = weight == 0 or (scale > LOWEST_SCALE and math.isfinite(loss))
        stop, save = ledger[STOP] > 0, ledger[SAVE] > 0
        return StepResult(
            loss, weight, norm, bool(skipped), bool(skipped) and not excused, round(unreadable), stop, save, metrics
        )


def _compiled(model: nn.Module, config: Config, world: World) -> Any:
    if not config.train.compile:
        return model
    # Compiling shows no progress for minutes, so the watch is told to go by CPU use meanwhile.
    signal = world.heartbeat.signal
    compat.on_compilation(
        lambda: setattr(signal, "patient", signal.patient + 1), lambda: setattr(signal, "patient", signal.patient - 1)
    )
    return torch.compile(model, mode=config.train.compile_mode)

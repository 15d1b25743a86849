"""One optimizer step. Nothing in it makes the host wait for the device."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config import Config
from trainer.distributed import cuda
from trainer.distributed.world import World
from trainer.engine.buffers import Buffers
from trainer.engine.carried import Carried
from trainer.engine.loader import Loaded, Loader
from trainer.engine.optimizer import Optimizer
from trainer.engine.plan import Plan, Slot, ceil_div
from trainer.engine.precision import LOWEST_SCALE, LossScale, autocast
from trainer.engine.seeds import derive, seed_host
from trainer.engine.summing import LOSS, SAVE, STOP, UNREADABLE, WEIGHT, ExactSum, FloatSum, Work
from trainer.errors import UserError, some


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


@dataclass
class PendingResult:
    _figures: Any
    _averaged_over: int

    def get(self) -> StepResult:
        """On a GPU this waits for the step that it belongs to."""
        *ledger, norm, skipped, scale = self._figures.tolist()
        loss, weight = ledger[LOSS] * self._averaged_over, ledger[WEIGHT] * self._averaged_over
        excused = weight == 0 or (scale > LOWEST_SCALE and math.isfinite(loss))
        unreadable = round(ledger[UNREADABLE] * self._averaged_over)
        return StepResult(
            loss,
            weight,
            norm,
            bool(skipped),
            bool(skipped) and not excused,
            unreadable,
            ledger[STOP] > 0,
            ledger[SAVE] > 0,
        )


def seed_slot(slot: Slot, world: World) -> None:
    seed = derive(slot.step_seed, slot.index)
    seed_host(seed)
    if world.on_gpu:
        cuda.seed(world.device, seed)


class Stepper:
    def __init__(
        self,
        model: nn.Module,
        task: Any,
        plan: Plan,
        loader: Loader,
        config: Config,
        precision: str,
        world: World,
    ) -> None:
        self.model, self.plan, self.loader = model, plan, loader
        self._config, self._precision, self._world = config.train, precision, world
        self._check_batch = getattr(task, "check", None)
        graph_mode = config.train.compile_mode in ("reduce-overhead", "max-autotune")
        self._uses_cuda_graphs = world.on_gpu and config.train.compile and graph_mode
        self._allows_unused = config.distributed.find_unused_parameters
        self._work = Work(model, _compiled(model, config, world), task, world, config.distributed)
        self._sum: FloatSum | ExactSum
        if config.train.invariant:
            self._sum = ExactSum(self._work, world, ceil_div(plan.batch_size, plan.slot_size))
        else:
            self._sum = FloatSum(self._work, world, config.distributed)
        self.optimizer = Optimizer(model, config.optimizer, world, config.distributed.zero)
        self.loss_scale = LossScale(world.device) if precision == "fp16" else None
        self.buffers, self.carried = Buffers(model), Carried(loader.split)
        self._initial_buffers = Buffers(model, with_norms=False).snapshot()
        self._buffers_move: bool | None = None if self._initial_buffers else False  # known after the first step
        self.latest_batch: Any = None
        self.samples_seen = 0  # by this rank
        # Filled on the device, as a copy from the host would wait for it; and kept, as the same few keep coming.
        self._number = functools.lru_cache(64)(lambda value: self._work.ledger.new_full((), value))
        self._reached: set[Tensor] | None = set()  # in the first step: what has had a gradient in this pass
        self._hooks = [p.register_post_accumulate_grad_hook(self._reached.add) for p in self._work.trained]
        self._finishing = False
        self._work.ledger.register_hook(self._on_backward_done)

    def _on_backward_done(self, _gradient: Tensor) -> None:
        if self._finishing:
            self._world.beacon.enter("reduce")

    def run(self, step: int, batches: Iterator[Loaded], stop: bool = False, save: bool = False) -> PendingResult:
        """`stop` and `save` are this rank's wishes; the result tells every rank if any had them."""
        world, invariant = self._world, self._config.invariant
        slots = len(self.plan.dealt(step, world.rank, world.size))
        # Dividing by the samples here keeps gradients in fp16's range. The true count is known only later.
        guess = self.plan.span(step)[1]
        scale = self.loss_scale.scale if self.loss_scale else None
        seed = self._number(self._config.loss_multiplier / guess)
        seed = seed if scale is None else seed * scale
        for parameter in (*self._work.trained, self._work.ledger):
            parameter.grad = None
        before = after_first = self.buffers.snapshot()
        for number in range(max(slots, 1)):
            world.beacon.enter("data", step + 1)
            self._run_slot(next(batches) if slots else None, seed, (stop, save), last=number >= slots - 1)
            self._sum.absorb(scale)
            if self._uses_cuda_graphs and number == 0 and slots > 1:
                for parameter in self._work.trained:  # the next pass overwrites the graph's own memory
                    parameter.grad = None if parameter.grad is None else parameter.grad.clone()
            if invariant and before:  # every slot starts from the same statistics, and slot 0's are kept
                after_first = after_first if number else self.buffers.snapshot()
                self.buffers.restore(before if number < slots - 1 else after_first)
        self._sum.finish(scale)
        if invariant or self._own_buffers_move():
            world.copy_from_first(self.buffers.tensors())
        world.beacon.enter("optimizer")
        return self._update(guess, scale, before)

    def _own_buffers_move(self) -> bool:
        """Training never reads a norm's statistics, but it reads a codebook: replicas must share those."""
        if self._buffers_move is None:
            now = Buffers(self.model, with_norms=False).snapshot()
            moved = not all(map(torch.equal, now, self._initial_buffers))
            self._buffers_move = any(self._world.gather(moved))
        return self._buffers_move

    def _run_slot(self, loaded: Loaded | None, seed: Tensor, wishes: tuple[bool, bool], last: bool) -> None:
        batch = state = None
        if loaded and loaded.batch is not None:
            if self._check_batch:
                self._check_batch(loaded.batch)
            seed_slot(loaded.slot, self._world)
            batch = self.latest_batch = self.loader.to_device(loaded.batch)
            state = self.carried.before(loaded.slot)
            self.samples_seen += len(loaded.slot.samples)
        self._world.beacon.enter("forward")
        with self._sum.slot(last):
            with autocast(self._precision, self._world.device):
                anchor, outcome = self._sum.module(batch, state)
            if not outcome.loss.requires_grad:
                raise UserError("the loss does not depend on any trained parameter. Look for detach or no_grad.")
            entries = (outcome.loss, outcome.weight, len(loaded.unreadable) if loaded else 0, *wishes)
            ledger = torch.stack(
                [e.detach() if isinstance(e, Tensor) else self._number(float(e or 0)) for e in entries]
            )
            self._world.beacon.enter("backward")
            self._finishing = last
            torch.autograd.backward([outcome.loss, anchor], [seed, ledger])
        if loaded:
            self.carried.after(loaded.slot, outcome.state)
        if self._reached is not None:
            self._check_first_gradients(self._reached, last)

    def _check_first_gradients(self, reached: set[Tensor], last: bool) -> None:
        named = [(name, p) for name, p in self.model.named_parameters() if p.requires_grad]
        if sparse := [name for name, p in named if p.grad is not None and p.grad.is_sparse]:
            raise UserError(f"{some(sparse)} has a sparse gradient, which fused optimizers refuse. Set sparse=False.")
        self._refuse_unused([name for name, parameter in named if parameter not in reached])
        reached.clear()
        if last:
            self._reached = None
            for hook in self._hooks:
                hook.remove()

    def _refuse_unused(self, names: list[str]) -> None:
        if names and not self._allows_unused:
            raise UserError(
                f"these parameters got no gradient: {some(names, 8)}. If the model skips them on purpose, set "
                "distributed.find_unused_parameters=true; if it never uses them, list them in optimizer.freeze."
            )

    def _update(self, guess: int, scale: Tensor | None, buffers_before: list[Tensor]) -> PendingResult:
        gradients = [parameter.grad for parameter in self._work.trained if parameter.grad is not None]
        if len(gradients) < len(self._work.trained):
            self._refuse_unused([n for n, p in self.model.named_parameters() if p.requires_grad and p.grad is None])
        ledger: Any = self._work.ledger.grad.unbind()  # type: ignore[union-attr]
        zero, weight = self._number(0.0), ledger[WEIGHT] / self._number(guess)
        # Gradients and ledger were averaged alike, so the number of ranks cancels.
        divisor = weight if scale is None else weight * scale
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients or [zero]))) / divisor
        skip = ((norm + ledger[LOSS]) * zero).isnan()  # as isfinite tells, in fewer kernels
        if self._config.clip_norm:
            divisor = divisor * (norm / self._config.clip_norm).clamp(min=1.0)
        skip_flag = skip.float()
        self.optimizer.step(divisor.float(), skip_flag)
        if buffers_before:
            self.buffers.restore(buffers_before, only_if=skip)
        if self.loss_scale:
            self.loss_scale.update(skip & (ledger[WEIGHT] > 0))
        figures = torch.stack([*ledger, norm, skip_flag, zero if scale is None else scale])
        return PendingResult(self._world.download(figures), self._sum.averaged_over)


def _compiled(model: nn.Module, config: Config, world: World) -> Any:
    if not config.train.compile:
        return model
    from torch._dynamo.callback import callback_handler

    # Compiling shows no progress for minutes, so the watch is told to go by CPU use meanwhile.
    signal = world.beacon.signal
    callback_handler.register_start_callback(lambda *_: setattr(signal, "patient", signal.patient + 1))
    callback_handler.register_end_callback(lambda *_: setattr(signal, "patient", signal.patient - 1))
    return torch.compile(model, mode=config.train.compile_mode)

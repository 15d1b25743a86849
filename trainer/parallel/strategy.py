"""A strategy decides how the ranks share a model: it wraps the model, adds up the gradients and gives the weights."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer import compat
from trainer.config.schema import Config
from trainer.parallel.buffers import Snapshot
from trainer.parallel.replicas import compare_replicas
from trainer.parallel.world import World
from trainer.protocols import Outcome


class StepStats(NamedTuple):
    """What the ranks combine in a step besides the gradients, and in the same way: DDP averages both.

    These travel as the gradient of a small extra parameter, so a step needs no second collective.
    """

    loss: Any
    weight: Any  # what the loss is divided by: the task's count, unless its Outcome has a weight
    unreadable: Any
    stop: Any  # above 0 if any rank wants to stop
    save: Any  # above 0 if any rank wants all to pause after this step, and to save


class ModelWithLoss(nn.Module):
    """What a strategy wraps: the model, the task that calls it, and the parameter that carries the StepStats."""

    def __init__(
        self,
        model: nn.Module,
        trained: list[nn.Parameter],
        task: Callable[..., Outcome],
        *,
        config: Config,
        world: World,
        compiles_blocks: bool = False,
    ) -> None:
        super().__init__()
        # With a dtype of its own it gets a DDP bucket of its own, which compression leaves alone.
        dtype = torch.float32 if config.distributed.compress == "none" else torch.float64
        self.stats = nn.Parameter(torch.zeros(len(StepStats._fields), dtype=dtype, device=world.device))
        self.model = model
        self.trained = trained
        own = set(model.parameters())
        self.of_the_task = nn.ParameterList([parameter for parameter in trained if parameter not in own])
        self._run = functools.partial(task, model if compiles_blocks else compiled(model, config, world))
        self.may_skip_parameters = config.distributed.find_unused_parameters

    def forward(self, batch: Any, state: Any) -> tuple[Tensor, Outcome]:
        # Autograd reaches this view last, since it is made first. Its hook marks the end of this rank's own work.
        anchor = self.stats.view(-1)
        if batch is not None:
            return anchor, self._run(batch, state)
        # A rank with no samples must still join the all-reduce, and brings zeros.
        touched = [anchor] if self.may_skip_parameters else self.trained
        nothing = torch.stack([tensor.real.sum(dtype=torch.float32) for tensor in touched]).sum() * 0
        return anchor, Outcome(nothing, 0, weight=0)


class Strategy(ABC):
    """The methods that are not abstract suit a strategy in which every rank holds the whole model."""

    equal_passes = False  # true if every pass of the model is a collective, so that all ranks must make as many
    averaged_over = 1  # the number by which `reduce` divides the sums
    shard_count = 1  # how many ranks hold one copy of the model between them
    checks_gradients = False  # true if it refuses missing gradients itself

    def __init__(self, replica: ModelWithLoss, world: World) -> None:
        self.replica = replica
        self.world = world
        self.module: Any = replica  # the wrapped replica, which is called for each micro-batch

    @property
    def name(self) -> str:
        """Its value of distributed.strategy."""
        if self.shard_count == 1:
            return "ddp"
        return "fsdp" if self.shard_count == self.world.size else "hsdp"

    def own(self, tensor: Any) -> Any:
        """Return the part of a parameter that this rank holds, and that its optimizer works on."""
        return tensor

    def as_saved(self, by_name: dict[str, Any]) -> dict[str, Any]:
        """Mark, in a state that is keyed by the parameters' names, the tensors of which this rank holds a part."""
        return by_name

    def as_own(self, by_name: dict[str, Any]) -> dict[str, Any]:
        """Take this rank's part of such a state."""
        return by_name

    def zero_grad(self) -> None:
        for parameter in (*self.replica.trained, self.replica.stats):
            parameter.grad = None

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        """Return the context in which a micro-batch's forward and backward pass run."""
        return nullcontext()

    @abstractmethod
    def accumulate(self, number: int, count: int, buffers_before: Snapshot, loss_scale: Tensor | None) -> None:
        """Called after the pass `number` of this rank's `count`, for what the backward pass has not done itself."""

    @abstractmethod
    def reduce(self, loss_scale: Tensor | None) -> None:
        """Called after the last pass. Then all ranks must have the step's gradients in `.grad`, and equal buffers."""

    @abstractmethod
    def reset(self) -> None:
        """Start afresh after a pass that some rank may have left half done. All ranks must call it."""

    def bookmark(self, last: bool) -> Callable[[Callable[[], object]], object]:
        """Call this before a pass. If the pass then fails on this rank, the result frees the ranks that wait for it.

        It takes a function that makes a pass over no samples. The step's gradients are of no use afterwards.
        """
        return lambda _empty_pass: None

    def stats(self) -> StepStats:
        return StepStats(*self.replica.stats.grad.unbind())  # type: ignore[union-attr]

    def gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        return compat.total_norm(gradients)

    def check_replicas(self, trained: dict[str, nn.Parameter]) -> None:
        compare_replicas(trained, self.world)

    def state_dict(self) -> dict[str, Any]:
        """Return the model's weights, or this rank's part of them."""
        return self.replica.model.state_dict()

    def close(self) -> None:
        """Leave no gradient and no hook on the parameters."""
        self.replica.zero_grad()


def compiled(model: Any, config: Config, world: World, dynamic: bool | None = None) -> Any:
    if not config.train.compile:
        return model
    # Compiling shows no progress for minutes, so the watchdog is told to go by CPU use meanwhile.
    signal = world.heartbeat.signal
    compat.on_compilation(
        lambda: setattr(signal, "patient", signal.patient + 1), lambda: setattr(signal, "patient", signal.patient - 1)
    )
    return torch.compile(model, mode=config.train.compile_mode, dynamic=dynamic)

"""Everything that changes in training. A new feature joins it with a field and an entry in `_saved`."""

from dataclasses import dataclass
from typing import Any, Protocol, TypedDict

from torch import Tensor, nn

from trainer.compat import tree_leaves
from trainer.interfaces.model import BaseWeights
from trainer.loader.stream import StreamLoader
from trainer.optim.ema import EMA
from trainer.optim.loss_scale import LossScale
from trainer.optim.torch_schedule import TorchSchedule
from trainer.parallel.buffers import Buffers
from trainer.parallel.strategy import Strategy
from trainer.state.attributes import Attributes
from trainer.state.freezing import Freezing
from trainer.state.identity import Identity
from trainer.state.progress import Progress
from trainer.state.recurrent import RecurrentState
from trainer.storage.torch_files import ADAPTERS_FORMAT, WHOLE_FORMAT

_BY_PARAMETER = ("model", "averaged", "optimizer")


class Stateful(Protocol):
    """A part of the state that a checkpoint holds."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, saved: Any, /) -> Any: ...


class OptimizerState(Stateful, Protocol):
    """An optimizer, or those of all phases, as far as saving and rebuilding need to know it."""

    size: int  # how many parameters it has

    def take_over(self, old: Any) -> None:
        """Take the state of one of its own kind that had fewer parameters."""


class _UsualFacts(TypedDict):
    info: dict[str, Any]  # the DataInfo
    config: dict[str, Any]
    train_size: int
    train_fingerprint: Any  # of the training samples, if they can be told without reading them
    data: Any  # what the source has held out
    settled: dict[str, Any]  # what each `auto` chose, by the key's last word


class Facts(_UsualFacts, total=False):
    """The plain values that every checkpoint of a run holds, besides its state."""

    base: BaseWeights  # with adapters: which base they belong to
    frozen: dict[str, str]  # the fingerprints of the task's frozen modules
    companions: dict[str, dict[str, Any]]  # the fingerprint and the commit of a teacher or a reward model, by its role


@dataclass(kw_only=True)
class TrainState:
    """All that a run needs to go on from its present step. Its state dict is the checkpoint."""

    model: nn.Module
    task: Any  # the state of a user's task
    trained: dict[str, nn.Parameter]  # the trained parameters of the model and of the task, or this rank's rows
    buffers: Buffers  # the buffers of both
    strategy: Strategy
    optimizer: OptimizerState
    scheduler: TorchSchedule | None
    ema: EMA | None
    loss_scale: LossScale | None
    recurrent: RecurrentState
    stream: StreamLoader | None
    hooks: Stateful
    freezing: Freezing
    attributes: Attributes
    identity: Identity
    progress: Progress
    steps_per_epoch: int
    facts: Facts

    def _saved(self) -> dict[str, Stateful | None]:
        """Map each checkpoint key to its part. The weights are left out, as they load before the rest is built."""
        return {
            "averaged": self.ema,
            "optimizer": self.optimizer,
            "loss_scale": self.loss_scale,
            "carried": self.recurrent,
            "progress": self.progress,
            "task": self.task,
            "schedule": self.scheduler,
            "hooks": self.hooks,
            "stream": self.stream,
            "freezing": self.freezing,
            "attributes": self.attributes,
            "identity": self.identity,
        }

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint, complete on rank 0, that shares memory with the live tensors. All ranks must call it."""
        parts = {name: None if part is None else part.state_dict() for name, part in self._saved().items()}
        content: dict[str, Any] = {
            "format": ADAPTERS_FORMAT if "base" in self.facts else WHOLE_FORMAT,
            "step": self.progress.step,
            "epoch": self.progress.step // self.steps_per_epoch,
            "steps_per_epoch": self.steps_per_epoch,
            "model": self.strategy.state_dict(),
            **parts,
            **self.facts,
        }
        for name in _BY_PARAMETER:
            if content[name]:
                content[name] = self.strategy.as_saved(content[name])
        return content

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, part in self._saved().items():
            if part is not None and saved.get(name) is not None:
                part.load_state_dict(self.strategy.as_own(saved[name]) if name in _BY_PARAMETER else saved[name])

    def live_tensors(self) -> dict[str, list[Tensor]]:
        """Return every tensor that a step changes in place, under the names that messages use."""
        return {
            "weights": list(self.trained.values()),
            "buffers": [*self.model.buffers(), *(self.task.buffers() if self.task else [])],
            "optimizer's state": [x for x in tree_leaves(self.optimizer.state_dict()) if isinstance(x, Tensor)],
            "EMA": self.ema.tensors if self.ema else [],
            "loss scale": list(self.loss_scale.state_dict().values()) if self.loss_scale else [],
        }

    def synchronize(self) -> None:
        """Give all ranks rank 0's buffers and averages, which drift apart between validations."""
        self.strategy.world.broadcast([*self.buffers.tensors(), *(self.ema.of_buffers if self.ema else [])])

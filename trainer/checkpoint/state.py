"""What a checkpoint holds: the one map from names to the run's live objects, and back."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from trainer.checkpoint.progress import Progress
from trainer.loader.recurrent_state import RecurrentState
from trainer.loader.stream import StreamLoader
from trainer.optim.ema import EMA
from trainer.optim.loss_scale import LossScale
from trainer.optim.optimizer import Optimizer
from trainer.optim.torch_schedule import TorchSchedule
from trainer.storage.torch_files import ADAPTERS_FORMAT, WHOLE_FORMAT


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, saved: Any, /) -> Any: ...


@dataclass
class TrainState:
    model: nn.Module
    optimizer: Optimizer
    ema: EMA | None
    loss_scale: LossScale | None
    recurrent: RecurrentState
    progress: Progress
    steps_per_epoch: int
    # Plain facts that go into every checkpoint, such as `info` and `config`.
    facts: dict[str, Any]
    trained: dict[str, nn.Parameter]  # the model's and the task's
    task: nn.Module | None = None
    scheduler: TorchSchedule | None = None
    hooks: Stateful | None = None
    stream: StreamLoader | None = None

    def _saved(self) -> dict[str, Stateful | None]:
        return {
            "model": self.model,
            "averaged": self.ema,
            "optimizer": self.optimizer,
            "loss_scale": self.loss_scale,
            "carried": self.recurrent,
            "progress": self.progress,
            "task": self.task,
            "schedule": self.scheduler,
            "hooks": self.hooks,
            "stream": self.stream,
        }

    def state_dict(self) -> dict[str, Any]:
        """Complete on rank 0, and still sharing memory with the live tensors. A collective."""
        step = self.progress.step
        parts = {name: None if part is None else part.state_dict() for name, part in self._saved().items()}
        version = ADAPTERS_FORMAT if "base" in self.facts else WHOLE_FORMAT
        return {"format": version, "step": step, "epoch": step // self.steps_per_epoch, **parts, **self.facts}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """All but the model's weights, which are loaded before DDP and the EMA first see them."""
        for name, part in self._saved().items():
            if part is not None and part is not self.model and saved.get(name) is not None:
                part.load_state_dict(saved[name])

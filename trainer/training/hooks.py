"""Users' hooks, and the view of the run that they are given."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainer.assembly.modes import buffers_guarded, evaluation_mode, modes_guarded
from trainer.compat import tree_leaves
from trainer.errors import UserError
from trainer.optim.ema import EMA
from trainer.parallel.world import World
from trainer.report import pictures
from trainer.report.recorder import Recorder
from trainer.state.progress import Progress
from trainer.storage.torch_files import refuse_unloadable

Moment = Literal["on_start", "after_step", "after_validation"]
_MOMENTS: tuple[Moment, ...] = ("on_start", "after_step", "after_validation")


class Hooks:
    """Calls the hooks. They are given this object, as a `trainer.protocols.RunView`."""

    def __init__(
        self,
        hooks: dict[str, Any],
        model: nn.Module,
        *,
        ema: EMA | None,
        progress: Progress,
        epoch_steps: int,
        recorder: Recorder,
        world: World,
    ) -> None:
        if idle := [name for name, hook in hooks.items() if not any(hasattr(hook, moment) for moment in _MOMENTS)]:
            raise UserError(f"hooks.{idle[0]} has none of the methods {', '.join(_MOMENTS)}.")
        self._calls = {
            moment: [getattr(hook, moment) for hook in hooks.values() if hasattr(hook, moment)] for moment in _MOMENTS
        }
        self._stateful = {name: hook for name, hook in hooks.items() if hasattr(hook, "state_dict")}
        self._progress = progress
        self._epoch_steps = epoch_steps
        self._world = world
        self._has_any = bool(hooks)
        self.model = model
        self.rank = world.rank
        self.recorder = recorder
        self.wants_stop = False
        self.device = world.device
        self.ema = ema
        self._modules = list(model.modules())
        self.metrics: dict[str, float] = {}  # the MetricsLogger keeps this up to date
        refuse_unloadable(self.state_dict() or {}, "the hooks")

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def epoch(self) -> int:
        return self.step // self._epoch_steps

    def log_scalar(self, tag: str, value: float | Tensor) -> None:
        if tag == "step":
            raise UserError("a hook cannot log a scalar called step, which is the log's own. Give it another tag.")
        if isinstance(value, DTensor):  # it comes from a sharded parameter
            value = value.full_tensor()
        self.recorder.scalars(self.step, {tag: float(value.detach() if isinstance(value, Tensor) else value)})

    def log_image(self, tag: str, image: Any) -> None:
        self.recorder.picture(self.step, tag, pictures.as_picture(image))

    @contextmanager
    def evaluating(self, averaged: bool = False) -> Iterator[nn.Module]:
        if averaged and not self.ema:
            raise UserError("a hook asks for the averaged weights, and the run keeps none. Set train.ema_decay.")
        with (
            evaluation_mode(self.model),
            torch.no_grad(),
            self.ema.applied() if averaged and self.ema else nullcontext(),
        ):
            yield self.model

    def log_text(self, tag: str, text: str) -> None:
        self.recorder.text(self.step, tag, text)

    def request_stop(self) -> None:
        self.wants_stop = True

    def call(self, moment: Moment) -> None:
        for call in self._calls[moment]:
            self._world.heartbeat.enter("hook", self.step)
            with modes_guarded(self.model, self._modules, moment == "after_validation"), buffers_guarded(self._modules):
                call(self)

    def act_at(self, moment: Moment) -> bool:
        return bool(self._calls[moment])

    def agree_to_stop(self) -> bool:
        """Whether a hook on any rank has asked to stop. This is a collective if there are hooks."""
        return self._has_any and not self._world.all_agree(not self.wants_stop)

    def state_dict(self) -> dict[str, Any] | None:
        states = {name: hook.state_dict() for name, hook in self._stateful.items()}
        for name, state in states.items():
            if any(isinstance(leaf, DTensor) for leaf in tree_leaves(state)):
                raise UserError(
                    f"the state of hooks.{name} holds sharded weights. Keep their full_tensor(), or for an average of "
                    "the weights, use train.ema_decay."
                )
        return states or None

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in saved.keys() & self._stateful.keys():
            self._stateful[name].load_state_dict(saved[name])

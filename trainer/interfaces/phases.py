"""A list of phases as one task. Training calls each phase's loss by itself, and evaluation calls this."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainer.errors import UserError
from trainer.protocols import Outcome, Phase, WholeBatch

_WEIGHT = "(weight)"
_COUNT = "(count)"


@dataclass
class Phases:
    """A checked list of Phase objects, which scores a batch with each one's loss."""

    phases: list[Phase]

    def __post_init__(self) -> None:
        if not self.phases or not all(isinstance(phase, Phase) for phase in self.phases):
            raise UserError("a task that is a list must hold one or more trainer.protocols.Phase.")
        names = [phase.name for phase in self.phases]
        if len(set(names)) < len(names) or not all(re.fullmatch(r"[^\W_][\w-]*", str(name)) for name in names):
            raise UserError(f"the phases are called {names}. Give each a name of its own, of letters and digits.")
        for phase in self.phases:
            if type(phase.every) is not int or phase.every < 1:
                raise UserError(f"phase {phase.name} has every={phase.every}, which must be a whole number above 0.")
            patterns = phase.parameters if isinstance(phase.parameters, list | tuple) else [phase.parameters]
            if not all(isinstance(pattern, str) for pattern in patterns):
                raise UserError(
                    f'phase {phase.name} takes patterns over the names of its parameters, as in "critic.*".'
                )
            if phase.clip_norm is not None and not phase.clip_norm > 0:
                raise UserError(f"phase {phase.name} has clip_norm={phase.clip_norm}, which must be above 0.")
            if isinstance(phase.loss, WholeBatch) or not callable(phase.loss):
                raise UserError(f"the loss of phase {phase.name} must be a plain task. A WholeBatch cannot be one.")

    @property
    def equal_passes(self) -> bool:
        return any(getattr(phase.loss, "equal_passes", False) for phase in self.phases)

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        """Each phase has counts of its own, so its figures are divided only in `summarize`."""
        sums: dict[str, Any] = {}
        outcomes = [Outcome(*phase.loss(model, batch, state)) for phase in self.phases]
        for phase, outcome in zip(self.phases, outcomes, strict=True):
            figures = {**(outcome.metrics or {}), _COUNT: outcome.count}
            if outcome.loss is not None:
                figures |= {"loss": outcome.loss, _WEIGHT: outcome.count if outcome.weight is None else outcome.weight}
            sums |= {f"_{phase.name}/{name}": value for name, value in figures.items() if not name.startswith("_")}
        return Outcome(None, outcomes[0].count, sums, scored=next((o.scored for o in outcomes if o.scored), None))

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        figures = {}
        for key, value in means.items():
            phase, _, name = key.partition("/")
            if phase.startswith("_") and name not in (_WEIGHT, _COUNT):
                figures[key[1:]] = value / (means[f"{phase}/{_WEIGHT if name == 'loss' else _COUNT}"] or float("nan"))
        losses = [figures[f"{phase.name}/loss"] for phase in self.phases if f"{phase.name}/loss" in figures]
        return {"loss": sum(losses), **figures} if losses else figures


def as_task(task: Any) -> Any:
    return Phases([task] if isinstance(task, Phase) else list(task)) if isinstance(task, Phase | list | tuple) else task


def functions_of(task: Any) -> dict[str, Any]:
    """Return what a task is made of, by name, if it is a WholeBatch or a list of phases."""
    if isinstance(task, Phases):
        return {phase.name: phase.loss for phase in task.phases}
    return {"embed": task.embed, "loss": task.loss} if isinstance(task, WholeBatch) else {}


def trainable_part(task: Any) -> Any:
    """Return the module whose parameters are trained with the model's, or else the task as it is."""
    modules = {f"{name}_": part for name, part in functions_of(task).items() if isinstance(part, nn.Module)}
    return nn.ModuleDict(modules) if modules else task

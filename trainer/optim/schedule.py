"""The learning rate as a function of the step."""

import bisect
import math
from dataclasses import dataclass

from trainer.config.schema import ScheduleConfig

_ONECYCLE_START = 1 / 25


@dataclass(frozen=True)
class Schedule:
    """Gives the factor of the learning rate at each step. It has no state to save."""

    config: ScheduleConfig
    steps_per_epoch: int
    total_steps: int

    def factor(self, step: int, plateau_drops: int = 0) -> float:
        """Return the factor for every group's learning rate after `step` steps."""
        config = self.config
        total = self.total_steps
        warmup = max(config.warmup_steps, round(config.warmup_fraction * total))
        epochs_done = step // self.steps_per_epoch
        if config.name == "onecycle" and step < warmup:
            return _ease(_ONECYCLE_START, 1.0, step / warmup)
        if config.name in ("cosine", "onecycle"):
            factor = _ease(1.0, config.final_factor, max(step - warmup, 0) / max(total - warmup, 1))
        elif config.name == "linear":
            factor = 1 - (1 - config.final_factor) * max(step - warmup, 0) / max(total - warmup, 1)
        elif config.name == "step":
            first = config.every_epochs if config.first_drop_after is None else config.first_drop_after
            factor = config.gamma ** max(0, (epochs_done - first) // config.every_epochs + 1)
        elif config.name == "piecewise":
            factor = [1.0, *config.factors][bisect.bisect_right(config.from_epochs, epochs_done + 1)]
        elif config.name == "plateau":
            factor = max(config.gamma**plateau_drops, config.final_factor)
        else:
            factor = 1.0
        return factor * (step + 1) / warmup if step < warmup else factor


def _ease(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2

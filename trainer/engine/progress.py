"""Where a run stands. It is the same on every rank, and it is saved with each checkpoint."""

import math
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from trainer.config import Config
from trainer.errors import UserError, suggest

_LOWER_IS_BETTER = re.compile(r"loss|perplexity|error|mae|mse")


Scores = dict[str, dict[str, float]]


def tags_of(scores: Scores) -> dict[str, float]:
    return {f"{split}/{name}": value for split, metrics in scores.items() for name, value in metrics.items()}


def monitored_tag(config: Config, tags: dict[str, float]) -> str:
    name = config.train.monitor
    if name == "auto":
        return "val/accuracy" if "val/accuracy" in tags else "val/loss"
    name = name if "/" in name else f"val/{name}"
    if name not in tags:
        raise UserError(f"train.monitor={config.train.monitor} is not a metric. {suggest(name, tags)}")
    return name


@dataclass
class Progress:
    step: int = 0
    scored_step: int = 0  # when val was last scored
    scores: Scores = field(default_factory=dict)
    monitored: str | None = None
    best: float | None = None
    best_step: int | None = None
    # Kept apart from `best`: a score taken at train.max_steps must not change how the run would go on.
    best_of_epochs: float | None = None
    stale_epochs: int = 0
    plateau_epochs: int = 0
    plateau_drops: int = 0
    skipped_steps: int = 0
    non_finite_in_a_row: int = 0
    unreadable_in_epoch: int = 0
    unlogged_loss: float = 0.0
    unlogged_weight: float = 0.0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)

    def judge(self, config: Config, epoch_ended: bool) -> None:
        """Take in the validation scores of this step."""
        tags = tags_of(self.scores)
        name = monitored_tag(config, tags)
        mode = config.train.monitor_mode
        lower = mode == "min" or (mode == "auto" and bool(_LOWER_IS_BETTER.search(name)))
        monitored = f"{'lowest' if lower else 'highest'} {name}"
        if monitored != self.monitored:
            self.monitored, self.best, self.best_of_epochs = monitored, None, None
        value = tags[name]

        def beats(record: float | None) -> bool:
            return math.isfinite(value) and (record is None or (value < record if lower else value > record))

        if beats(self.best):
            self.best, self.best_step = value, self.step
        if not epoch_ended:
            return
        if beats(self.best_of_epochs):
            self.best_of_epochs, self.stale_epochs, self.plateau_epochs = value, 0, 0
            return
        self.stale_epochs += 1
        self.plateau_epochs += 1
        if config.schedule.name == "plateau" and self.plateau_epochs > config.schedule.patience:
            self.plateau_drops += 1
            self.plateau_epochs = 0

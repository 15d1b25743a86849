"""Where a run stands. It is the same on every rank, and it is saved with each checkpoint."""

import logging
import math
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from trainer.config.schema import Config
from trainer.errors import UserError, suggest

log = logging.getLogger(__name__)

_LOWER_IS_BETTER = re.compile(r"loss|perplexity|error|mae|mse|(?<![a-z])(wer|cer|ppl|nll|fid)(?![a-z])")
_HIGHER_IS_BETTER = re.compile(
    r"accuracy|precision|recall|(?<![a-z])(acc|top_?\d+|f1|auc|auroc|map|mrr|ap|m?iou|dice|bleu|chrf|rouge|r2|psnr|ssim)(?![a-z])"
)
# train.monitor=auto takes the first that a job has, unless its task names one.
_USUAL_METRICS = ("accuracy", "chrf", "miou", "map", "mrr", "f1", "wer", "loss", "reward")

Scores = dict[str, dict[str, float]]


def tags_of(scores: Scores) -> dict[str, float]:
    return {f"{split}/{name}": value for split, metrics in scores.items() for name, value in metrics.items()}


def nested(scores: Scores) -> dict[str, Any]:
    """Put the scores of a named set, such as val/news, under ["val"]["news"]."""
    tree: dict[str, Any] = {}
    for key, metrics in scores.items():
        split, _, name = key.partition("/")
        tree[split] = {**tree.get(split, {}), name: metrics} if name else metrics
    return tree


def find_tag(name: str, tags: dict[str, float]) -> str | None:
    """A metric that is named without its set is that of the first validation set."""
    first = next((tag.removesuffix("count") for tag in tags if tag.endswith("/count")), "val/")
    return next((tag for tag in (name, f"val/{name}", first + name.removeprefix("val/")) if tag in tags), None)


def monitored_tag(config: Config, tags: dict[str, float]) -> str:
    name = config.train.monitor
    names = _USUAL_METRICS if name == "auto" else (name,)
    if not (tag := next(filter(None, (find_tag(each, tags) for each in names)), None)):
        metric = "loss" if name == "auto" else name
        wanted = metric if "/" in metric else f"val/{metric}"
        raise UserError(f"train.monitor={name} is not a metric. {suggest(wanted, tags)}")
    return tag


def direction(config: Config, name: str, so_far: str | None = None) -> str:
    """Return which is better, `lowest` or `highest`. If the name does not tell, a run keeps its earlier choice."""
    if config.train.monitor_mode != "auto":
        return "lowest" if config.train.monitor_mode == "min" else "highest"
    for words in (name.rpartition("/")[2].lower(), name.lower()):  # the name of a set says nothing about it
        lower, higher = (bool(pattern.search(words)) for pattern in (_LOWER_IS_BETTER, _HIGHER_IS_BETTER))
        if lower != higher:
            return "lowest" if lower else "highest"
    if so_far and so_far.partition(" ")[2] == name:
        return so_far.partition(" ")[0]
    if name.rpartition("/")[2].startswith("reward"):
        return "highest"
    hint = suggest(name, ("val/accuracy", "val/loss", "val/perplexity"))
    raise UserError(
        f"train.monitor={config.train.monitor} may be better when low or when high. Set train.monitor_mode=min or max. "
        + (hint if hint.startswith("Did") else "")
    )


def beats(value: float, record: float | None, monitored: str) -> bool:
    return math.isfinite(value) and (
        record is None or (value < record if monitored.startswith("lowest") else value > record)
    )


@dataclass
class Progress:
    """The step, the scores so far, and the counters for patience and for skipped steps."""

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
    non_finite_steps: int = 0
    non_finite_in_a_row: int = 0
    non_finite_by_phase: dict[str, int] = field(default_factory=dict)  # in a row, if the task has phases
    unreadable_in_epoch: int = 0
    unlogged_loss: float = 0.0
    unlogged_weight: float = 0.0
    unlogged_metrics: dict[str, list[float]] = field(default_factory=dict)  # the task's, each as a sum and a count
    val_fingerprint: int | None = None
    val_batch_size: int | None = None  # at which the fingerprint was taken
    val_varies: bool = False  # the dataset draws from a generator of its own, so its fingerprint says nothing
    former_best_step: int | None = None  # the step of a best score that no longer counts; its file is kept

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)

    def forget_record(self) -> None:
        self.former_best_step = self.best_step
        self.best = self.best_of_epochs = None
        self.stale_epochs = self.plateau_epochs = 0

    def notice_other_data(self, fingerprint: int, first_of_job: bool) -> None:
        changed = self.val_fingerprint not in (None, fingerprint)
        if changed and first_of_job and not self.val_varies:
            log.info(
                "the validation data has changed, so earlier scores no longer count for best.pt, plateaus and "
                "patience. The best so far is kept as best-step-%s.pt.",
                self.best_step,
            )
            self.forget_record()
        self.val_fingerprint = fingerprint
        self.val_varies = self.val_varies or (changed and not first_of_job)

    def judge(self, config: Config, counts: bool) -> float:
        """Record this step's validation scores and return the monitored one. With `counts`, update patience too."""
        tags = tags_of(self.scores)
        name = monitored_tag(config, tags)
        monitored = f"{direction(config, name, self.monitored)} {name}"
        value = tags[name]
        if self.monitored not in (None, monitored):
            self.forget_record()
        self.monitored = monitored
        if beats(value, self.best, monitored):
            self.best = value
            self.best_step = self.step
        if not counts:
            return value
        if beats(value, self.best_of_epochs, monitored):
            self.best_of_epochs = value
            self.stale_epochs = 0
            self.plateau_epochs = 0
            return value
        self.stale_epochs += 1
        self.plateau_epochs += 1
        if config.schedule.name == "plateau" and self.plateau_epochs > config.schedule.patience:
            self.plateau_drops += 1
            self.plateau_epochs = 0
        return value

"""Whether a run can go on under a changed config or changed data."""

import logging
from fnmatch import fnmatchcase
from typing import Any

from trainer.config import PREPROCESSING_KEYS, flatten
from trainer.engine.progress import monitored_tag, tags_of
from trainer.errors import UserError, some
from trainer.job import Job
from trainer.protocols import DataInfo

log = logging.getLogger(__name__)

_POSITION = "the step number is the position in the data, which it would shift"
_ONLY_AT_START = "it acts only when a run starts"
_FIXED = {
    "seed": "it sets the order of the data, so samples would be repeated and skipped",
    "train.batch_size": _POSITION + " (train.micro_batch_size may change)",
    "train.steps_per_epoch": _POSITION,
    "train.drop_last": _POSITION,
    "data.balanced": _POSITION,
    "data.split_seed": "it would move validation samples into training",
    "weights": _ONLY_AT_START,
    "model.pretrained": _ONLY_AT_START,
    "model.init_range": _ONLY_AT_START,
    "model.tied": "the saved weights were trained the other way",
    "model._target_": "the saved weights belong to the old model",
    "model.name": "the saved weights belong to the old model",
    "optimizer.name": "the saved optimizer state belongs to the old optimizer",
}
_NOT_SETTINGS = ("run.dir", "choices.*", "command")
_ABSENT = "(none)"


def review_config(job: Job, checkpoint: dict[str, Any]) -> None:
    """Each changed key is refused with its reason, or reported; none passes in silence."""
    # The checkpoint's own record, so that an edited config.yaml is noticed too.
    before, now = flatten(checkpoint["config"]), flatten(job.tree)
    given = job.overrides.keys() | flatten(job.saved or {}).keys()
    changed = {
        key: (before.get(key, _ABSENT), now.get(key, _ABSENT))
        for key in {**before, **now}
        if before.get(key, _ABSENT) != now.get(key, _ABSENT)
        and (key in before or key in given)  # a key newer than the run is no change
        and not any(fnmatchcase(key, pattern) for pattern in _NOT_SETTINGS)
    }
    for key, (old, new) in changed.items():
        if key in _FIXED:
            raise UserError(
                f"{key} cannot change from {old} to {new} in a run that has begun: {_FIXED[key]}. Keep it, or "
                f"start a new run.dir with weights={job.config.run.dir}/checkpoints/last.pt."
            )
        if key in PREPROCESSING_KEYS and new is None:
            raise UserError(f"{key} cannot go back to null: the run keeps the preprocessing that it has. Give a value.")
    scores = checkpoint["progress"]["scores"]
    if scores and not any(key.startswith(("task.", "train.ema_decay", "model.")) for key in changed):
        monitored_tag(job.config, tags_of(scores))
    for key, (old, new) in changed.items():
        log.info("changed: %s from %s to %s", key, old, new)
    if "train.epochs" in changed and job.config.schedule.name in ("cosine", "onecycle"):
        log.info("the %s schedule is stretched over the new number of epochs", job.config.schedule.name)


def review_data(info: DataInfo, train_size: int, checkpoint: dict[str, Any]) -> None:
    remedy = "Restore the data, or start a new run.dir with weights= set to this run's last.pt."
    for name in ("classes", "vocabulary"):
        old, new = checkpoint["info"][name] or [], getattr(info, name) or []
        if old != new:
            parts = {"gone": sorted(set(old) - set(new)), "new": sorted(set(new) - set(old))}
            detail = "; ".join(f"{what}: {some(names)}" for what, names in parts.items() if names) or "another order"
            raise UserError(f"the data's {name} changed since the run began ({detail}). {remedy}")
    if train_size != checkpoint["train_size"]:
        raise UserError(f"the training data had {checkpoint['train_size']} samples and now has {train_size}. {remedy}")

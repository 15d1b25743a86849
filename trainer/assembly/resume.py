"""Whether a run can go on under a changed config or changed data."""

import logging
import math
import os
from fnmatch import fnmatchcase
from typing import Any

from trainer.checkpoint.files import kept_checkpoints, peek
from trainer.config.environment import without_secrets
from trainer.config.job import Job
from trainer.config.relocation import counterpart, relocated
from trainer.config.schema import PREPROCESSING_KEYS, Config, flatten
from trainer.errors import UserError, some
from trainer.loader.fingerprint import Fingerprint, differs, fingerprint
from trainer.loader.split import OpenSplit
from trainer.protocols import DataInfo
from trainer.state.progress import Progress, beats, direction, find_tag, monitored_tag, tags_of
from trainer.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_POSITION = "the step number is the position in the data, and the change would shift that position"
_ORDER = "it sets the order of the data, so samples would be repeated and skipped"
_ONLY_AT_START = "it acts only when a run starts"
_FIXED = {
    "seed": _ORDER,
    "train.batch_size": _POSITION + " (train.micro_batch_size may change)",
    "train.steps_per_epoch": _POSITION,
    "train.drop_last": _POSITION,
    "data.balanced": _POSITION,
    "data.interleave": _ORDER,
    "data.split_seed": "it would move validation samples into training",
    "data.val_fraction": "it would move samples between validation and training",
    "data.held_out_fraction": "it would move text between validation and training",
    **dict.fromkeys(
        ("data.chat_template", "data.query_prompt", "data.document_prompt"), "the model has learned the old one"
    ),
    **dict.fromkeys(("data.source_language", "data.target_language"), "the model has learned the old one"),
    "weights": _ONLY_AT_START,
    "model.pretrained": _ONLY_AT_START,
    "model.init_range": _ONLY_AT_START,
    "model.tied": "the saved weights were trained the other way",
    "model._target_": "the saved weights belong to the old model",
    "model.name": "the saved weights belong to the old model",
    **dict.fromkeys(
        ("model.lora_rank", "model.lora_alpha", "model.lora_modules", "model.quantize"),
        "the saved weights were trained the other way",
    ),
    **dict.fromkeys(("optimizer.name", "optimizer._target_"), "the saved optimizer state belongs to the old optimizer"),
}
# They change nothing in a run that has no step left to take.
_OF_STEPS = ("optimizer.*", "schedule.*", "train.clip_norm", "train.loss_multiplier", "train.ema_decay")
_NOT_SETTINGS = ("run.dir", "choices.*", "command")
_ABSENT = "(none)"
_RESTORE = "Restore the data, or start a new run.dir with weights= set to this run's last.pt."


def is_finished(config: Config, checkpoint: dict[str, Any]) -> bool:
    """Whether the run has no step left to take under this config."""
    train = config.train
    last_step = min(train.max_steps or math.inf, train.total_steps(checkpoint["steps_per_epoch"]))
    is_out_of_patience = bool(train.patience) and checkpoint["progress"].get("stale_epochs", 0) >= train.patience
    return checkpoint["step"] >= last_step or is_out_of_patience


def review_config(job: Job, checkpoint: dict[str, Any]) -> list[str]:
    """Refuse each changed key with its reason, or else log it. No change passes in silence. Return those keys."""
    # Compare with the config in the checkpoint, so that an edited config.yaml is noticed too.
    folder = str(job.config.run.dir)
    before = flatten(without_secrets(relocated(checkpoint["config"], folder)))
    now = flatten(job.tree)
    if before["train.batch_size"] == "auto" != now["train.batch_size"]:
        before["train.batch_size"] = checkpoint["settled"]["batch_size"]
    given = job.overrides.keys() | flatten(job.saved or {}).keys()
    changed = {
        key: (before.get(key, _ABSENT), now.get(key, _ABSENT))
        for key in {**before, **now}
        if before.get(key, _ABSENT) != now.get(key, _ABSENT)
        and {} not in (before.get(key), now.get(key))
        and (key in before or key in given)  # a key newer than the run is no change
        and not any(fnmatchcase(key, pattern) for pattern in _NOT_SETTINGS)
    }
    for key, (old, new) in changed.items():
        has_fingerprint = "base" in checkpoint or any("reference" in name for name in checkpoint.get("frozen", {}))
        is_moved_base = key == "model.name" and has_fingerprint  # the fingerprint decides
        is_copied = os.path.isabs(str(old)) and counterpart(old, before["run.dir"], folder) == new  # with the run
        if key.startswith("data.mix") and {old, new} - {None, _ABSENT}:
            raise UserError(f"data.mix cannot change in a run that has begun: {_POSITION}. Start a new run.dir.")
        if key in _FIXED and old != _ABSENT and not is_moved_base and not is_copied:
            raise UserError(
                f"{key} cannot change from {old} to {new} in a run that has begun: {_FIXED[key]}. Keep it, or "
                f"start a new run.dir with weights={job.config.run.dir}/checkpoints/last.pt."
            )
        is_rate = key in ("optimizer.lr", "optimizer.head_lr", "optimizer.layer_decay", "optimizer.groups")
        if before["schedule.name"] == now["schedule.name"] == "custom" and (is_rate or key.startswith("schedule.")):
            raise UserError(
                f"{key} cannot change, as the saved state of the scheduler holds it. Choose another schedule."
            )
        if any(fnmatchcase(key, pattern) for pattern in _OF_STEPS) and is_finished(job.config, checkpoint):
            raise UserError(
                f"{key}={new} would have no effect, as the run in {folder} has taken all its steps with {old}. Name "
                "another run.dir, or extend this run with train.epochs or train.max_steps."
            )
        if key in PREPROCESSING_KEYS and new is None:
            raise UserError(f"{key} cannot go back to null: the run keeps the preprocessing that it has. Give a value.")
    scores = checkpoint["progress"]["scores"]
    if scores and not any(key.startswith(("task.", "train.ema_decay", "model.", "metrics")) for key in changed):
        monitored_tag(job.config, tags_of(scores))
    for key, (old, new) in changed.items():
        log.info("changed: %s from %s to %s", key, old, new)
    schedule = job.config.schedule.name
    if {"train.epochs", "train.steps"} & changed.keys() and schedule in ("cosine", "linear", "onecycle"):
        log.info("the %s schedule is stretched over the new length", schedule)
    for remark in checkpoint.get("remarks", ()):
        log.info("%s", remark)
    return list(changed)


def review_classes(info: DataInfo, checkpoint: dict[str, Any]) -> None:
    for name in ("classes", "vocabulary"):
        old, new = checkpoint["info"][name] or [], getattr(info, name) or []
        if old != new:
            parts = {"gone": sorted(set(old) - set(new)), "new": sorted(set(new) - set(old))}
            detail = "; ".join(f"{what}: {some(names)}" for what, names in parts.items() if names) or "another order"
            raise UserError(f"the data's {name} changed since the run began ({detail}). {_RESTORE}")


def review_size(train_size: int, checkpoint: dict[str, Any]) -> None:
    former = checkpoint["train_size"]
    if train_size != former and checkpoint.get("train_size_may_differ"):
        text = "the run began with %d training samples, and this release reads %d. Some repeat or wait in this epoch."
        log.info(text, former, train_size)
    elif train_size != former:
        raise UserError(f"the training data had {former} samples, and now has {train_size}. {_RESTORE}")


def review_samples(train: OpenSplit, checkpoint: dict[str, Any]) -> Fingerprint | None:
    """Refuse training data with other content than the run's. Return the fingerprint for its next checkpoints."""
    now = fingerprint(train.dataset)
    if differs(checkpoint.get("train_fingerprint"), now):
        raise UserError(f"the training data has other samples than it had when the run began. {_RESTORE}")
    return now


def review_monitor(config: Config, folder: RunFolder, progress: Progress) -> Progress:
    """If train.monitor has changed, choose the best anew among the checkpoints that remain."""
    tags = tags_of(progress.scores)
    if not progress.monitored or (config.train.monitor != "auto" and not find_tag(config.train.monitor, tags)):
        return progress
    name = monitored_tag(config, tags)
    monitored = f"{direction(config, name, progress.monitored)} {name}"
    if monitored != progress.monitored:
        progress.forget_record()
        progress.monitored = monitored
        for kept in map(peek, reversed(kept_checkpoints(folder))):
            scored = kept and kept["scored_step"] == kept["step"] <= progress.step
            comparable = scored and (
                progress.val_varies or kept.get("val_fingerprint") in (None, progress.val_fingerprint)
            )
            if comparable and beats(value := tags_of(kept["scores"]).get(name, math.nan), progress.best, monitored):
                progress.best = progress.best_of_epochs = value
                progress.best_step = kept["step"]
        log.info("of the checkpoints that are kept, step %s has the %s", progress.best_step, monitored)
    return progress

"""Whether a run can go on under a changed config or changed code, and what a job takes over from it."""

import logging
import math
import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from trainer.assembly.parts import Parts
from trainer.checkpoint.files import kept_checkpoints, peek
from trainer.checkpoint.weights import Weights
from trainer.config.environment import without_secrets
from trainer.config.job import Job
from trainer.config.relocation import counterpart, relocated
from trainer.config.schema import PREPROCESSING_KEYS, Config, flatten, is_url
from trainer.errors import UserError, some
from trainer.parallel.world import World
from trainer.runtime.session import Session
from trainer.state.identity import Identity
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
    **dict.fromkeys(
        ("data.source_language", "data.target_language", "model.tokenizer"), "the model has learned the old one"
    ),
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


@dataclass(kw_only=True)
class Resumption:
    """What a job takes over from the run that it continues. For a new run, the checkpoint is empty."""

    weights: Weights | None
    checkpoint: dict[str, Any]
    settled: dict[str, Any]  # what each `auto` chose when the run began; a new run fills it in
    precision: str
    identity: Identity
    changed_keys: list[str]

    @classmethod
    def review(cls, job: Job, session: Session, weights: Weights | None) -> "Resumption":
        """Refuse a job whose config or objects do not suit the checkpoint. All ranks must call it."""
        checkpoint = weights.checkpoint if weights else {}
        settled = dict(checkpoint.get("settled", {}))
        precision = _settle_precision(job, session, settled)
        identity = Identity(job.given.objects)
        if known := checkpoint.get("identity"):
            is_over = is_finished(job.config, checkpoint)
            session.world.on_first(partial(identity.review, known, str(job.config.run.dir), is_over))
        return cls(
            weights=weights,
            checkpoint=checkpoint,
            settled=settled,
            precision=precision,
            identity=identity,
            changed_keys=review_config(job, checkpoint) if checkpoint else [],
        )

    @property
    def step(self) -> int:
        return self.checkpoint.get("step", 0)

    def review_code(self, parts: Parts, world: World) -> bool:
        """Name the user's code that has changed. Return whether the model or the task is not as it was scored."""
        self.identity.add_code(parts.model, parts.task.source, parts.task.built_in.users_functions())
        changed = world.on_first(partial(self.identity.changes, self.checkpoint.get("identity") or {}))
        if changed:
            log.info("changed: %s", some(changed))
        return any(key.startswith(("model", "task")) for key in (*self.changed_keys, *changed))


def _settle_precision(job: Job, session: Session, settled: dict[str, Any]) -> str:
    """A run keeps what train.precision=auto chose at its start, or its numbers would depend on where it goes on."""
    if job.config.train.precision == "auto":
        fastest = session.precision(job.config)
        kept = settled.setdefault("precision", fastest)
        if kept != fastest:
            log.info("the run began in %s and keeps it. train.precision=%s may be faster here.", kept, fastest)
        job.config.train.precision = kept
    return job.config.train.precision


def is_finished(config: Config, checkpoint: dict[str, Any]) -> bool:
    """Whether the run has no step left to take under this config."""
    train = config.train
    last_step = min(train.max_steps or math.inf, train.total_steps(checkpoint["steps_per_epoch"]))
    is_out_of_patience = bool(train.patience) and checkpoint["progress"].get("stale_epochs", 0) >= train.patience
    return checkpoint["step"] >= last_step or is_out_of_patience


def review_config(job: Job, checkpoint: dict[str, Any]) -> list[str]:
    """Refuse each changed key with its reason, or else log it. No change passes in silence. Return those keys."""
    # Compare with the config in the checkpoint, so that an edited config.yaml is noticed too.
    before = flatten(without_secrets(relocated(checkpoint["config"], str(job.config.run.dir))))
    changed = _changes(job, before, checkpoint)
    for key, (old, new) in changed.items():
        if not _has_only_moved(key, new, before, job, checkpoint):
            _refuse_if_fixed(key, old, new, job)
        if before["schedule.name"] == job.config.schedule.name == "custom":
            _refuse_if_in_scheduler(key)
        if any(fnmatchcase(key, pattern) for pattern in _OF_STEPS) and is_finished(job.config, checkpoint):
            raise UserError(
                f"{key}={new} would have no effect, as the run in {job.config.run.dir} has taken all its steps with "
                f"{old}. Name another run.dir, or extend this run with train.epochs or train.max_steps."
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


def _changes(job: Job, before: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each key that has changed."""
    now = flatten(job.tree)
    if before["train.batch_size"] == "auto" and now["train.batch_size"] != "auto":
        before = {**before, "train.batch_size": checkpoint["settled"]["batch_size"]}
    given = job.overrides.keys() | flatten(job.saved or {}).keys()
    changed = {}
    for key in {**before, **now}:
        old = before.get(key, _ABSENT)
        new = now.get(key, _ABSENT)
        is_newer_than_run = key not in before and key not in given
        is_setting = not any(fnmatchcase(key, pattern) for pattern in _NOT_SETTINGS)
        if old != new and {} not in (old, new) and is_setting and not is_newer_than_run:
            changed[key] = (old, new)
    return changed


def _has_only_moved(key: str, new: Any, before: dict[str, Any], job: Job, checkpoint: dict[str, Any]) -> bool:
    """Whether the key names the same files as before, in another place."""
    has_fingerprint = "base" in checkpoint or any("reference" in name for name in checkpoint.get("frozen", {}))
    if key == "model.name" and has_fingerprint:  # the fingerprint decides, once the weights are read
        return True
    old = before.get(key, _ABSENT)
    if key == "weights" and is_url(old) and "${" in old:  # a signed URL expires, and is signed anew
        return old.partition("?")[0] == str(new).partition("?")[0]
    return os.path.isabs(str(old)) and counterpart(old, before["run.dir"], str(job.config.run.dir)) == new


def _refuse_if_fixed(key: str, old: Any, new: Any, job: Job) -> None:
    if key.startswith("data.mix") and {old, new} - {None, _ABSENT}:
        raise UserError(f"data.mix cannot change in a run that has begun: {_POSITION}. Start a new run.dir.")
    if key in _FIXED and old != _ABSENT:
        raise UserError(
            f"{key} cannot change from {old} to {new} in a run that has begun: {_FIXED[key]}. Keep it, or "
            f"start a new run.dir with weights={job.config.run.dir}/checkpoints/last.pt."
        )


def _refuse_if_in_scheduler(key: str) -> None:
    is_rate = key in ("optimizer.lr", "optimizer.head_lr", "optimizer.layer_decay", "optimizer.groups")
    if is_rate or key.startswith("schedule."):
        raise UserError(f"{key} cannot change, as the saved state of the scheduler holds it. Choose another schedule.")


def review_monitor(config: Config, folder: RunFolder, progress: Progress) -> Progress:
    """If train.monitor has changed, choose the best anew among the checkpoints that remain."""
    tags = tags_of(progress.scores)
    if not progress.monitored or (config.train.monitor != "auto" and not find_tag(config.train.monitor, tags)):
        return progress
    name = monitored_tag(config, tags)
    monitored = f"{direction(config, name, progress.monitored)} {name}"
    if monitored == progress.monitored:
        return progress
    progress.forget_record()
    progress.monitored = monitored
    for kept in map(peek, reversed(kept_checkpoints(folder))):
        if not (kept and kept["scored_step"] == kept["step"] <= progress.step):
            continue
        is_comparable = progress.val_varies or kept.get("val_fingerprint") in (None, progress.val_fingerprint)
        value = tags_of(kept["scores"]).get(name, math.nan)
        if is_comparable and beats(value, progress.best, monitored):
            progress.best = progress.best_of_epochs = value
            progress.best_step = kept["step"]
    log.info("of the checkpoints that are kept, step %s has the %s", progress.best_step, monitored)
    return progress

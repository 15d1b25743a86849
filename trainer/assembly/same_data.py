"""Refuses to continue a run on other training data than it began with."""

import logging
from typing import Any

from trainer.errors import UserError, some
from trainer.loader.fingerprint import Fingerprint, differs, fingerprint
from trainer.loader.split import OpenSplit
from trainer.protocols import DataInfo

log = logging.getLogger(__name__)


_RESTORE = "Restore the data, or start a new run.dir with weights= set to this run's last.pt."


def review_classes(info: DataInfo, checkpoint: dict[str, Any]) -> None:
    for name in ("classes", "vocabulary"):
        old = checkpoint["info"][name] or []
        new = getattr(info, name) or []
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

"""Refuses labels and splits that would give a wrong model or a wrong score."""

import logging
import unicodedata
from collections import Counter

import numpy as np

from trainer.errors import UserError, some
from trainer.splits.limits import MOST_SKIPPED, is_too_many
from trainer.splits.records import Records

log = logging.getLogger(__name__)

_FEW_CLASSES = 20
_IF_MEANT = "If that is meant, set data.verbatim=true."


def review_cells(records: Records, is_training: bool) -> None:
    name = records.files[0].name
    if 2 * records.arrays.facts["lists"] > len(records):
        raise UserError(
            f"the inputs of {name} look like lists of chat messages or of tokens, and would be read as text. For chats "
            f"use experiment=sft, and for tokens data=custom. {_IF_MEANT}"
        )
    if not is_training:
        return
    labels = records.label_names
    spellings = Counter(map(_gist, labels))
    if alike := sorted((label for label in labels if spellings[_gist(label)] > 1), key=_gist):
        raise UserError(
            f"these labels of {name} differ only in letter case, width or a period, and would be different classes: "
            f"{some(alike, 6)}. Spell each in one way. {_IF_MEANT}"
        )
    if records.columns.kind == "class" and len(labels) > max(len(records) / 2, _FEW_CLASSES):
        raise UserError(
            f"the {len(records)} samples of {name} have {len(labels)} classes. Check data.target; numbers need "
            f"task=regression. {_IF_MEANT}"
        )


def _gist(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def review_twins(split: str, is_twin: np.ndarray, is_allowed: bool) -> None:
    """`is_twin` says for each sample of a split whether it is in the training data. Published splits share a few."""
    twins = int(is_twin.sum())
    if not twins:
        return
    problem = f"{twins} samples of data.{split} are in data.train too, out of {len(is_twin)}"
    if is_too_many(twins, len(is_twin), MOST_SKIPPED) and not is_allowed:
        raise UserError(
            f"{problem}, which would inflate its scores. Remove them from one side, or set data.allow_overlap=true."
        )
    log.warning("%s, which inflates its scores", problem)

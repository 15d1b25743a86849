"""What the splits of image folders, tables and shards have in common: chosen rows, and their targets."""

import functools
import logging
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainer.errors import UserError, some
from trainer.formats.cells import folded
from trainer.interfaces.data_info import are_whole_numbers
from trainer.interfaces.split import BuiltInSplit
from trainer.protocols import DataInfo

log = logging.getLogger(__name__)

_IMAGENET_CLASSES = 1000


@dataclass
class Selection:
    """The rows of a source that make up one split."""

    rows: np.ndarray
    targets: Any  # indexing it with a row, or with an array of rows, gives NumPy values
    name: Callable[[int], str]  # names a row in messages and reports
    interleave: int | None = None
    origin: Callable[[int], dict[str, Any]] | None = None  # where a row lies, and what it holds


def parts_of_rows(rows: Selection, owners: np.ndarray) -> Selection:
    """Select the samples that these rows were cut into. `owners` has each sample's row, in ascending order."""
    starts = np.searchsorted(owners, rows.rows)
    counts = np.searchsorted(owners, rows.rows, "right") - starts
    chosen = np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    origin = functools.partial(_of_owner, rows.origin, owners) if rows.origin else None
    return Selection(chosen, None, functools.partial(_of_owner, rows.name, owners), origin=origin)


def _of_owner(describe: Callable[[int], Any], owners: np.ndarray, sample: int) -> Any:
    return describe(int(owners[sample]))


class Samples(BuiltInSplit):
    """A dataset over a Selection. Subclasses add `__getitem__`."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.interleave = selection.interleave

    def __len__(self) -> int:
        return len(self.selection.rows)

    def row(self, index: int) -> int:
        return int(self.selection.rows[index])

    def sample_name(self, index: int) -> str:
        return self.selection.name(self.row(index))

    def origin(self, index: int) -> dict[str, Any]:
        return self.selection.origin(self.row(index)) if self.selection.origin else {}

    def target(self, index: int) -> Any:
        """Return a class as an int, and any other target as a tensor."""
        value = self.selection.targets[self.row(index)]
        return torch.tensor(value) if value.ndim else int(value)


def as_whole_number(label: str) -> str:
    """pandas writes the class 1 as 1.0 as soon as its column has an empty cell."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)


def match_labels(labels: list[str], info: DataInfo, origin: object, used: list[str] | None = None) -> np.ndarray:
    """Return the model's output for each label, or -1. The `used` labels, by default all, must have one.

    Labels are matched by name, and in another letter case or with a .0 where that is unambiguous.
    """
    classes = info.classes or []
    used = labels if used is None else used
    known = {name: number for names in (info.class_ids, classes) for number, name in enumerate(names or [])}
    synsets = sorted(label for label in labels if re.fullmatch(r"n\d{8}", label) and label not in known)
    if len(synsets) == len(classes) == _IMAGENET_CLASSES:  # ImageNet's classes are numbered in sorted order
        known = {name: number for number, name in enumerate(synsets)}
    elif are_whole_numbers(list(map(as_whole_number, used))) and known and not any(map(str.isdigit, known)):
        known = {str(number): number for number in range(len(classes))}
        meanings = some((f"{number} is {name}" for number, name in enumerate(classes)), 3)
        log.warning("the labels of %s are read as the model's class numbers: %s", origin, meanings)
    spellings = Counter(map(_gist, known))
    alike = {_gist(name): number for name, number in known.items() if spellings[_gist(name)] == 1}
    numbers = {label: known.get(label, alike.get(_gist(label), -1)) for label in labels}
    if unknown := [label[:60] for label in used if numbers[label] < 0]:
        raise UserError(
            f"{origin} has labels that the model was not trained on: {some(unknown)}. Rename or remove them; "
            f"the model's classes are {some(name[:60] for name in classes)}."
        )
    return np.array([numbers[label] for label in labels], np.int64)


def _gist(label: str) -> str:
    return as_whole_number(folded(label))

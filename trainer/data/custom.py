"""data=custom: the user's own datasets."""

import array
import copy
import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

from trainer.config.schema import require_int
from trainer.errors import UserError, some
from trainer.interfaces.source import USUAL_CHAT_LENGTH, BuiltInSource, SourceTraits
from trainer.interfaces.split import are_one_function, owners
from trainer.protocols import DataInfo, Purpose
from trainer.splits.holdout import random_rows, report_leak, require_val_fraction
from trainer.splits.streams import as_stream
from trainer.splits.wrappers import View, with_members
from trainer.text.collation import PadCollator

log = logging.getLogger(__name__)


@dataclass
class Datasets(BuiltInSource):
    """The source of data=custom and of `fit`. It adds a held-out part and a collate function to the datasets."""

    train: Any
    val: Any = None
    test: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    root: str | None = None  # the datasets' arguments can refer to it as ${data.root}
    val_fraction: float = 0.0
    split_seed: int = 0
    allow_overlap: bool = False

    traits = SourceTraits(usual_length=USUAL_CHAT_LENGTH, wraps_datasets=True)

    def __post_init__(self) -> None:
        require_val_fraction(self.val_fraction)
        if self.val_fraction and self.val is not None:
            raise UserError("data.val and data.val_fraction are both set. Set only one of them.")
        require_int("data.split_seed", self.split_seed, 0)

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        first = self._parts(self.train)[0]
        preprocessing = getattr(first, "preprocessing", None)
        return DataInfo(
            classes=max((_classes_of(part) or [] for part in self._parts(self.train)), key=len) or None,
            preprocessing=dict(preprocessing) if isinstance(preprocessing, Mapping) else {},
        )

    def _parts(self, dataset: Any) -> list[Any]:
        """Return the datasets within any Subsets and ConcatDatasets."""
        whole = _origin(dataset)[0]
        if not isinstance(whole, ConcatDataset) or hasattr(whole, "classes"):
            return [whole]
        return [inner for part in whole.datasets for inner in self._parts(part)]

    def is_given(self, split: str) -> bool:
        return getattr(self, split) is not None

    def remember(self) -> dict[str, Any] | None:
        return {"size": len(self.train), "split_seed": self.split_seed} if self.val_fraction else None

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        if self.val_fraction and "size" in record and record != self.remember():
            problem = "data.train or data.split_seed has changed, so the held-out samples may have been trained on"
            remedy = "Restore it, or name a separate data.val."
            if purpose == "start":
                remedy += " If it is other data, set data.allow_overlap=true."
            # A dataset of another length is divided anew, so most of a grown one's held-out part was trained on.
            report_leak(problem, remedy, purpose, is_likely=not self.allow_overlap)

    def open(self, split: str, info: DataInfo) -> Any:
        dataset = getattr(self, split)
        if isinstance(dataset, str | int | float):
            raise UserError(f"data.{split}={dataset} is not a dataset. Set data.{split}._target_=module.Name.")
        for part in self._parts(dataset):
            _check_classes(split, part, info)
        if dataset is not None and split != "train":
            self.review_overlap(split, self, split)
        if not self.collate and _holds_datasets(dataset):
            raise UserError(f'data.{split} holds datasets, not samples. Give each a name: {{"news": a, "mail": b}}.')
        if self.val_fraction and split != "test":
            dataset = self._part_of_train(split)
        else:
            dataset = with_members(f"data.{split}", dataset)
        collate = self.collate or _collate_fn_of(f"data.{split}", dataset)
        has_own_way = any(hasattr(dataset, name) for name in ("collate_samples", "fetch_batch", "tensors"))
        if not collate and not has_own_way and info.tokenizer is not None:
            collate = PadCollator(info.tokenizer)
        if (stream := as_stream(split, dataset, collate)) is not None:
            return stream
        if collate and hasattr(dataset, "__len__"):
            return View(dataset, range(len(dataset)), collate)
        return dataset

    def _part_of_train(self, split: str) -> "View":
        dataset = with_members("data.train", self.train)
        if not hasattr(dataset, "__len__") or hasattr(dataset, "stream_count") or isinstance(dataset, IterableDataset):
            raise UserError("data.val_fraction needs a dataset with a length and independent samples. Name a data.val.")
        if split != "train":
            dataset = _without_augmentation(dataset)
        return View(dataset, array.array("q", random_rows(len(dataset), self.val_fraction, self.split_seed, split)))

    def review_overlap(self, split: str, other: BuiltInSource, key: str) -> None:
        trained, trained_rows = _origin(self.train)
        scored, scored_rows = _origin(getattr(other, key))
        if trained_rows is None or scored_rows is None or not _are_alike(trained, scored):
            return
        if shared := int(np.isin(scored_rows, trained_rows).sum()):
            problem = f"{shared} of the {len(scored_rows)} samples of data.{split} are in data.train too"
            if not self.allow_overlap:
                raise UserError(
                    f"{problem}. That happens when each call draws its own random split. Give all the data as "
                    "data.train with data.val_fraction=0.2, or set data.allow_overlap=true."
                )
            log.warning("%s, which inflates its scores", problem)


def _collate_fn_of(key: str, dataset: Any) -> Callable[[list[Any]], Any] | None:
    """Return the `collate_fn` that a dataset has for a DataLoader, unless it has a `collate_samples` for us."""
    functions = [owner.collate_fn for owner in owners(dataset, "collate_fn")]
    if not functions or hasattr(dataset, "collate_samples"):
        return None
    if not are_one_function(functions):
        raise UserError(f"the parts of {key} share batches, and each has another collate_fn. Name one in data.collate.")
    first = functions[0]
    lacks_self = inspect.ismethod(first) and not inspect.signature(first).parameters  # it is used as Class.collate_fn
    return first.__func__ if lacks_self else first


def _holds_datasets(given: Any) -> bool:
    if not isinstance(given, dict | list | tuple):
        return False
    items = given.values() if isinstance(given, dict) else given
    return isinstance(next(iter(items), None), Dataset | DataLoader)


def _without_augmentation(dataset: Any) -> Any:
    """Return a copy with no augmentation, and leave the dataset itself as it is."""
    if not list(owners(dataset, "without_augmentation")):
        return dataset
    dataset = copy.copy(dataset)
    if hasattr(dataset, "without_augmentation"):
        dataset.without_augmentation()
    elif isinstance(dataset, Subset):
        dataset.dataset = _without_augmentation(dataset.dataset)
    elif isinstance(dataset.datasets, dict):
        dataset.datasets = {key: _without_augmentation(part) for key, part in dataset.datasets.items()}
    else:
        dataset.datasets = [_without_augmentation(part) for part in dataset.datasets]
    return dataset


def _origin(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """Return the dataset inside any Subsets, and the rows of it that they select."""
    if not isinstance(dataset, Subset):
        return dataset, None
    whole, rows = _origin(dataset.dataset)
    return whole, np.asarray(dataset.indices, np.int64) if rows is None else rows[np.asarray(dataset.indices, np.int64)]


def _are_alike(first: Any, second: Any) -> bool:
    """Compare two datasets by their attributes. Reading samples could disturb them, and transforms may differ."""
    if first is second:
        return True
    if type(first) is not type(second) or len(first) != len(second):
        return False
    verdicts = {_same(value, getattr(second, name, None)) for name, value in getattr(first, "__dict__", {}).items()}
    return True in verdicts and False not in verdicts


def _same(first: Any, second: Any) -> bool | None:
    if isinstance(first, torch.Tensor | np.ndarray):
        return type(first) is type(second) and np.array_equal(
            first.ravel()[:100_000].tolist(), second.ravel()[:100_000].tolist()
        )
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        verdicts = set(map(_same, first[:1000], second[:1000])) - {None}
        return all(verdicts) if verdicts else None
    if isinstance(first, int | float):
        return None if first == second else False  # an equal size or flag proves nothing
    return bool(first == second) if isinstance(first, str | PathLike) else None


def _classes_of(dataset: Any) -> list[str] | None:
    classes = getattr(_origin(dataset)[0], "classes", None)
    if isinstance(classes, int):
        classes = range(classes)
    return [str(name) for name in classes] if isinstance(classes, list | tuple | range | np.ndarray) else None


def _check_classes(split: str, dataset: Any, info: DataInfo) -> None:
    own = _classes_of(dataset) or []
    known = info.classes or []
    for number, (name, expected) in enumerate(zip(own, known, strict=False)):
        if name != expected and name in known:
            raise UserError(
                f"the label {number} means {name} in data.{split} and {expected} to the model, so the scores would be "
                f"wrong. Give it the same classes in the same order: {some(known)}."
            )

"""What tables and shards share as data sources: classes, the held-out part, and the kinds of input."""

import functools
import logging
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.schema import SPLITS, TARGET_KINDS, require, require_int
from trainer.data.cache import cached_arrays, stamps
from trainer.data.downloads import cache_folder
from trainer.data.holdout import Holdout, Items, divide
from trainer.data.image.augmentation import Augmentation
from trainer.data.image.decoder import sides
from trainer.data.image.settings import check_augmentation, check_preprocessing, settle_preprocessing
from trainer.data.patterns import find_files
from trainer.data.records.index import Columns, Record, Records, write_records
from trainer.data.records.samples import Chosen, Packed, PictureSamples, TextSamples
from trainer.data.tokens.tokenizer import Tokenizing
from trainer.errors import UserError, some
from trainer.protocols import DataInfo, Purpose

log = logging.getLogger(__name__)


def are_whole_numbers(labels: list[str]) -> bool:
    return bool(labels) and all(re.fullmatch("0|[1-9][0-9]{0,17}", label) for label in labels)


def names_in(value: Any) -> tuple[str, ...]:
    """Of a key that holds one name, a list of them, or null."""
    return tuple(map(str, value if isinstance(value, list) else [] if value is None else [value]))


@dataclass(kw_only=True)
class LabelledSource(ABC):
    """No file is opened until it is needed, so that a run can predict where its training data is not."""

    target_kind: str
    train: Any = None
    val: Any = None
    test: Any = None
    input: Any = None
    target: Any = None
    label_separator: str = ";"
    val_fraction: float = 0.0
    split_seed: int = 0
    max_length: int | None = None
    size: int | None = None
    resize: int | None = None
    interpolation: str | None = None
    mean: Any = None
    std: Any = None
    crop_scale: Any = (0.08, 1.0)
    flip: bool = True
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        kind, targets = self.target_kind, names_in(self.target)
        require(kind in TARGET_KINDS, "data.target_kind", kind, f"null or one of {', '.join(TARGET_KINDS)}")
        several = "one name; several are for task=multilabel or task=regression"
        require(len(targets) < 2 or kind in ("labels", "number"), "data.target", self.target, several)
        require(len(names_in(self.input)) <= (1 if kind == "text" else 2), "data.input", self.input, "fewer names")
        require(not set(targets) & set(names_in(self.input)), "data.target", self.target, "other than data.input")
        usable = isinstance(self.val_fraction, int | float) and 0 <= self.val_fraction < 1
        require(usable, "data.val_fraction", self.val_fraction, "a number from 0 to below 1")
        require_int("data.split_seed", self.split_seed, 0)
        separator = self.label_separator
        require(isinstance(separator, str) and bool(separator), "data.label_separator", separator, "text, such as ';'")
        keys = ("size", "resize", "interpolation", "mean", "std")
        self._given = {key: value for key in keys if (value := getattr(self, key)) is not None}
        check_preprocessing(self._given, can_estimate=False)
        check_augmentation(self.crop_scale, flip=self.flip)
        self._record: tuple[dict[str, Any] | None, str] = None, "start"
        self._opened: dict[str, Records] = {}

    @property
    @abstractmethod
    def has_pictures(self) -> bool: ...

    @abstractmethod
    def columns(self) -> Columns: ...

    @abstractmethod
    def scan(self, files: list[Path], columns: Columns) -> Iterator[Record]: ...

    @abstractmethod
    def sample_name(self, records: Records, row: int) -> str: ...

    @abstractmethod
    def locate_picture(self, records: Records, row: int) -> tuple[str, bytes | None]: ...

    def scan_options(self) -> Any:
        """What `scan` depends on besides its arguments."""
        return None

    def in_order(self, labels: list[str]) -> list[str]:
        """The model's classes."""
        return sorted(labels, key=int if are_whole_numbers(labels) else None)

    def records(self, split: str) -> Records:
        if split not in self._opened:
            files, columns = find_files(f"data.{split}", getattr(self, split)), self.columns()
            version = [stamps(files), self.scan_options()]
            arrays = cached_arrays(
                cache_folder(self.cache_dir),
                (files, columns),
                version,
                lambda writer: write_records(self.scan(files, columns), columns, writer),
            )
            records, skipped, reasons = (
                Records(files, columns, arrays, version),
                arrays.facts["skipped"],
                arrays.facts["reasons"],
            )
            if not len(records):
                why = f": {reasons[0]}, and so on. Check data.input and data.target" if reasons else ". Check it"
                raise UserError(f"data.{split} ({files[0]}) has no usable sample{why}.")
            if skipped:
                log.warning(
                    "data.%s: skipped %d of %d samples: %s",
                    split,
                    skipped,
                    skipped + len(records),
                    "; ".join(reasons[:3]),
                )
                log.info("skipped:\n%s", "\n".join(reasons), extra={"file_only": True})
            for doubt in arrays.facts["doubts"]:
                log.warning("%s", doubt)
            self._opened[split] = records
        return self._opened[split]

    def first_split(self) -> str:
        if (split := next((name for name in SPLITS if getattr(self, name) is not None), None)) is None:
            raise UserError("data.train has no value. Give it one: data.train=FILE")
        return split

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        records = self.records(self.first_split())
        classes = list(records.columns.targets) if self.target_kind == "number" else self.in_order(records.label_names)
        if self.target_kind == "class" and len(records.label_names) == 1 and self.train is not None:
            raise UserError(
                f"every {records.columns.targets[0]} in data.train is {records.label_names[0]}. Check data.target."
            )
        info = DataInfo(classes=classes or None)
        if self.has_pictures:
            info.preprocessing = settle_preprocessing(preferred, self._given)
            info.input_shape = [len(info.preprocessing["mean"]), *sides(info.preprocessing["size"])]
        return info

    @property
    def _holds_out(self) -> bool:
        return self.val is None and self.train is not None and bool(self.val_fraction or self._record[0])

    def _items(self) -> Items:
        records = self.records("train")
        if self.target_kind == "class" and records.label_names:
            return Items(str(records.files[0]), records.label_names, records.arrays["labels"], records.keys)
        return Items(str(records.files[0]), [""], np.zeros(len(records), np.int32), records.keys)

    @functools.cached_property
    def _holdout(self) -> Holdout:
        return divide(self._items(), self.val_fraction, self.split_seed, *self._record)

    def remember(self) -> dict[str, Any] | None:
        return self._holdout.record(self._items()) if self._holds_out else {"trained_on_all": True}

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        if "val" in record:
            self._record = record, purpose
        elif record.get("trained_on_all") and self._holds_out:
            problem = "these weights were trained with nothing held out, so a part of data.train may be no test of them"
            if purpose != "start":
                raise UserError(f"{problem}. Name a data.val, or set data.val_fraction=0.")
            log.warning("%s", problem)

    def open(self, split: str, info: DataInfo) -> Any:
        if self._holds_out and split != "test":
            records, rows = self.records("train"), self._holdout.train if split == "train" else self._holdout.val
        elif getattr(self, split) is not None:
            records = self.records(split)
            rows = np.arange(len(records))
        else:
            return None
        if split == "train":
            _review_labels(records)
        elif "train" in self._opened and records is not self._opened["train"]:
            _warn_of_twins(split, records, self._opened["train"])
        chosen = Chosen(records, rows, self.sample_name, _class_numbers(records, info), len(info.classes or []))
        return self.samples(chosen, split, info) if len(rows) else None

    def samples(self, chosen: Chosen, split: str, info: DataInfo) -> Any:
        if self.has_pictures:
            if "size" not in info.preprocessing:
                raise UserError("these weights were not trained on images. Use the data that they were made for.")
            augmentation = Augmentation(info.preprocessing, tuple(self.crop_scale), self.flip, False, 0.0)
            return PictureSamples(
                chosen, self.locate_picture, info.preprocessing, augmentation if split == "train" else None
            )
        tokenizing = Tokenizing.of(info, self.max_length)
        tokens = tokenizing.of_records(chosen.records, cache_folder(self.cache_dir))
        if chosen.records.columns.targets:
            return TextSamples(chosen, tokens, tokenizing)
        texts = tokens.ragged("input_ids")
        lengths = texts.lengths(chosen.rows)
        return Packed(tokens, texts.ends[chosen.rows] - lengths, lengths, tokenizing.max_length)


def _warn_of_twins(split: str, scored: Records, trained: Records) -> None:
    # Of a shard's pictures only names and sizes are known, and those may agree by chance.
    if scored.columns.texts or set(scored.files) & set(trained.files):
        twins = int(np.isin(scored.keys[:, 0], trained.keys[:, 0]).sum())
        if twins:
            log.warning("%d samples of data.%s are in data.train too, so its scores will be too good", twins, split)


def _review_labels(records: Records) -> None:
    names = records.label_names
    spellings = Counter(name.casefold() for name in names)
    if alike := sorted((name for name in names if spellings[name.casefold()] > 1), key=str.casefold):
        log.warning("these labels differ only in letter case, and are taken as different classes: %s", some(alike, 6))
    if records.columns.kind == "class" and len(names) > max(len(records) / 2, 20):
        log.warning(
            "%d samples have %d classes. Check data.target; numbers need task=regression.", len(records), len(names)
        )


def _class_numbers(records: Records, info: DataInfo) -> np.ndarray:
    """By name, and in another letter case where that leaves no doubt."""
    known = {name: number for names in (info.class_ids, info.classes) for number, name in enumerate(names or [])}
    if are_whole_numbers(records.label_names) and known and not any(map(str.isdigit, known)):
        known = {str(number): number for number in range(len(info.classes or []))}
        meanings = some((f"{number} is {name}" for number, name in enumerate(info.classes or [])), 3)
        log.warning("the labels of %s are taken for the model's own numbers: %s", records.files[0].name, meanings)
    spellings = Counter(name.casefold() for name in known)
    folded = {name.casefold(): number for name, number in known.items() if spellings[name.casefold()] == 1}
    numbers = [known.get(name, folded.get(name.casefold(), -1)) for name in records.label_names]
    if unknown := [name[:60] for name, number in zip(records.label_names, numbers, strict=True) if number < 0]:
        raise UserError(
            f"{records.files[0]} has labels that the model was not trained on: {some(unknown)}. "
            f"Its own are {some(name[:60] for name in info.classes or [])}; rename or remove the others."
        )
    return np.array(numbers, np.int64)

"""The data source that tables and shards both are: their index, their classes and their held-out part."""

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

from trainer.config.schema import DATA_OF_KINDS, SPLITS, TARGET_KINDS, require
from trainer.data.cache import ArrayWriter, cached_arrays, stamps
from trainer.data.holdout import ContentHoldout, Items, require_val_fraction
from trainer.data.image.cache import ImageFiles
from trainer.data.image.settings import ImageSettings, describe_images
from trainer.data.patterns import find_files
from trainer.data.records.cells import Notes, report
from trainer.data.records.index import Columns, Record, Records, write_records
from trainer.data.records.samples import Packed, TextSamples
from trainer.data.samples import Selection, are_whole_numbers
from trainer.data.tokens.tokenizer import Tokenizing
from trainer.errors import UserError, some
from trainer.protocols import DataInfo

log = logging.getLogger(__name__)


def names_in(value: Any) -> tuple[str, ...]:
    """Return the names in a config value, which may be one name, a list of names, or null."""
    return tuple(map(str, value if isinstance(value, list) else [] if value is None else [value]))


@dataclass(kw_only=True)
class LabelledSource(ImageSettings, ABC):
    """Files are opened only when they are needed, so a run can predict on a machine without its training data."""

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

    def __post_init__(self) -> None:
        super().__post_init__()
        kind, inputs, targets = self.target_kind, names_in(self.input), names_in(self.target)
        if kind in DATA_OF_KINDS:
            raise UserError(f"this task needs data={DATA_OF_KINDS[kind]}. Start from its experiment; see --help.")
        require(kind in TARGET_KINDS, "data.target_kind", kind, f"null or one of {', '.join(TARGET_KINDS)}")
        if len(targets) > 1 and kind not in ("labels", "number"):
            raise UserError("data.target takes several columns only with task=multilabel or task=regression. Name one.")
        if len(inputs) > (1 if kind == "text" else 2):
            allowed = "one column for a language model" if kind == "text" else "one or two columns"
            raise UserError(f"data.input takes {allowed}, and got {len(inputs)}: {some(inputs)}.")
        require(not set(targets) & set(inputs), "data.target", self.target, "different from data.input")
        separator = self.label_separator
        require(isinstance(separator, str) and bool(separator), "data.label_separator", separator, "text, such as ';'")
        require_val_fraction(self.val_fraction)
        lacks_val = self.train is not None and self.val is None
        self._holdout = ContentHoldout(self.val_fraction, self.split_seed, lacks_val, self._items)
        self.recall = self._holdout.recall
        self._opened: dict[str, Records] = {}

    @property
    @abstractmethod
    def has_images(self) -> bool: ...

    @abstractmethod
    def columns(self) -> Columns: ...

    @abstractmethod
    def scan(self, files: list[Path], columns: Columns, notes: Notes) -> Iterator[Record]: ...

    @abstractmethod
    def sample_name(self, records: Records, row: int) -> str: ...

    @abstractmethod
    def image_files(self, records: Records) -> ImageFiles: ...

    def scan_options(self) -> Any:
        """Return the settings that `scan` depends on. The index is rebuilt when they change."""
        return None

    def in_order(self, labels: list[str]) -> list[str]:
        """Return the classes in the order of the model's outputs."""
        return sorted(labels, key=int if are_whole_numbers(labels) else None)

    def index(self, files: list[Path], columns: Columns) -> Records:
        def write(writer: ArrayWriter) -> None:
            write_records(self.scan(files, columns, notes := Notes()), columns, writer, notes)

        version = [stamps(files), self.scan_options()]
        return Records(files, columns, cached_arrays(self.cache_dir, (files, columns), version, write), version)

    def read_records(self, split: str) -> Records:
        return self.index(find_files(f"data.{split}", getattr(self, split)), self.columns())

    def records(self, split: str) -> Records:
        if split in self._opened:
            return self._opened[split]
        records = self.read_records(split)
        files, arrays = records.files, records.arrays
        skipped, reasons = arrays.facts["skipped"], arrays.facts["reasons"]
        if not len(records):
            why = f": {reasons[0]}, and so on. Check data.input and data.target" if reasons else ". Check it"
            raise UserError(f"data.{split} ({files[0]}) has no usable sample{why}.")
        if skipped:
            total = skipped + len(records)
            log.warning("data.%s: skipped %d of %d samples: %s", split, skipped, total, "; ".join(reasons[:3]))
            log.info("skipped:\n%s", "\n".join(reasons), extra={"file_only": True})
        report(Notes(**arrays.facts["notes"]))
        self._opened[split] = records
        return records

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
        if self.has_images:
            return describe_images(classes or None, self.preprocessing(preferred))
        return DataInfo(classes=classes or None)

    def _items(self) -> Items:
        records = self.records("train")
        if self.target_kind == "class" and records.label_names:
            return Items(str(records.files[0]), records.label_names, records.arrays["labels"], records.keys)
        return Items(str(records.files[0]), [""], np.zeros(len(records), np.int32), records.keys)

    def remember(self) -> dict[str, Any] | None:
        return self._holdout.remember() or {"trained_on_all": True}

    def open(self, split: str, info: DataInfo) -> Any:
        key = "train" if self._holdout.divides(split) else split
        if getattr(self, key) is None:
            return None
        records = self.records(key)
        if split == "train":
            _review_labels(records)
        elif key != "train":
            self.review_overlap(split, self, key)
        rows = self._holdout.rows(split, len(records))
        selection = Selection(rows, records.targets(info), functools.partial(self.sample_name, records))
        return self.samples(records, selection, split, info) if len(rows) else None

    def review_overlap(self, split: str, other: "LabelledSource", key: str) -> None:
        """Compare the training data with the `other` source's split `key`, which messages call `split`."""
        if "train" in self._opened and key in other._opened:
            _warn_of_twins(split, other._opened[key], self._opened["train"])

    def samples(self, records: Records, selection: Selection, split: str, info: DataInfo) -> Any:
        if self.has_images:
            return self.images(self.image_files(records), selection, split, info)
        tokenizing = Tokenizing.of(info, self.max_length)
        tokens = tokenizing.of_records(records, self.cache_dir)
        if records.columns.targets:
            return TextSamples(selection, records, tokens, info.tokenizer)
        texts = tokens.ragged("input_ids")
        lengths = texts.lengths(selection.rows)
        return Packed(tokens, texts.ends[selection.rows] - lengths, lengths, tokenizing.max_length)


def _warn_of_twins(split: str, scored: Records, trained: Records) -> None:
    # Images in shards are known only by name and size, which may agree by chance between different files.
    if scored.columns.texts or set(scored.files) & set(trained.files):
        twins = int(np.isin(scored.keys[:, 0], trained.keys[:, 0]).sum())
        if twins:
            log.warning("%d samples of data.%s are in data.train too, which inflates its scores", twins, split)


def _review_labels(records: Records) -> None:
    names = records.label_names
    gists = {name: re.sub(r"^(-?\d+)\.0+$", r"\1", name.casefold()) for name in names}
    spellings = Counter(gists.values())
    if alike := sorted((name for name in names if spellings[gists[name]] > 1), key=str.casefold):
        log.warning(
            "these labels differ only in letter case or a .0, and count as different classes: %s", some(alike, 6)
        )
    if records.columns.kind == "class" and len(names) > max(len(records) / 2, 20):
        log.warning(
            "%d samples have %d classes. Check data.target; numbers need task=regression.", len(records), len(names)
        )

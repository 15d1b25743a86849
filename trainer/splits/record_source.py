"""The data source that tables and shards both are: their index, their classes and their held-out part."""

import functools
import logging
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.config.schema import DATA_OF_KINDS, SPLITS, TARGET_KINDS, require
from trainer.errors import UserError, some
from trainer.formats.cells import Notes, report
from trainer.formats.patterns import find_files
from trainer.images.cache import ImageFiles
from trainer.images.settings import ImageSettings, describe_images
from trainer.protocols import DataInfo
from trainer.splits.holdout import ContentHoldout, Items, require_val_fraction
from trainer.splits.limits import MOST_SKIPPED, refuse_many_skipped, require_max_skipped
from trainer.splits.records import Columns, Record, Records, write_records
from trainer.splits.review import review_cells, review_twins
from trainer.splits.selection import Selection, are_whole_numbers, as_whole_number
from trainer.storage.arrays import ArrayWriter, cached_arrays, stamps
from trainer.text.samples import Packed, TextSamples, TextWindows
from trainer.text.tokenizer import USUAL_LENGTH, Tokenizing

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
    max_skipped: float = MOST_SKIPPED
    allow_overlap: bool = False
    verbatim: bool = False
    skip_unlabelled: bool = False
    join_rows: bool = False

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
        require_max_skipped(self.max_skipped)
        self.require_switches("allow_overlap", "verbatim", "skip_unlabelled", "join_rows")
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
            examples = "; ".join(reasons[:3])
            refuse_many_skipped(f"data.{split}", skipped, total, self.max_skipped, examples, "Mend them")
            log.warning("data.%s: skipped %d of %d samples: %s", split, skipped, total, examples)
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
        classes = list(records.columns.targets) if self.target_kind == "number" else self._classes(records)
        if self.target_kind == "class" and len(set(self._classes_by_label(records))) == 1 and self.train is not None:
            raise UserError(
                f"every {records.columns.targets[0]} in data.train is {records.label_names[0]}. Check data.target."
            )
        if self.has_images:
            return describe_images(classes or None, self.preprocessing(preferred))
        return DataInfo(classes=classes or None)

    def _classes_by_label(self, records: Records) -> list[str]:
        """Return each label's class. Where a file has both 1 and 1.0, they are one."""
        names = records.label_names
        if self.verbatim or len(set(map(as_whole_number, names))) == len(names):
            return names
        return list(map(as_whole_number, names))

    def _classes(self, records: Records) -> list[str]:
        return self.in_order(list(dict.fromkeys(self._classes_by_label(records))))

    def _items(self) -> Items:
        records = self.records("train")
        root = str(records.files[0])
        if self.target_kind == "class" and records.label_names:
            return Items(root, records.label_names, records.arrays["labels"], records.keys)
        groups = records.arrays["groups"] if "groups" in records.arrays else None  # noqa: SIM401
        return Items(root, [""], np.zeros(len(records), np.int32), records.keys, groups)

    def remember(self) -> dict[str, Any] | None:
        if held_out := self._holdout.remember():
            return held_out
        records = self._opened.get("train")
        # Images are known only by their names, which other data may use too.
        if records is None or not records.columns.texts or self.has_images:
            return {"trained_on_all": True}
        return {"trained_on_all": True, "seen": torch.from_numpy(np.unique(records.keys[:, 0]))}

    def open(self, split: str, info: DataInfo) -> Any:
        key = "train" if self._holdout.divides(split) else split
        if getattr(self, key) is None:
            return None
        records = self.records(key)
        if not self.verbatim:
            review_cells(records, is_training=split == "train")
        if key != "train":
            self.review_overlap(split, self, key)
        rows = self._holdout.rows(split, len(records))
        selection = Selection(rows, records.targets(info), functools.partial(self.sample_name, records))
        return self.samples(records, selection, split, info) if len(rows) else None

    def review_overlap(self, split: str, other: "LabelledSource", key: str) -> None:
        """Compare the training data with the `other` source's split `key`, which messages call `split`."""
        scored, trained = other._opened.get(key), self._opened.get("train")
        if scored is None:
            return
        has_texts = scored.columns.texts and not self.has_images
        if self._holdout.purpose == "evaluate" and self._holdout.seen is not None and has_texts:
            review_twins(split, scored.keys[:, 0], self._holdout.seen, self.allow_overlap)
        # Images in shards are known only by name and size, which may agree by chance between different files.
        elif trained is not None and (scored.columns.texts or set(scored.files) & set(trained.files)):
            review_twins(split, scored.keys[:, 0], trained.keys[:, 0], self.allow_overlap)

    def samples(self, records: Records, selection: Selection, split: str, info: DataInfo) -> Any:
        if self.has_images:
            return self.images(self.image_files(records), selection, split, info)
        if records.columns.targets:
            tokens = Tokenizing.of(info, self.max_length).of_records(records, self.cache_dir)
            return TextSamples(selection, records, tokens, info.tokenizer)
        tokenizing = Tokenizing.of(info, self.max_length, USUAL_LENGTH)
        tokens = tokenizing.of_records(records, self.cache_dir)
        if not self.join_rows:
            return TextWindows(selection, records, tokens, info.tokenizer, tokenizing.max_length)
        texts = tokens.ragged("input_ids")
        lengths = texts.lengths(selection.rows)
        checksum = zlib.crc32(records.keys[selection.rows].tobytes())
        return Packed(tokens, texts.ends[selection.rows] - lengths, lengths, tokenizing.max_length, checksum)

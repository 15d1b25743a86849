"""The bases of the sources that read tables and shards: their index, their classes and their held-out part."""

import functools
import logging
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.config.data_sets import data_set_in
from trainer.config.patterns import find_files
from trainer.config.schema import DATA_OF_KINDS, SPLITS, TARGET_KINDS, require
from trainer.errors import UserError, some
from trainer.formats.cells import Dialect, Notes, names_in, report
from trainer.formats.data_sets import DataSet
from trainer.formats.media import Embedded, File, file_in
from trainer.formats.table import is_table, read_rows
from trainer.images.decoder import checked_size
from trainer.interfaces.data_info import sorted_classes
from trainer.interfaces.data_inputs import BadSample
from trainer.interfaces.source import BuiltInSource, require_switches
from trainer.protocols import DataInfo, Purpose
from trainer.splits.holdout import ContentHoldout, Items, likenesses, require_val_fraction
from trainer.splits.limits import MOST_SKIPPED, refuse_many_skipped, require_max_skipped
from trainer.splits.media import has_same_media, with_media
from trainer.splits.records import INDEX_LAYOUT, Columns, Record, Records, row_name, write_records
from trainer.splits.review import review_cells, review_twins
from trainer.splits.selection import Selection, as_whole_number
from trainer.storage.arrays import ArrayWriter, cached_arrays, stamps
from trainer.text.samples import JoinedWindows, TextSamples, TextWindows
from trainer.text.tokenizer import USUAL_LENGTH, Tokenizing

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class RecordSource(BuiltInSource):
    """A source whose files are indexed as records. A subclass says how they are scanned, and how they become samples.

    Files are opened only when they are needed, so a run can predict on a machine without its training data.
    """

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
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        kind = self.target_kind
        inputs = names_in(self.input)
        targets = names_in(self.target)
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
        require_switches(
            allow_overlap=self.allow_overlap,
            verbatim=self.verbatim,
            skip_unlabelled=self.skip_unlabelled,
            join_rows=self.join_rows,
        )
        lacks_val = self.train is not None and self.val is None
        self._holdout = ContentHoldout(self.val_fraction, self.split_seed, lacks_val, self._items)
        self._opened: dict[str, Records] = {}

    @property
    def has_images(self) -> bool:
        return False

    @abstractmethod
    def columns(self) -> Columns: ...

    @abstractmethod
    def scan(self, files: list[Path], columns: Columns, notes: Notes) -> Iterator[Record]: ...

    @abstractmethod
    def sample_name(self, records: Records, row: int) -> str: ...

    def origin(self, records: Records, row: int) -> dict[str, Any]:
        """Return the record's file, its row there if the file is a table, and the cells that the job reads."""
        path, number, _ = records.place(row)
        return {"file": str(path), **({"row": number} if is_table(path) else {}), "cells": self.cells(records, row)}

    def cells(self, records: Records, row: int) -> dict[str, Any]:
        return records.cells(row)

    def scan_options(self) -> Any:
        """Return the settings that `scan` depends on. The index is rebuilt when they change."""
        return None

    def in_order(self, labels: list[str]) -> list[str]:
        """Return the classes in the order of the model's outputs."""
        return sorted_classes(labels)

    def index(self, files: list[Path], columns: Columns) -> Records:
        def write(writer: ArrayWriter) -> None:
            notes = Notes()
            records = with_media(self.scan(files, columns, notes), self.measure, writer)
            write_records(records, columns, writer, notes)

        version = [stamps(files), self.scan_options(), INDEX_LAYOUT]
        arrays = cached_arrays(self.cache_dir, (files, columns), version, write, is_valid=has_same_media)
        if "media stamps" in arrays.facts:
            version.append(arrays.facts["media stamps"])
        return Records(files, columns, arrays, version)

    def measure(self, file: File) -> tuple[int, int]:
        """Check a record's file, and return its size."""
        return checked_size(file)

    def files_of(self, split: str) -> list[Path]:
        return find_files(f"data.{split}", getattr(self, split))

    def read_records(self, split: str) -> Records:
        return self.index(self.files_of(split), self.columns())

    def records(self, split: str) -> Records:
        if split in self._opened:
            return self._opened[split]
        records = self.read_records(split)
        facts = records.arrays.facts
        skipped = facts["skipped"]
        reasons = facts["reasons"]
        if not len(records):
            why = f": {reasons[0]}, and so on. Check data.input and data.target" if reasons else ". Check it"
            raise UserError(f"data.{split} ({records.files[0]}) has no usable sample{why}.")
        if skipped:
            total = skipped + len(records)
            examples = "; ".join(reasons[:3])
            refuse_many_skipped(
                f"data.{split}", count=skipped, total=total, share=self.max_skipped, why=examples, remedy="Mend them"
            )
            log.warning("data.%s: skipped %d of %d samples: %s", split, skipped, total, examples)
            log.info("skipped:\n%s", "\n".join(reasons), extra={"file_only": True})
        report(Notes(**facts["notes"]))
        self._opened[split] = records
        return records

    def is_given(self, split: str) -> bool:
        return getattr(self, split) is not None

    def first_split(self) -> str:
        for split in SPLITS:
            if self.is_given(split):
                return split
        raise UserError("data.train has no value. Give it one: data.train=FILE")

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        records = self.records(self.first_split())
        classes = list(records.columns.targets) if self.target_kind == "number" else self._classes(records)
        if self.target_kind == "class" and len(set(self._classes_by_label(records))) == 1 and self.train is not None:
            raise UserError(
                f"every {records.columns.targets[0]} in data.train is {records.label_names[0]}. Check data.target."
            )
        return DataInfo(classes=classes or None)

    def _classes_by_label(self, records: Records) -> list[str]:
        """Return each label's class. Where a file has both 1 and 1.0, they are one."""
        names = records.label_names
        if self.verbatim or len(set(map(as_whole_number, names))) == len(names):
            return names
        return list(map(as_whole_number, names))

    def _classes(self, records: Records) -> list[str]:
        found = self._classes_by_label(records)
        listed = records.listed_classes()
        return listed if set(listed) >= set(found) else self.in_order(list(dict.fromkeys(found)))

    def _items(self) -> Items:
        records = self.records("train")
        has_classes = self.target_kind == "class" and bool(records.label_names)
        return Items(
            root=str(records.files[0]),
            classes=records.label_names if has_classes else [""],
            labels=records.arrays["labels"] if has_classes else np.zeros(len(records), np.int32),
            keys=records.keys,
            gists=None if self.has_images else records.gists,
            questions=records.questions,
        )

    def remember(self) -> dict[str, Any] | None:
        if held_out := self._holdout.remember():
            return held_out
        records = self._opened.get("train")
        if records is None:
            return {"trained_on_all": True}
        # Images are known only by name and size. A match by chance merely keeps a sample out of validation.
        return {
            "trained_on_all": True,
            "seen": torch.from_numpy(np.unique(records.keys[:, 0])),
            **likenesses(self._items(), np.arange(len(records))),
        }

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        self._holdout.recall(record, purpose)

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
        name = functools.partial(self.sample_name, records)
        selection = Selection(rows, records.targets(info), name, origin=functools.partial(self.origin, records))
        return self.samples(records, selection, split, info) if len(rows) else None

    def review_overlap(self, split: str, other: BuiltInSource, key: str) -> None:
        assert isinstance(other, RecordSource)
        scored = other._opened.get(key)
        trained = self._opened.get("train")
        if scored is None:
            return
        holdout = self._holdout
        has_texts = scored.columns.texts and not self.has_images
        if holdout.purpose == "evaluate" and holdout.seen is not None and has_texts:
            trained_keys = holdout.seen
            trained_gists = holdout.seen_gists
        # Images in shards are known only by name and size, which may agree by chance between different files.
        elif trained is not None and (scored.columns.texts or set(scored.files) & set(trained.files)):
            trained_keys = trained.keys[:, 0]
            trained_gists = trained.gists
        else:
            return
        is_twin = np.isin(scored.keys[:, 0], trained_keys)
        # A run that has begun is not refused now for what passed at its start.
        if has_texts and not self.verbatim and holdout.purpose != "continue":
            is_twin |= np.isin(scored.gists, trained_gists)
        is_training_data = bool(np.isin(trained_keys, scored.keys[:, 0]).all())
        review_twins(split, is_twin, is_allowed=self.allow_overlap or is_training_data)

    def samples(self, records: Records, selection: Selection, split: str, info: DataInfo) -> Any:
        """Return the dataset of the selected records. This one tokenises their texts."""
        if records.columns.targets:
            tokens = Tokenizing.of(info, self.max_length).of_records(records, self.cache_dir)
            return TextSamples(selection, records, tokens, info.tokenizer)
        tokenizing = Tokenizing.of(info, self.max_length, USUAL_LENGTH)
        tokens = tokenizing.of_records(records, self.cache_dir)
        if not self.join_rows:
            return TextWindows(selection, records, tokens, info.tokenizer, window=tokenizing.max_length)
        texts = tokens.ragged("input_ids")
        lengths = texts.lengths(selection.rows)
        checksum = zlib.crc32(records.keys[selection.rows].tobytes())
        return JoinedWindows(
            tokens,
            starts=texts.ends[selection.rows] - lengths,
            lengths=lengths,
            window=tokenizing.max_length,
            checksum=checksum,
        )


@dataclass(kw_only=True)
class TableSource(RecordSource):
    """A source whose records are the rows of CSV, JSON, Parquet or Arrow files, or of a data set."""

    root: str | None = None
    quote: str | None = None
    separator: str | None = None
    subset: str | None = None
    revision: str | None = None  # the config has put its commit into the names

    def __post_init__(self) -> None:
        self._folders: dict[Path, Path] = {}  # for a data set's files, where their paths start from
        if self.val is None and self.val_fraction:
            self._take_validation_split()
        super().__post_init__()
        is_quote = self.quote is None or (isinstance(self.quote, str) and len(self.quote) < 2)
        require(is_quote, "data.quote", self.quote, "null, one character, or ''")
        require(isinstance(self.separator, str | None), "data.separator", self.separator, "null, or text in quotes")

    def _data_set(self, split: str) -> DataSet | None:
        name = data_set_in(f"data.{split}", getattr(self, split))
        return DataSet.open(f"data.{split}", name, self.subset, self.cache_dir) if name else None

    def _take_validation_split(self) -> None:
        data_set = self._data_set("train")
        split = data_set.validation_split if data_set else None
        if data_set and split and data_set.splits[split] != data_set.files("data.train"):
            self.val = str(data_set.name._replace(split=split))
            log.info("data.val is the data set's split %s, so nothing is held out of data.train", split)

    def files_of(self, split: str) -> list[Path]:
        data_set = self._data_set(split)
        if data_set is None:
            return super().files_of(split)
        files = data_set.files(f"data.{split}")
        self._folders.update(dict.fromkeys(files, Path(data_set.name.place)))
        return files

    def folder_of(self, table: Path) -> Path:
        """Return where the relative paths in this table start from."""
        return Path(self.root) if self.root else self._folders.get(table, table.parent)

    def with_file(self, record: Record, table: Path) -> Record:
        """Take the record's first input for a file, or for the path of one."""
        cell = record.texts[0]
        if not cell or cell.isspace():
            return record
        try:
            file = file_in(cell.value if isinstance(cell, Embedded) else cell, self.folder_of(table))
        except BadSample as error:
            raise UserError(f"{record.name}: {error}") from None
        return record._replace(texts=[str(cell[:200]), *record.texts[1:]], identity=[], files=[file])

    def columns(self) -> Columns:
        required = ["input"] if self.target_kind == "text" else ["input", "target"]
        for key in required:
            if not names_in(getattr(self, key)):
                raise UserError(f"data.{key} has no value. Name a column: data.{key}=NAME")
        return Columns(
            texts=names_in(self.input),
            targets=names_in(self.target),
            kind=self.target_kind,
            separator=self.label_separator,
            skips_unlabelled=self.skip_unlabelled,
        )

    def scan_options(self) -> Any:
        return self.quote, self.separator, self.root

    def scan(self, files: list[Path], columns: Columns, notes: Notes) -> Iterator[Record]:
        wanted = [("data.input", name) for name in columns.texts]
        wanted += [("data.target", name) for name in columns.targets]
        dialect = Dialect(self.quote, self.separator, keeps_class_numbers=columns.kind == "number")
        for number, path in enumerate(files):
            for row, *cells in read_rows(path, wanted, dialect, notes):
                texts = cells[: len(columns.texts)]
                targets = cells[len(columns.texts) :]
                yield Record(row_name(path, row), (number, row, 0), texts, targets, identity=texts)

    def sample_name(self, records: Records, row: int) -> str:
        return f"{row_name(*records.place(row)[:2])}: {' | '.join(records.texts(row))[:200]}"

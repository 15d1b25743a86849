"""data=tagged_words: a table of sentences, with a tag for each word."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.schema import require
from trainer.data.record_source import TableSource
from trainer.errors import UserError
from trainer.formats.cells import Nested, Notes, names_in
from trainer.interfaces.data_info import are_whole_numbers
from trainer.interfaces.data_inputs import BadSample
from trainer.protocols import IGNORED_LABEL, DataInfo
from trainer.splits.records import Columns, Record, Records, RecordSamples, row_name
from trainer.splits.selection import Selection, match_labels
from trainer.storage.arrays import ArrayWriter, MappedArrays
from trainer.text.alignment import Aligner, listed
from trainer.text.collation import PadCollator
from trainer.text.tokenizer import USUAL_LENGTH, Tokenizing


@dataclass(kw_only=True)
class TaggedWords(TableSource):
    """The source of data=tagged_words. Its index holds each row's words, and its tags, in a JSON object."""

    labels: list[str] | None = None

    def __post_init__(self) -> None:
        is_wanted = self.target_kind == "tags"
        require(is_wanted, "data", "tagged_words", "used with task=token_classification or a task of your own")
        self.target_kind = "text"
        super().__post_init__()
        names = self.labels
        is_list = isinstance(names, list) and len(set(map(str, names))) == len(names) > 1
        require(names is None or is_list, "data.labels", names, "a list of different names, such as [O,B-PER,I-PER]")

    def columns(self) -> Columns:
        require(bool(names_in(self.target)), "data.target", "null", "the name of a column")
        return super().columns()

    def scan_options(self) -> Any:
        return *super().scan_options(), "tags", self.labels

    def scan(self, files: list[Path], columns: Columns, notes: Notes) -> Iterator[Record]:
        for record in super().scan(files, columns, notes):
            cells = zip((*columns.texts, *columns.targets), (*record.texts, *record.targets), strict=True)
            try:
                words, tags = (listed(name, _value(cell)) for name, cell in cells)
                tags = list(map(self._name_of, tags))
            except BadSample as error:
                raise UserError(f"{record.name}: {error}") from None
            if len(words) != len(tags):
                raise UserError(f"{record.name}: it has {len(words)} words and {len(tags)} tags. Give each word one.")
            texts = [json.dumps({"list": entries}) if entries else None for entries in (words, tags)]
            yield record._replace(texts=texts[:1], targets=texts[1:], identity=words)

    def _name_of(self, tag: str) -> str:
        names = list(map(str, self.labels or ()))
        tag = tag.strip()
        if not names and are_whole_numbers([tag]):
            raise BadSample("its tags are numbers, which do not show where an entity begins. Name them in data.labels.")
        if names and tag not in names and not (are_whole_numbers([tag]) and int(tag) < len(names)):
            raise BadSample(f"its tag {tag[:40]} is not one of the {len(names)} in data.labels.")
        return tag if not names or tag in names else names[int(tag)]

    def _tags(self, records: Records) -> list[str]:
        return sorted({tag for row in range(len(records)) for tag in _entries(records, "completions", row)})

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        if self.labels:
            return DataInfo(classes=list(map(str, self.labels)))
        records = self.records(self.first_split())
        return DataInfo(classes=records.listed_classes() or self._tags(records))

    def cells(self, records: Records, row: int) -> dict[str, Any]:
        return {name: json.loads(text)["list"] for name, text in records.cells(row).items()}

    def sample_name(self, records: Records, row: int) -> str:
        return f"{row_name(*records.place(row)[:2])}: {' '.join(_entries(records, 'text 0', row))[:200]}"

    def samples(self, records: Records, selection: Selection, split: str, info: DataInfo) -> Any:
        tokenizing = Tokenizing.of(info, self.max_length, USUAL_LENGTH)
        names = self._tags(records)
        numbers = dict(zip(names, match_labels(names, info, records.files[0]).tolist(), strict=True))
        write = functools.partial(_write, records, Aligner(tokenizing), numbers)
        tokens = tokenizing.cached(
            self.cache_dir, (records.files, records.columns, "tags"), (records.version, numbers), write
        )
        return TaggedSamples(selection, records, tokens, info.tokenizer)


def _value(cell: str | None) -> Any:
    is_numbers = bool(cell) and str(cell)[0] == "[" and not str(cell).strip("[], 0123456789") and "[ " not in str(cell)
    return json.loads(str(cell)) if isinstance(cell, Nested) or is_numbers else cell or ""


def _entries(records: Records, array: str, row: int) -> list[str]:
    return json.loads(records.arrays.ragged(array).text(row))["list"]


def _write(records: Records, align: Aligner, numbers: dict[str, int], writer: ArrayWriter) -> None:
    for row in range(len(records)):
        tags = iter(_entries(records, "completions", row))
        for window in align(_entries(records, "text 0", row)):
            labels = [IGNORED_LABEL] * len(window.tokens)
            for first in window.firsts:
                labels[first] = numbers[next(tags)]
            writer.add("rows", [row], np.int64)
            writer.add_rows("input_ids", [window.tokens], np.int32)
            writer.add_rows("labels", [labels], np.int32)


class TaggedSamples(RecordSamples):
    """A word's first token has its tag. `continues` marks the later windows of a long sentence."""

    def __init__(self, rows: Selection, records: Records, tokens: MappedArrays, tokenizer: Any) -> None:
        super().__init__(rows, records, tokens["rows"])
        self._tokens = tokens
        self.collate_samples = PadCollator(tokenizer)
        self.sample_lengths = tokens.ragged("input_ids").lengths(self.selection.rows).astype(np.int32)

    def __getitem__(self, index: int) -> dict[str, Any]:
        window = self.row(index)
        rows = self._tokens["rows"]
        tokens = {name: self._tokens.ragged(name)[window] for name in ("input_ids", "labels")}
        return {**tokens, "continues": bool(window and rows[window - 1] == rows[window])}

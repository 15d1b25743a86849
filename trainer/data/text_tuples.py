"""data=text_tuples: a table of queries, each with a text that matches it and any that do not."""

import functools
import itertools
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.config.schema import require
from trainer.data.cache import ArrayWriter, MappedArrays
from trainer.data.records.cells import Dialect, Nested, Notes, folded
from trainer.data.records.index import Columns, Record, Records, hash_of, in_batches
from trainer.data.records.source import names_in
from trainer.data.records.table_file import read_rows
from trainer.data.samples import Samples, Selection
from trainer.data.table import Table
from trainer.data.tokens.collation import Padding
from trainer.data.tokens.tokenizer import Tokenizing
from trainer.errors import UserError
from trainer.protocols import DataInfo

log = logging.getLogger(__name__)

_VERDICTS = {"label", "labels", "score", "similarity", "relevance", "is_duplicate"}


@dataclass(kw_only=True)
class TextTuples(Table):
    def __post_init__(self) -> None:
        require(self.target_kind == "vector", "data", "text_tuples", "used with task=embeddings or a task of your own")
        if len(names_in(self.input)) > 1:
            raise UserError(
                "data.input takes the one column of the queries, and data.target that of their matches. Labelled or "
                "scored pairs are not supported: keep only the rows that match."
            )
        self.target_kind, self._matches, self.target = "text", names_in(self.target), None
        super().__post_init__()

    def columns(self) -> Columns:
        require(bool(self._matches), "data.target", "null", "the name of a column")
        return Columns((*super().columns().texts, *self._matches), (), "text", "")

    def scan(self, files: list[Path], columns: Columns, notes: Notes) -> Iterator[Record]:
        wanted, dialect = [("data.input", columns.texts[0])], Dialect(self.quote, self.separator)
        for path in files:
            for *_, row in itertools.islice(read_rows(path, wanted, dialect, Notes(), whole=True), 1):
                if unused := [
                    name for name in json.loads(row) if folded(name) in _VERDICTS - set(map(folded, columns.texts))
                ]:
                    notes.warnings.append(
                        f"the column {unused[0]} of {path.name} is not used, so every row counts as a match. Remove "
                        "the rows that are none."
                    )
        for record in super().scan(files, columns, notes):
            for name, cell in zip(columns.texts, record.texts, strict=True):
                if isinstance(cell, Nested):
                    raise UserError(
                        f"{record.name}: its {name} is {cell[:40]}, and must be one text. Give each match a row of "
                        "its own, and each negative a column."
                    )
            yield record

    def samples(self, records: Records, selection: Selection, split: str, info: DataInfo) -> Any:
        tokenizing = Tokenizing.of(info, self.max_length)
        name, write = (records.files, records.columns, "tuples"), functools.partial(_write, records, tokenizing)
        tokens = tokenizing.cached(self.cache_dir, name, records.version, write)
        if (cut := tokens.facts["cut"]) and (split == "train" or not self._holdout.divides(split)):
            log.warning(
                "%d texts of %s are cut at data.max_length=%d", cut, records.files[0].name, tokenizing.max_length
            )
        return TupleSamples(selection, records, tokens, info.tokenizer)


def _write(records: Records, tokenizing: Tokenizing, writer: ArrayWriter) -> None:
    writer.facts["cut"] = 0
    for rows in in_batches(map(records.texts, range(len(records))), list):
        for number, texts in enumerate(zip(*rows, strict=True)):
            tokens = tokenizing.for_classifier(list(texts))["input_ids"]
            writer.add_rows(f"tokens {number}", tokens, np.int32)
            writer.add(f"keys {number}", list(map(hash_of, tokens)), np.int64)
            writer.facts["cut"] += sum(len(row) >= tokenizing.max_length for row in tokens)


class TupleSamples(Samples):
    """A batch is a list with a padded batch for each column. Its `keys` are equal for texts of equal tokens."""

    def __init__(self, selection: Selection, records: Records, tokens: MappedArrays, tokenizer: Any) -> None:
        super().__init__(selection)
        self._records, self._tokens, self._pad = records, tokens, Padding(tokenizer)
        self._columns = range(len(records.columns.texts))
        self.sample_lengths = sum(tokens.ragged(f"tokens {n}").lengths(selection.rows) for n in self._columns)

    def sample_keys(self, indices: np.ndarray) -> np.ndarray:
        return self._records.keys[self.selection.rows[indices], 1]

    def __getitem__(self, index: int) -> list[dict[str, Any]]:
        row, tokens = self.row(index), self._tokens
        return [
            {"input_ids": tokens.ragged(f"tokens {n}")[row], "keys": torch.tensor(tokens[f"keys {n}"][row])}
            for n in self._columns
        ]

    def collate_samples(self, samples: list[list[dict[str, Any]]]) -> list[Any]:
        return [self._pad(list(column)) for column in zip(*samples, strict=True)]

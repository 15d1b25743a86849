"""data=text_tuples: a table of queries, each with a text that matches it and any that do not."""

import functools
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.config.schema import require
from trainer.data.record_source import TableSource
from trainer.errors import UserError
from trainer.formats.cells import Dialect, Nested, Notes, folded, names_in
from trainer.formats.table import read_rows
from trainer.protocols import DataInfo
from trainer.splits.records import Columns, Record, Records, RecordSamples, hash_of, in_batches
from trainer.splits.selection import Selection
from trainer.storage.arrays import ArrayWriter, MappedArrays
from trainer.text.collation import PadCollator
from trainer.text.prompts import prompts_for
from trainer.text.tokenizer import Tokenizing

log = logging.getLogger(__name__)

_VERDICTS = {"label", "labels", "score", "similarity", "relevance", "is_duplicate"}
_NO_MATCH = {"false", "no", "negative", "contradiction", "neutral", "not_entailment", "irrelevant"}
_MOST_SHARED = 64  # matches of one query that also stand in the rows of others


@dataclass(kw_only=True)
class TextTuples(TableSource):
    """The source of data=text_tuples."""

    query_prompt: str | None = None
    document_prompt: str | None = None

    def __post_init__(self) -> None:
        for key in ("query_prompt", "document_prompt"):
            require(isinstance(getattr(self, key), str | None), f"data.{key}", getattr(self, key), "text in quotes")
        require(self.target_kind == "vector", "data", "text_tuples", "used with task=embeddings or a task of your own")
        if len(names_in(self.input)) > 1:
            raise UserError(
                "data.input takes the one column of the queries, and data.target that of their matches. Labelled or "
                "scored pairs are not supported: keep only the rows that match."
            )
        self.target_kind = "text"
        self._matches = names_in(self.target)
        self.target = None
        super().__post_init__()

    def columns(self) -> Columns:
        require(bool(self._matches), "data.target", "null", "the name of a column")
        return Columns((*super().columns().texts, *self._matches), (), "text", "")

    def scan(self, files: list[Path], columns: Columns, notes: Notes) -> Iterator[Record]:
        wanted = [("data.input", columns.texts[0])]
        dialect = Dialect(self.quote, self.separator)
        for path in files:
            _refuse_mismatches(path, read_rows(path, wanted, dialect, Notes(), whole=True), columns)
        for record in super().scan(files, columns, notes):
            for name, cell in zip(columns.texts, record.texts, strict=True):
                if isinstance(cell, Nested):
                    raise UserError(
                        f"{record.name}: its {name} is {cell[:40]}, and must be one text. Give each match a row of "
                        "its own, and each negative a column."
                    )
            yield record._replace(questions=record.texts[:1])  # all rows of a query stay on one side of the split

    def samples(self, records: Records, selection: Selection, split: str, info: DataInfo) -> Any:
        tokenizing = Tokenizing.of(info, self.max_length)
        prompts = prompts_for(info.tokenizer, self.query_prompt, self.document_prompt)
        write = functools.partial(_write, records, tokenizing, prompts)
        name = records.files, records.columns, "tuples"
        tokens = tokenizing.cached(self.cache_dir, name, (records.version, prompts), write)
        if (cut := tokens.facts["cut"]) and (split == "train" or not self._holdout.divides(split)):
            log.warning(
                "%d texts of %s are cut at data.max_length=%d", cut, records.files[0].name, tokenizing.max_length
            )
        return TupleSamples(selection, records, tokens, info.tokenizer)


def _refuse_mismatches(path: Path, rows: Iterator[Any], columns: Columns) -> None:
    """Every row is trained on as a match, so a column such as `label` must not say that some are none."""
    unused = _VERDICTS - set(map(folded, columns.texts))
    verdicts = defaultdict(set)
    for *_, row in rows:
        for name, cell in json.loads(row).items():
            if folded(name) in unused:
                verdicts[name].add(str(cell).strip().lower())
        if not verdicts:
            return
    for name, cells in verdicts.items():
        numbers = [float(cell) for cell in cells if re.fullmatch(r"-?\d*\.?\d+", cell)]
        if cells & _NO_MATCH or (numbers and min(numbers) <= max(*numbers, 0) / 2):
            raise UserError(
                f"the column {name} of {path.name} marks some rows as no match, and every row would be trained on as "
                "one. Keep only the rows that match. If the column means something else, rename it."
            )


def _write(records: Records, tokenizing: Tokenizing, prompts: dict[str, str], writer: ArrayWriter) -> None:
    writer.facts["cut"] = 0
    for rows in in_batches(map(records.texts, range(len(records))), list):
        for number, texts in enumerate(zip(*rows, strict=True)):
            prompt = prompts["document" if number else "query"]
            tokens = tokenizing.for_classifier([prompt + text for text in texts])["input_ids"]
            writer.add_rows(f"tokens {number}", tokens, np.int32)
            writer.add(f"keys {number}", list(map(hash_of, tokens)), np.int64)
            writer.facts["cut"] += sum(len(row) >= tokenizing.max_length for row in tokens)


def _shared_pairs(queries: np.ndarray, matches: np.ndarray, *negatives: np.ndarray) -> np.ndarray:
    """Return a row of queries' keys and one of their matches', sorted, for the matches that another query has too.

    Any other match of a query comes only in a row of that query, where the task knows it by the query's key.
    """
    pairs = np.unique(np.stack([queries, matches], 1), axis=0)
    keys, counts = np.unique(pairs[:, 1], return_counts=True)
    return np.ascontiguousarray(pairs[np.isin(pairs[:, 1], np.concatenate([keys[counts > 1], *negatives]))].T)


class TupleSamples(RecordSamples):
    """A batch is a list with a padded batch for each column. Its `keys` are equal for texts of equal tokens.

    The first also has each query's `shared_matches`: the sorted keys of its matches that stand in other queries' rows.
    """

    def __init__(self, selection: Selection, records: Records, tokens: MappedArrays, tokenizer: Any) -> None:
        super().__init__(selection, records)
        self._tokens = tokens
        self._pad = PadCollator(tokenizer)
        self._columns = range(len(records.columns.texts))
        lengths = [tokens.ragged(f"tokens {n}").lengths(selection.rows) for n in self._columns]
        self.sample_lengths = np.sum(lengths, axis=0)
        self._shared_pairs = _shared_pairs(*(np.asarray(tokens[f"keys {n}"]) for n in self._columns))

    def __getitem__(self, index: int) -> list[dict[str, Any]]:
        row = self.row(index)
        tokens = self._tokens
        sample = [
            {"input_ids": tokens.ragged(f"tokens {n}")[row], "keys": torch.tensor(tokens[f"keys {n}"][row])}
            for n in self._columns
        ]
        queries, matches = self._shared_pairs
        start, stop = (np.searchsorted(queries, tokens["keys 0"][row], side) for side in ("left", "right"))
        own = matches[start:stop][:_MOST_SHARED]
        sample[0]["shared_matches"] = np.pad(own, (0, _MOST_SHARED - len(own)), constant_values=np.iinfo(np.int64).max)
        return sample

    def collate_samples(self, samples: list[list[dict[str, Any]]]) -> list[Any]:
        return [self._pad(list(column)) for column in zip(*samples, strict=True)]

"""data=text_tuples: a table of queries, each with a text that matches it and any that do not."""

import functools
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainer.config.schema import require
from trainer.data.cache import ArrayWriter, MappedArrays
from trainer.data.records.index import Columns, Records, hash_of, in_batches
from trainer.data.records.source import names_in
from trainer.data.samples import Samples, Selection
from trainer.data.table import Table
from trainer.data.tokens.collation import Padding
from trainer.data.tokens.tokenizer import Tokenizing
from trainer.protocols import DataInfo

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TextTuples(Table):
    def __post_init__(self) -> None:
        require(self.target_kind == "vector", "data", "text_tuples", "used with task=embeddings or a task of your own")
        self.target_kind, self._matches, self.target = "text", names_in(self.target), None
        super().__post_init__()

    def columns(self) -> Columns:
        require(bool(self._matches), "data.target", "null", "the name of a column")
        return Columns((*super().columns().texts, *self._matches), (), "text", "", self.rules)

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

"""data=text_pairs: a table of texts, each with the text that the model is to give for it."""

import functools
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.config.schema import require
from trainer.data.cache import ArrayWriter, MappedArrays
from trainer.data.records.index import Columns, Records, in_batches
from trainer.data.records.source import names_in
from trainer.data.samples import Samples, Selection
from trainer.data.table import Table
from trainer.data.tokens.collation import Padding
from trainer.data.tokens.tokenizer import Tokenizing
from trainer.protocols import DataInfo

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TextPairs(Table):
    prefix: str = ""

    def __post_init__(self) -> None:
        is_wanted = self.target_kind == "sequence"
        require(is_wanted, "data", "text_pairs", "used with task=seq2seq or a task of your own")
        self.target_kind = "text"
        super().__post_init__()
        require(isinstance(self.prefix, str), "data.prefix", self.prefix, "text in quotes")

    def columns(self) -> Columns:
        require(bool(names_in(self.target)), "data.target", "null", "the name of a column")
        return super().columns()

    def samples(self, records: Records, selection: Selection, split: str, info: DataInfo) -> Any:
        tokenizing = Tokenizing.of(info, self.max_length)
        write = functools.partial(self._write, records, tokenizing)
        name = records.files, records.columns, "pairs"
        tokens = tokenizing.cached(self.cache_dir, name, (records.version, self.prefix), write)
        if any(cut := tokens.facts["cut"]) and (split == "train" or not self._holdout.divides(split)):
            log.warning(
                "in %s, %d inputs and %d targets are cut at data.max_length=%d. Such a target loses its end token too.",
                *(records.files[0].name, *cut, tokenizing.max_length),
            )
        if (unknown := tokens.facts["unknown"]) and (split == "train" or not self._holdout.divides(split)):
            log.warning(
                "%d of the targets in %s have characters that the tokenizer lacks, so the model can never write them",
                *(unknown, records.files[0].name),
            )
        return PairSamples(selection, records, tokens, info.tokenizer)

    def _write(self, records: Records, tokenizing: Tokenizing, writer: ArrayWriter) -> None:
        limit, cut, completions = tokenizing.max_length, [0, 0], records.arrays.ragged("completions")
        tokenizer, writer.facts["unknown"] = tokenizing.tokenizer, 0
        unknown = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
        pairs = ((self.prefix + records.texts(row)[0], completions.text(row)) for row in range(len(records)))
        for batch in in_batches(pairs, tuple):
            inputs = tokenizing.for_classifier([text for text, _ in batch])["input_ids"]
            texts = [tokenizing.enough_of(text, from_start=True) for _, text in batch]
            targets = tokenizer(text_target=texts, verbose=False)["input_ids"]
            writer.add_rows("input_ids", inputs, np.int32)
            writer.add_rows("labels", [row[:limit] for row in targets], np.int32)
            cut = [cut[0] + sum(len(row) >= limit for row in inputs), cut[1] + sum(len(row) > limit for row in targets)]
            writer.facts["unknown"] += sum(unknown in row for row in targets)
        writer.facts["cut"] = cut


class PairSamples(Samples):
    def __init__(self, selection: Selection, records: Records, tokens: MappedArrays, tokenizer: Any) -> None:
        super().__init__(selection)
        self._records, self._tokens, self.collate_samples = records, tokens, Padding(tokenizer)
        lengths = (tokens.ragged(name).lengths(selection.rows) for name in ("input_ids", "labels"))
        self.sample_lengths = np.add(*lengths).astype(np.int32)

    def sample_keys(self, indices: np.ndarray) -> np.ndarray:
        return self._records.keys[self.selection.rows[indices], 1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        tokens = {name: self._tokens.ragged(name)[self.row(index)] for name in ("input_ids", "labels")}
        return {**tokens, "reference": self._records.arrays.ragged("completions").text(self.row(index))}

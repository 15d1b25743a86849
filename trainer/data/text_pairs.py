"""data=text_pairs: a table of texts, each with the text that the model is to give for it."""

import functools
import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.config.schema import require
from trainer.data.record_source import TableSource
from trainer.errors import UserError
from trainer.formats.cells import names_in
from trainer.protocols import DataInfo
from trainer.splits.limits import is_too_many
from trainer.splits.records import Columns, Records, RecordSamples, in_batches
from trainer.splits.selection import Selection
from trainer.storage.arrays import ArrayWriter, MappedArrays
from trainer.text.collation import PadCollator
from trainer.text.tokenizer import Tokenizing

log = logging.getLogger(__name__)

_SPARE = 1.25  # a right output may be longer than its reference


@dataclass(kw_only=True)
class TextPairs(TableSource):
    """The source of data=text_pairs. The model is built for its languages, so its tokenizer has them."""

    prefix: str = ""
    source_language: str | None = None
    target_language: str | None = None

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
        languages = [getattr(info.tokenizer, side, None) for side in ("src_lang", "tgt_lang")]
        tokens = tokenizing.cached(self.cache_dir, name, (records.version, self.prefix, languages), write)
        if split == "train" or not self._holdout.divides(split):
            self._review(tokens.facts, records, tokenizing.max_length)
        if self.target_language and languages != [self.source_language or languages[0], self.target_language]:
            raise UserError(
                "data.source_language and data.target_language act on the tokenizer of model=transformers. With a "
                "model of your own, set its tokenizer's src_lang and tgt_lang."
            )
        return PairSamples(selection, records, tokens, info.tokenizer)

    def _review(self, facts: dict[str, Any], records: Records, max_length: int) -> None:
        """A model cannot learn to write a target that is cut, or that its tokenizer cannot spell."""
        inputs, targets = facts["cut"]
        flaws = {
            f"inputs in {{}} are cut at {max_length} tokens": (inputs, None),
            f"targets in {{}} are cut at {max_length} tokens": (targets, "Raise data.max_length or shorten them"),
            "targets in {} have characters that the tokenizer lacks": (
                facts["unknown"],
                "Choose a model of their language",
            ),
        }
        for flaw, (count, remedy) in flaws.items():
            problem = f"{count} of the {flaw.format(records.files[0].name)} (it has {len(records)} rows)"
            if remedy and is_too_many(count, len(records), self.max_skipped):
                raise UserError(f"{problem}. {remedy}, or raise data.max_skipped to go on with them as they are.")
            if count:
                log.warning("%s", problem)

    def _write(self, records: Records, tokenizing: Tokenizing, writer: ArrayWriter) -> None:
        limit = tokenizing.max_length
        cut_inputs = 0
        cut_targets = 0
        completions = records.arrays.ragged("completions")
        tokenizer = tokenizing.tokenizer
        writer.facts["unknown"] = 0
        unknown = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
        pairs = ((self.prefix + records.texts(row)[0], completions.text(row)) for row in range(len(records)))
        longest = 0
        for batch in in_batches(pairs, tuple):
            inputs = tokenizing.for_classifier([text for text, _ in batch])["input_ids"]
            texts = [tokenizing.enough_of(text, from_start=True) for _, text in batch]
            targets = tokenizer(text_target=texts, verbose=False)["input_ids"]
            writer.add_rows("input_ids", inputs, np.int32)
            writer.add_rows("labels", [row[:limit] for row in targets], np.int32)
            cut_inputs += sum(len(row) >= limit for row in inputs)
            cut_targets += sum(len(row) > limit for row in targets)
            writer.facts["unknown"] += sum(unknown in row for row in targets)
            longest = max(longest, *map(len, targets))
        writer.facts["cut"] = [cut_inputs, cut_targets]
        writer.facts["longest"] = longest


class PairSamples(RecordSamples):
    """A sample has the text of its target as `reference`, and as `room` the tokens that any output may need."""

    def __init__(self, selection: Selection, records: Records, tokens: MappedArrays, tokenizer: Any) -> None:
        super().__init__(selection, records)
        self._tokens = tokens
        self.collate_samples = PadCollator(tokenizer)
        lengths = (tokens.ragged(name).lengths(selection.rows) for name in ("input_ids", "labels"))
        self.sample_lengths = np.add(*lengths).astype(np.int32)
        self._room = math.ceil(_SPARE * tokens.facts["longest"])

    def __getitem__(self, index: int) -> dict[str, Any]:
        tokens = {name: self._tokens.ragged(name)[self.row(index)] for name in ("input_ids", "labels")}
        reference = self._records.arrays.ragged("completions").text(self.row(index))
        return {**tokens, "reference": reference, "room": self._room}

"""data=speech: a table of clips, each with its transcript."""

import functools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from trainer.audio.decoder import checked_length, decode
from trainer.audio.features import Features
from trainer.config.schema import require
from trainer.data.record_source import TableSource
from trainer.errors import UserError
from trainer.formats.cells import Notes, names_in, tidied
from trainer.formats.media import File
from trainer.interfaces.source import SourceTraits
from trainer.protocols import IGNORED_LABEL, DataInfo
from trainer.splits.limits import refuse_many_skipped
from trainer.splits.records import Columns, Record, Records, RecordSamples, in_batches, row_name
from trainer.splits.selection import Selection
from trainer.storage.arrays import ArrayWriter, MappedArrays
from trainer.text.tokenizer import Tokenizing

log = logging.getLogger(__name__)

_TOKENS_IN_A_SECOND = 50  # of an encoder such as Whisper's, by which a pass's memory is planned
_BYTES_IN_A_SECOND = 64_000  # of the wave, and at most of its features


@dataclass(kw_only=True)
class Speech(TableSource):
    """The source of data=speech. The model is built for its languages, so its tokenizer has them."""

    source_language: str | None = None
    target_language: str | None = None
    traits = SourceTraits(usual_length=1948)  # Whisper's 30 seconds, with its longest transcript

    def __post_init__(self) -> None:
        require(self.target_kind == "speech", "data", "speech", "used with task=speech or a task of your own")
        self.target_kind = "text"
        super().__post_init__()

    def columns(self) -> Columns:
        require(bool(names_in(self.target)), "data.target", "null", "the name of a column")
        return super().columns()

    def scan_options(self) -> Any:
        return *super().scan_options(), "speech"

    def scan(self, files: list[Path], columns: Columns, notes: Notes) -> Iterator[Record]:
        for record in super().scan(files, columns, notes):
            yield self.with_file(record, files[record.place[0]])

    def measure(self, file: File) -> tuple[int, int]:
        return checked_length(file)

    def samples(self, records: Records, selection: Selection, split: str, info: DataInfo) -> Any:
        features = Features(info)
        tokenizing = Tokenizing.of(info, self.max_length)
        start = getattr(info.tokenizer, "decoder_start", None)
        write = functools.partial(_write, records, tokenizing, start)
        opening = info.tokenizer("")["input_ids"]  # it has the language
        tokens = tokenizing.cached(self.cache_dir, (records.files, "speech"), (records.version, opening, start), write)
        seconds = tokens["seconds"]
        is_too_long = seconds > features.most_seconds
        is_too_long |= tokens.ragged("labels").lengths(np.arange(len(records))) > tokenizing.max_length
        if split == "train" or not self._holdout.divides(split):
            limits = f"{tokenizing.max_length} tokens of text"
            if math.isfinite(features.most_seconds):
                limits = f"{features.most_seconds:g} seconds or {limits}"
            self._review(split, records, np.flatnonzero(is_too_long), limits)
        fitting = replace(selection, rows=selection.rows[~is_too_long[selection.rows]])
        return Clips(fitting, records, tokens, features) if len(fitting.rows) else None

    def _review(self, split: str, records: Records, too_long: np.ndarray, limits: str) -> None:
        """The model would hear only the start of such a clip, and learn to invent the rest."""
        if not len(too_long):
            return
        examples = "; ".join(row_name(*records.place(row)[:2]) for row in too_long[:3])
        why = f"{len(too_long)} are beyond the model's {limits} ({examples})"
        if len(too_long) == len(records):
            raise UserError(f"no sample of data.{split} can be used: {why}. Cut them into shorter ones.")
        skipped = records.arrays.facts["skipped"]
        refuse_many_skipped(
            f"data.{split}",
            count=skipped + len(too_long),
            total=skipped + len(records),
            share=self.max_skipped,
            why=why,
            remedy="Cut each into shorter clips with their own transcripts",
        )
        log.warning("of the %d samples in data.%s, %s, and are left out", len(records), split, why)


def _write(records: Records, tokenizing: Tokenizing, start: int | None, writer: ArrayWriter) -> None:
    transcripts = records.arrays.ragged("completions")
    blank = " " if hasattr(tokenizing.tokenizer, "set_prefix_tokens") else ""  # Whisper writes one before each word
    for batch in in_batches(map(transcripts.text, range(len(records))), lambda text: [text]):
        texts = [blank + tidied(tokenizing.enough_of(text, from_start=True)) for text in batch]
        rows = tokenizing.tokenizer(texts, split_special_tokens=True, verbose=False)["input_ids"]
        # The model puts its start token before the labels by itself.
        writer.add_rows("labels", [tokenizing.closed(row[row[0] == start :]) for row in rows], np.int32)
    for row in range(len(records)):
        ((frames, rate),) = records.media_sizes(row)
        writer.add("seconds", [frames / rate], np.float64)


class Clips(RecordSamples):
    """A batch has the model's inputs, the `labels`, and each transcript as `reference`."""

    def __init__(self, selection: Selection, records: Records, tokens: MappedArrays, features: Features) -> None:
        super().__init__(selection, records)
        self._tokens = tokens
        self._features = features
        seconds = tokens["seconds"][selection.rows]
        if math.isfinite(features.most_seconds):  # each clip is padded to that
            seconds = np.full_like(seconds, features.most_seconds)
        lengths = np.ceil(_TOKENS_IN_A_SECOND * seconds) + tokens.ragged("labels").lengths(selection.rows)
        self.sample_lengths = lengths.astype(np.int32)
        self.media_bytes = math.ceil(_BYTES_IN_A_SECOND * seconds.max())

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.row(index)
        (file,) = self._records.media(row)
        return {
            "wave": decode(file, self._features.rate),
            "labels": torch.from_numpy(self._tokens.ragged("labels")[row].astype(np.int64)),
            "reference": self._records.arrays.ragged("completions").text(row),
        }

    def collate_samples(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            **self._features([sample["wave"] for sample in samples]),
            # Padding and the end of a text are one token, so the labels are padded by their lengths.
            "labels": pad_sequence([sample["labels"] for sample in samples], True, IGNORED_LABEL),
            "reference": [sample["reference"] for sample in samples],
        }

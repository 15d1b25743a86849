"""Text files, packed for a language model that has a tokenizer of its own."""

import functools
import logging
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.patterns import find_files
from trainer.config.schema import SPLITS
from trainer.data.record_source import RecordSource
from trainer.errors import UserError
from trainer.formats.lines import decoded_lines, find_text_files
from trainer.formats.table import is_table
from trainer.interfaces.source import BuiltInSource
from trainer.protocols import DataInfo, Purpose
from trainer.splits.holdout import review_text, text_sample, text_spans
from trainer.storage.arrays import ArrayWriter, stamps
from trainer.text.samples import JoinedWindows
from trainer.text.tokenizer import USUAL_LENGTH, Tokenizing, in_words

log = logging.getLogger(__name__)


class PlainText(BuiltInSource):
    """The source of data=table for text files. With no validation text, the training text's end is held out."""

    def __init__(self, settings: RecordSource, root: str | None) -> None:
        self._settings = settings
        self._files = {split: [path] for split, path in find_text_files(Path(root)).items()} if root else {}
        named = {split: getattr(settings, split) for split in SPLITS if settings.is_given(split)}
        self._files.update({split: find_files(f"data.{split}", value) for split, value in named.items()})
        if not self._files:
            raise UserError("data.train has no value. Give it one: data.train=FILE")
        if table := next((path for paths in self._files.values() for path in paths if is_table(path)), None):
            raise UserError(f"{table} is a table, and data.input has no value. Name its column: data.input=NAME")
        self._holds_out = "train" in self._files and "val" not in self._files and bool(settings.val_fraction)
        self._recalled: tuple[dict[str, Any], Purpose] | None = None
        self._record: dict[str, Any] | None = None

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        return DataInfo()

    def is_given(self, split: str) -> bool:
        return split in self._files

    def remember(self) -> dict[str, Any] | None:
        return self._record

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        self._recalled = (record, purpose) if "text" in record else None

    def open(self, split: str, info: DataInfo) -> JoinedWindows | None:
        source = "train" if split == "val" and self._holds_out else split
        if source not in self._files:
            return None
        files = self._files[source]
        tokenizing = Tokenizing.of(info, self._settings.max_length, USUAL_LENGTH)
        write = functools.partial(_write, files, tokenizing)
        tokens = tokenizing.cached(self._settings.cache_dir, files, stamps(files), write)
        start = 0
        stop = len(tokens["input_ids"])
        if source == "train":
            spans = text_spans(stop, self._settings.val_fraction, 2, ["val"] if self._holds_out else [])
            self._record = {"file": str(files[0]), "text": tokens.facts["checksum"], "trained": spans["train"][1]}
            self._record["sample"] = text_sample(tokens["input_ids"], spans["train"][1])
            if self._recalled and self._holds_out:  # only now, with the tokenizer, is the text's length known
                review_text(self._recalled[0], self._record, "text", tokens["input_ids"], self._recalled[1])
            self._recalled = None
            start, stop = spans[split]
        if stop - start < 2 or start < 0:
            raise UserError(f"{files[0]} has too little text for the {split} split. Give it more.")
        log.info(f"{split}: {stop - start:,} tokens, in windows of {tokenizing.max_length}")
        return JoinedWindows(
            tokens,
            starts=np.array([start]),
            lengths=np.array([stop - start]),
            window=tokenizing.max_length,
            checksum=tokens.facts["checksum"],
        )


def _write(files: list[Path], tokenizing: Tokenizing, writer: ArrayWriter) -> None:
    checksum = 0
    for number, path in enumerate(files):
        writer.add("input_ids", tokenizing.closing if number else [], np.int32)  # it ends the file before
        lines = (line + "\n" for line in decoded_lines(path))
        pieces = (piece for line in lines for piece in (in_words(line) if len(line) > 10_000 else [line]))
        for place, tokens in enumerate(tokenizing.in_passages(pieces)):
            writer.add("input_ids", tokens if place else tokenizing.opened(tokens), np.int32)
        for line in decoded_lines(path):
            checksum = zlib.crc32(f"{line}\n".encode(), checksum)
    writer.facts["checksum"] = checksum

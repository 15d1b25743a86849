"""Text files, packed for a language model that has a tokenizer of its own."""

import functools
import logging
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.schema import SPLITS
from trainer.data.cache import ArrayWriter, stamps
from trainer.data.downloads import cache_folder
from trainer.data.patterns import find_files
from trainer.data.records.samples import Packed
from trainer.data.records.source import LabelledSource
from trainer.data.records.table_file import is_table
from trainer.data.text import find_text_files
from trainer.data.tokens.corpus import decoded_lines
from trainer.data.tokens.tokenizer import Tokenizing
from trainer.errors import UserError
from trainer.protocols import DataInfo, Purpose

log = logging.getLogger(__name__)

_CHARACTERS_AT_ONCE = 1 << 20


class PlainText:
    """With no validation text, the end of the training text is held out."""

    def __init__(self, settings: LabelledSource, root: str | None) -> None:
        self._settings = settings
        self._files = {split: [path] for split, path in find_text_files(Path(root)).items()} if root else {}
        named = {split: value for split in SPLITS if (value := getattr(settings, split)) is not None}
        self._files.update({split: find_files(f"data.{split}", value) for split, value in named.items()})
        if not self._files:
            raise UserError("data.train has no value. Give it one: data.train=FILE")
        if table := next((path for paths in self._files.values() for path in paths if is_table(path)), None):
            raise UserError(f"{table} is a table, and data.input has no value. Name its column: data.input=NAME")
        self._holds_out = "train" in self._files and "val" not in self._files and bool(settings.val_fraction)
        self._recalled: tuple[dict[str, Any], Purpose] | None = None
        self._division: dict[str, Any] | None = None

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        return DataInfo()

    def remember(self) -> dict[str, Any] | None:
        return self._division

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        self._recalled = (record, purpose) if "text" in record else None

    def open(self, split: str, info: DataInfo) -> Packed | None:
        source = "train" if split == "val" and self._holds_out else split
        if source not in self._files:
            return None
        files, tokenizing = self._files[source], Tokenizing.of(info, self._settings.max_length)
        write = functools.partial(_write, files, tokenizing)
        tokens = tokenizing.cached(cache_folder(self._settings.cache_dir), files, stamps(files), write)
        start, stop = 0, len(tokens["input_ids"])
        if source == "train":
            trained = stop - (max(round(stop * self._settings.val_fraction), 2) if self._holds_out else 0)
            self._divide({"file": str(files[0]), "text": tokens.facts["checksum"], "trained": trained})
            start, stop = (0, trained) if split == "train" else (trained, stop)
        if stop - start < 2 or start < 0:
            raise UserError(f"{files[0]} has too little text for the {split} split. Give it more.")
        log.info(f"{split}: {stop - start:,} tokens, in windows of {tokenizing.max_length}")
        return Packed(tokens, np.array([start]), np.array([stop - start]), tokenizing.max_length)

    def _divide(self, now: dict[str, Any]) -> None:
        self._division, recalled, self._recalled = now, self._recalled, None
        if not (recalled and self._holds_out):
            return
        before, purpose = recalled
        is_same = before["text"] == now["text"]
        related = is_same or before["file"] == now["file"] or purpose == "continue"
        if related and not (is_same and now["trained"] >= before["trained"]):
            problem = f"{now['file']} or its division has changed, so its end may have been trained on"
            if purpose != "start":
                raise UserError(f"{problem}. Restore it, or name a data.val.")
            log.warning("%s by these weights", problem)


def _write(files: list[Path], tokenizing: Tokenizing, writer: ArrayWriter) -> None:
    checksum = 0
    for number, path in enumerate(files):
        writer.add("input_ids", tokenizing.closing * bool(number) + tokenizing.opening, np.int32)
        for passage in _passages(path):
            writer.add("input_ids", tokenizing.bare([passage])[0], np.int32)
            checksum = zlib.crc32(passage.encode(), checksum)
    writer.facts["checksum"] = checksum


def _passages(path: Path) -> Iterator[str]:
    lines, size = [], 0
    for line in decoded_lines(path):
        lines.append(line + "\n")
        if (size := size + len(line) + 1) >= _CHARACTERS_AT_ONCE:
            yield "".join(lines)
            lines, size = [], 0
    yield "".join(lines)

"""A text file split into words or characters, and cached as numbers."""

import array
import functools
import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer.errors import UserError
from trainer.formats.lines import read_lines
from trainer.storage.arrays import ArrayWriter, CacheDir, cached_arrays, stamps

_BLOCK_TOKENS = 1 << 20


@dataclass
class Tokens:
    """A text as numbers of its own, before any vocabulary is chosen."""

    words: list[str]  # each distinct token once
    text: np.ndarray  # indices into `words`
    counts: np.ndarray  # how often each of `words` occurs in `text`
    checksum: int  # of the whole file's tokens

    def part(self, start: int, stop: int) -> "Tokens":
        """Return a slice. Its counts come from reading the slice or the rest, whichever is shorter."""
        text = self.text
        size = len(self.words)
        if stop - start < len(text) / 2:
            counts = _count(text[start:stop], size)
        else:
            counts = self.counts - _count(text[:start], size) - _count(text[stop:], size)
        return Tokens(self.words, text[start:stop], counts, self.checksum)


def _count(text: np.ndarray, size: int) -> np.ndarray:
    blocks = (text[start : start + _BLOCK_TOKENS] for start in range(0, len(text), _BLOCK_TOKENS))
    return sum((np.bincount(block, minlength=size) for block in blocks), np.zeros(size, np.int64))


def open_tokens(path: Path, level: str, keep_blank_lines: bool, cache_dir: CacheDir) -> Tokens:
    write = functools.partial(_write, path, level, keep_blank_lines)
    arrays = cached_arrays(cache_dir, (path.absolute(), level, keep_blank_lines), stamps([path]), write, prefix="words")
    return Tokens(arrays.facts["words"], arrays["text"], arrays["counts"], arrays.facts["checksum"])


def _write(path: Path, level: str, keep_blank_lines: bool, writer: ArrayWriter) -> None:
    numbers: defaultdict[str, int] = defaultdict(lambda: len(numbers))
    lines = read_lines(path, level, keep_blank_lines)
    counts = np.zeros(0, np.int64)
    checksum = 0
    while True:
        block = array.array("i")
        for tokens in lines:
            block.extend(map(numbers.__getitem__, tokens))
            if len(block) >= _BLOCK_TOKENS:
                break
        if not block:
            break
        writer.add("text", block, np.int32)
        checksum = zlib.crc32(block, checksum)
        counts = np.pad(counts, (0, len(numbers) - len(counts))) + _count(np.frombuffer(block, np.intc), len(numbers))
    if not numbers:
        raise UserError(f"{path} has no text. Check data.root.")
    writer.add("counts", counts, np.int64)
    writer.facts.update(words=list(numbers), checksum=checksum)

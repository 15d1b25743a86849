"""A text file's tokens, written once and then memory-mapped, so that a node's ranks share them."""

import array
import hashlib
import json
import os
import struct
import tempfile
import zlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from trainer.data.downloads import cached_version
from trainer.data.tokens.corpus import read_lines
from trainer.errors import UserError
from trainer.storage.files import open_large, replacing

# The file: the tokens as int32, then JSON, then the number of tokens.
_FOOTER = struct.Struct("<Q")
_BLOCK_TOKENS = 1 << 20


@dataclass
class Tokens:
    words: list[str]  # the distinct ones
    text: np.ndarray  # numbers into them
    counts: np.ndarray
    checksum: int  # of the whole file's tokens

    def part(self, start: int, stop: int) -> "Tokens":
        """Reads whichever is shorter, the part or the rest."""
        text, size = self.text, len(self.words)
        if stop - start < len(text) / 2:
            counts = _count(text[start:stop], size)
        else:
            counts = self.counts - _count(text[:start], size) - _count(text[stop:], size)
        return Tokens(self.words, text[start:stop], counts, self.checksum)


def _count(text: np.ndarray, size: int) -> np.ndarray:
    blocks = (text[start : start + _BLOCK_TOKENS] for start in range(0, len(text), _BLOCK_TOKENS))
    return sum((np.bincount(block, minlength=size) for block in blocks), np.zeros(size, np.int64))


def open_tokens(path: Path, level: str, keep_blank_lines: bool, cache_dir: Path) -> Tokens:
    name = hashlib.sha256(os.fsencode(f"{path.absolute()} {level} {keep_blank_lines}")).hexdigest()[:16]
    status = path.stat()
    version = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    with suppress(OSError), cached_version(cache_dir, f"tokens-{name}", repr(version).encode()) as cached:
        with suppress(OSError, ValueError, KeyError, struct.error):
            return _map(cached, version)
        with replacing(cached, durable=True) as aside, open_large(aside) as file:
            _write(path, level, keep_blank_lines, version, file)
        return _map(cached, version)
    with tempfile.TemporaryFile() as private:  # without a cache, each start only takes longer
        _write(path, level, keep_blank_lines, version, private)
        private.flush()
        return _map(private, version)


def _map(file: Path | BinaryIO, version: list[int]) -> Tokens:
    content = np.asarray(np.memmap(file, np.uint8, "c"))  # torch takes no read-only array
    (size,) = _FOOTER.unpack(content[-_FOOTER.size :].tobytes())
    facts = json.loads(content[4 * size : -_FOOTER.size].tobytes())
    if facts["version"] != version:
        raise ValueError("the text has changed")
    return Tokens(facts["words"], content[: 4 * size].view(np.int32), np.array(facts["counts"]), facts["checksum"])


def _write(path: Path, level: str, keep_blank_lines: bool, version: list[int], file: BinaryIO) -> None:
    numbers: defaultdict[str, int] = defaultdict(lambda: len(numbers))
    lines, counts, checksum = read_lines(path, level, keep_blank_lines), np.zeros(0, np.int64), 0
    while True:
        block = array.array("i")
        for tokens in lines:
            block.extend(map(numbers.__getitem__, tokens))
            if len(block) >= _BLOCK_TOKENS:
                break
        if not block:
            break
        file.write(block.tobytes())
        checksum = zlib.crc32(block, checksum)
        counts = np.pad(counts, (0, len(numbers) - len(counts))) + _count(np.frombuffer(block, np.intc), len(numbers))
    if not numbers:
        raise UserError(f"{path} has no text. Check data.root.")
    facts = {"version": version, "words": list(numbers), "counts": counts.tolist(), "checksum": checksum}
    file.write(json.dumps(facts).encode() + _FOOTER.pack(counts.sum()))

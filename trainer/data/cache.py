"""Arrays that are written once and then memory-mapped, so that a node's ranks and workers share one copy."""

import hashlib
import json
import os
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from trainer.data.downloads import cached_version
from trainer.protocols import report_progress
from trainer.storage.files import open_large, replacing

# The file: the arrays, then JSON, then where the JSON begins.
_FOOTER = struct.Struct("<Q")
_LAYOUT = 2


@dataclass
class Ragged:
    """Rows of any length."""

    values: np.ndarray
    ends: np.ndarray

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.ends[row - 1] if row else 0 : self.ends[row]]

    def text(self, row: int) -> str:
        return self[row].tobytes().decode(errors="surrogateescape")

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.ends[rows] - np.where(rows > 0, self.ends[rows - 1], 0)


class ArrayWriter:
    """Each array grows in a file of its own, so that memory does not."""

    def __init__(self, spool: Callable[[], BinaryIO]) -> None:
        self.facts: dict[str, Any] = {}
        self._spool = spool
        self._arrays: dict[str, tuple[BinaryIO, np.dtype]] = {}

    def add(self, name: str, values: Any, dtype: Any) -> int:
        """Returns the array's length before."""
        if name not in self._arrays:
            self._arrays[name] = self._spool(), np.dtype(dtype)
        file, kind = self._arrays[name]
        before = file.tell() // kind.itemsize
        file.write(np.asarray(values, kind).tobytes())
        report_progress()
        return before

    def add_rows(self, name: str, rows: Sequence[Sequence[int]], dtype: Any) -> None:
        self._add_ragged(name, [value for row in rows for value in row], map(len, rows), dtype)

    def add_texts(self, name: str, texts: Iterable[str]) -> None:
        rows = [text.encode(errors="surrogateescape") for text in texts]
        self._add_ragged(name, np.frombuffer(b"".join(rows), np.uint8), map(len, rows), np.uint8)

    def _add_ragged(self, name: str, values: Any, lengths: Iterable[int], dtype: Any) -> None:
        start = self.add(name, values, dtype)
        self.add(f"{name} ends", start + np.fromiter(lengths, np.int64).cumsum(), np.int64)

    def finish(self, target: BinaryIO) -> None:
        places = {}
        for name, (file, kind) in self._arrays.items():
            places[name] = [target.tell(), target.tell() + file.tell(), kind.str]
            file.seek(0)
            shutil.copyfileobj(file, target)
            target.write(bytes(-target.tell() % 8))
        target.write(json.dumps({"places": places, "facts": self.facts}).encode() + _FOOTER.pack(target.tell()))
        target.flush()


class MappedArrays:
    def __init__(self, file: Path | BinaryIO) -> None:
        self._path = file if isinstance(file, Path) else None
        content = np.asarray(np.memmap(file, np.uint8, "r"))
        (start,) = _FOOTER.unpack(content[-_FOOTER.size :].tobytes())
        described = json.loads(content[start : -_FOOTER.size].tobytes())
        self._content, self._places, self.facts = content, described["places"], described["facts"]

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> np.ndarray:
        start, stop, kind = self._places[name]
        return self._content[start:stop].view(kind)

    def ragged(self, name: str) -> Ragged:
        return Ragged(self[name], self[f"{name} ends"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A spawned worker maps the file, and is not sent a copy."""
        return (MappedArrays, (self._path,)) if self._path else super().__reduce_ex__(protocol)


def stamps(files: Iterable[Path]) -> list[Any]:
    """They change when a file does."""
    return [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, files)]


def cached_arrays(folder: Path, name: object, version: object, write: Callable[[ArrayWriter], None]) -> MappedArrays:
    """One process writes them, and a new version of a name replaces the old."""
    stem = f"arrays-{hashlib.sha256(ascii(name).encode()).hexdigest()[:16]}"
    with suppress(OSError), cached_version(folder, stem, ascii((_LAYOUT, version)).encode()) as cached:
        with suppress(OSError, ValueError, KeyError, struct.error):
            return MappedArrays(cached)
        with replacing(cached, durable=True) as aside, open_large(aside) as file:
            _write(write, file, folder)
        return MappedArrays(cached)
    return private_arrays(write)  # without a cache, each start only takes longer


def private_arrays(write: Callable[[ArrayWriter], None]) -> MappedArrays:
    with tempfile.TemporaryFile() as file:
        _write(write, file, None)
        return MappedArrays(file)


def _write(write: Callable[[ArrayWriter], None], target: BinaryIO, folder: Path | None) -> None:
    with ExitStack() as spools:
        writer = ArrayWriter(lambda: spools.enter_context(tempfile.TemporaryFile(dir=folder)))
        write(writer)
        writer.finish(target)

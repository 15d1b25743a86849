"""The format of every cache: arrays that are written once and then memory-mapped, so that a node holds one copy."""

import hashlib
import json
import os
import socket
import struct
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from trainer.protocols import report_progress
from trainer.storage.downloads import exclusively
from trainer.storage.files import open_large, replacing
from trainer.storage.pruning import mark_in_use, prune

# A file holds the arrays, then JSON that describes them, and last the offset of that JSON.
_FOOTER = struct.Struct("<Q")
_LAYOUT = 5
_ALWAYS_CHECKED_BYTES = _BLOCK_BYTES = 64 << 20
_SEALED_SECONDS = 1024
_DAMAGE = (OSError, ValueError, KeyError, TypeError, struct.error)  # what reading a damaged file may raise

CacheDir = str | Path | None  # the value of data.cache_dir


@dataclass
class Ragged:
    """Rows of different lengths, stored end to end."""

    values: np.ndarray
    ends: np.ndarray

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.ends[row - 1] if row else 0 : self.ends[row]]

    def text(self, row: int) -> str:
        return self[row].tobytes().decode(errors="surrogateescape")

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.ends[rows] - np.where(rows > 0, self.ends[rows - 1], 0)


class ArrayWriter:
    """Writes arrays piece by piece, without holding them in memory. `facts` is stored with them as JSON.

    The first array goes straight into the cache file. The others grow in temporary files and are copied at the end.
    """

    def __init__(self, target: BinaryIO, spool: Callable[[], BinaryIO]) -> None:
        self.facts: dict[str, Any] = {}
        self._target = target
        self._spool = spool
        self._arrays: dict[str, tuple[BinaryIO, np.dtype]] = {}
        self._checksums: dict[str, int] = {}

    def add(self, name: str, values: Any, dtype: Any) -> int:
        """Append to an array, and return the index at which the new values begin."""
        if name not in self._arrays:
            self._arrays[name] = self._spool() if self._arrays else self._target, np.dtype(dtype)
        file, kind = self._arrays[name]
        start = file.tell() // kind.itemsize
        content = np.asarray(values, kind).tobytes()
        file.write(content)
        self._checksums[name] = zlib.crc32(content, self._checksums.get(name, 0))
        report_progress()
        return start

    def add_rows(self, name: str, rows: Sequence[Sequence[int]], dtype: Any) -> None:
        self._add_ragged(name, [value for row in rows for value in row], map(len, rows), dtype)

    def add_texts(self, name: str, texts: Iterable[str]) -> None:
        self.add_bytes(name, [text.encode(errors="surrogateescape") for text in texts])

    def add_bytes(self, name: str, rows: Sequence[bytes]) -> None:
        self._add_ragged(name, np.frombuffer(b"".join(rows), np.uint8), map(len, rows), np.uint8)

    def _add_ragged(self, name: str, values: Any, lengths: Iterable[int], dtype: Any) -> None:
        start = self.add(name, values, dtype)
        self.add(f"{name} ends", start + np.fromiter(lengths, np.int64).cumsum(), np.int64)

    def finish(self) -> None:
        target = self._target
        places = {}
        for name, (file, kind) in self._arrays.items():
            size = file.tell()
            if file is not target:
                file.seek(0)
                while block := file.read(1 << 20):
                    target.write(block)
                    report_progress()
            places[name] = [target.tell() - size, target.tell(), kind.str]
            target.write(bytes(-target.tell() % 8))
        described = {"places": places, "checksums": self._checksums, "facts": self.facts}
        target.write(json.dumps(described).encode() + _FOOTER.pack(target.tell()))
        target.flush()


class MappedArrays:
    """The read-only arrays of a cache file. Opening a file that was cut short raises an error."""

    def __init__(self, file: Path | BinaryIO) -> None:
        self._path = file if isinstance(file, Path) else None
        with open(file, "rb") if isinstance(file, Path) else nullcontext(file) as opened:
            self._content = np.asarray(np.memmap(opened, np.uint8, "r"))
            mark_in_use(opened.fileno())
            described = _described(opened)
        self._places = described["places"]
        self._checksums = described["checksums"]
        self.facts = described["facts"]

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> np.ndarray:
        start, stop, kind = self._places[name]
        return self._content[start:stop].view(kind)

    def ragged(self, name: str) -> Ragged:
        return Ragged(self[name], self[f"{name} ends"])

    def is_intact(self) -> bool:
        """Compare every array with its checksum, which reads the whole file."""
        for name, expected in self._checksums.items():
            content = self[name].view(np.uint8)
            checksum = 0
            for start in range(0, len(content), _BLOCK_BYTES):
                checksum = zlib.crc32(content[start : start + _BLOCK_BYTES].data, checksum)
                report_progress()
            if checksum != expected:
                return False
        return True

    def is_trusted(self) -> bool:
        """Whether the file is intact. A large one is read through only if it has been written to since its `seal`."""
        assert self._path
        if len(self._content) > _ALWAYS_CHECKED_BYTES and not self._path.stat().st_mtime % _SEALED_SECONDS:
            return True
        if is_intact := self.is_intact():
            self.seal()
        return is_intact

    def seal(self) -> None:
        """Round a large file's modification time down, to a value that no later write will give it by chance."""
        if self._path and len(self._content) > _ALWAYS_CHECKED_BYTES:
            now = time.time()
            with suppress(OSError):
                os.utime(self._path, (now, now // _SEALED_SECONDS * _SEALED_SECONDS))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A spawned worker maps the file again instead of receiving a copy of the arrays."""
        return (MappedArrays, (self._path,)) if self._path else super().__reduce_ex__(protocol)


def _described(file: BinaryIO) -> dict[str, Any]:
    end = file.seek(-_FOOTER.size, os.SEEK_END)
    (start,) = _FOOTER.unpack(file.read())
    file.seek(min(start, end))
    return json.loads(file.read()[: -_FOOTER.size])


def _source_of(path: Path) -> str | None:
    with suppress(*_DAMAGE), open(path, "rb") as file:
        before = os.fstat(file.fileno())
        source = _described(file)["facts"]["source"]
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # this look is no use of the file
        return source
    return None


def _first_path(name: object) -> str | None:
    """Return the file or folder of the data that a cache's name is made of."""
    if isinstance(name, list | tuple):
        return next(filter(None, map(_first_path, name)), None)
    return str(name.absolute()) if isinstance(name, Path) else None


def read_only_tensor(array: np.ndarray) -> torch.Tensor:
    """View a mapped array as a tensor, which must never be written to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def cache_folder(cache_dir: CacheDir) -> Path:
    return Path(cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ddp-trainer")).expanduser()


def stamps(files: Iterable[Path]) -> list[Any]:
    """Return the files' sizes and times, which serve as a cache's version."""
    return [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, files)]


def digest_of_stamps(paths: Iterable[str], so_far: str = "") -> str:
    """Return a hash that changes when any of these files does, or appears. `so_far` is that of the paths before."""
    for path in paths:
        stamp = None
        with suppress(OSError, ValueError):
            status = os.stat(path)
            stamp = status.st_size, status.st_mtime_ns, status.st_mode
        so_far = _digest(ascii((so_far, path, stamp)))
        report_progress()
    return so_far


def cached_arrays(
    cache_dir: CacheDir,
    name: object,
    version: object,
    write: Callable[[ArrayWriter], None],
    prefix: str = "arrays",
    is_valid: Callable[[MappedArrays], bool] = bool,
    required: bool = False,
) -> MappedArrays:
    """Open this version of the cache `name`. If it is missing, damaged or not `is_valid`, one process writes it.

    If the folder cannot be written, each process makes a temporary copy, or with `required` the OSError is raised.
    """
    folder = cache_folder(cache_dir)
    family = f"{prefix}-{_digest(ascii(name))}"
    stem = f"{family}-{_digest(ascii((_LAYOUT, version)))}"
    host = _digest(f"{socket.gethostname()} {os.getuid()}")[:8]

    def write_with_source(writer: ArrayWriter) -> None:
        write(writer)
        writer.facts["source"] = _first_path(name)

    def find() -> MappedArrays | None:
        for path in folder.glob(f"{stem}-*.bin"):
            with suppress(*_DAMAGE):
                if (arrays := MappedArrays(path)).is_trusted() and is_valid(arrays):
                    return arrays
        return None

    with nullcontext() if required else suppress(OSError):
        if found := find():
            return found
        if not cache_dir:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with exclusively(folder / stem):
            if found := find():  # another process wrote it while this one waited
                return found
            # Nodes that share the folder may have different copies of the data, so each removes only its own files.
            for pattern in (f"{family}-*-{host}.bin", f".{family}-*-{host}.bin.*"):
                for stale in folder.glob(pattern):
                    stale.unlink(missing_ok=True)
            path = folder / f"{stem}-{host}.bin"
            with replacing(path, durable=True) as aside:
                aside.touch(0o600)  # it holds a copy of the data, which may be private
                with open_large(aside) as file:
                    _write(write_with_source, file, folder)
            arrays = MappedArrays(path)
            arrays.seal()
            prune(folder, host, _source_of)
            return arrays
    return private_arrays(write)


def private_arrays(write: Callable[[ArrayWriter], None]) -> MappedArrays:
    with tempfile.TemporaryFile() as file:
        _write(write, file, None)
        return MappedArrays(file)


def _write(write: Callable[[ArrayWriter], None], target: BinaryIO, folder: Path | None) -> None:
    with ExitStack() as spools:
        writer = ArrayWriter(target, lambda: spools.enter_context(tempfile.TemporaryFile(dir=folder)))
        write(writer)
        writer.finish()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

"""Writing a file so that readers see the old content or the new, never a part."""

import gzip
import io
import json
import math
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pyzstd

from trainer.errors import UserError, first_line

PARTIAL = ".partial"
_SYNC_BYTES = 32 << 20


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a name to write to; it becomes `path` on success. `durable` also survives a power cut."""
    aside = path.with_name(f".{path.name[:200]}.{os.getpid()}{PARTIAL}")
    try:
        yield aside
        if durable:
            _sync(aside)
        os.replace(aside, path)
        if durable:
            with suppress(OSError):  # some network file systems cannot sync a folder
                _sync(path.parent)
    finally:
        with suppress(OSError):
            aside.unlink()


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield a new folder to fill; it takes the place of `path` on success, and its files survive a power cut."""
    aside, former = (path.with_name(f".{path.name[:200]}.{os.getpid()}.{use}") for use in ("new", "old"))
    aside.mkdir(exist_ok=True)
    try:
        yield aside
        for file in aside.rglob("*"):
            _sync(file)
        if path.exists():
            path.rename(former)
        aside.rename(path)
        shutil.rmtree(former, ignore_errors=True)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_large(path: Path) -> BinaryIO:
    """Open for writing, with a sync every so often. One long sync at the end would look like a hang on a slow disk."""
    return io.BufferedWriter(_SyncingFile(path, "w"))


class _SyncingFile(io.FileIO):
    _unsynced = 0

    def write(self, data: Any) -> int:
        written = super().write(data[: _SYNC_BYTES - self._unsynced])  # BufferedWriter calls again with the rest
        self._unsynced = (self._unsynced + written) % _SYNC_BYTES
        if not self._unsynced:
            os.fsync(self.fileno())
        return written


class GrowingFile:
    """An append-only file. Bytes that cannot be written now are kept, and written later from where it stopped."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._written = os.fstat(self._descriptor).st_size
        self._pending = bytearray()

    def write(self, data: bytes) -> None:
        self._pending += data

    def take_back(self, count: int) -> None:
        """Undo the last `count` bytes. The caller must write at least as many in their place."""
        held = min(count, len(self._pending))
        del self._pending[len(self._pending) - held :]
        self._written -= count - held

    def flush(self) -> None:
        while self._pending:
            count = os.pwrite(self._descriptor, self._pending, self._written)
            self._written += count
            del self._pending[:count]

    def close(self) -> None:
        try:
            self.flush()
        finally:
            os.close(self._descriptor)


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open a file for reading, and unpack it on the way if its name ends in .gz or .zst."""
    openers: dict[str, Any] = {".gz": gzip.open, ".zst": pyzstd.open}
    try:
        with openers.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (EOFError, gzip.BadGzipFile, zlib.error, pyzstd.ZstdError) as error:
        raise UserError(
            f"{path} is cut short, damaged or not compressed as its name says ({first_line(error)}). Copy it again."
        ) from None


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Open a text file as UTF-8, UTF-16 or UTF-32, according to its first bytes."""
    with open_bytes(path) as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors) as file:
        yield file


def unpacked_name(path: Path) -> str:
    """Return the file's name in lower case, without the ending of its compression."""
    return path.name.lower().removesuffix(".gz").removesuffix(".zst")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null."""
    return json.dumps(_finite(value), indent=indent)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as aside:
        aside.write_text(to_json(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. Return an empty one if the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}

"""Writing a file so that readers see the old content or the new, never a part."""

import io
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_large(path: Path) -> BinaryIO:
    """For writing, with a sync every so often: one long sync at the end would look like a hang on a slow disk."""
    return io.BufferedWriter(_SyncingFile(path, "w"))


class _SyncingFile(io.FileIO):
    _unsynced = 0

    def write(self, data: Any) -> int:
        written = super().write(data[: _SYNC_BYTES - self._unsynced])  # the buffer above comes back with the rest
        self._unsynced = (self._unsynced + written) % _SYNC_BYTES
        if not self._unsynced:
            os.fsync(self.fileno())
        return written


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
    """The object in a file that may be absent or damaged; then an empty one."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}

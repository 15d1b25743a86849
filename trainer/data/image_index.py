"""The list of a folder's images, in three flat arrays: a million paths cost little, and forks copy none."""

import hashlib
import json
import os
import time
import unicodedata
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trainer.data.decoding import is_image, is_litter
from trainer.errors import UserError
from trainer.protocols import report_progress
from trainer.storage.files import replacing

_CACHE_VERSION = 1
# A folder that changed this recently could change again within one tick of its clock.
_SETTLED_SECONDS = 2.0


def canonical(name: str) -> str:
    """macOS stores an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


@dataclass
class ImageIndex:
    root: Path
    classes: list[str]
    names: np.ndarray  # all relative paths, as one row of bytes
    ends: np.ndarray
    labels: np.ndarray
    skipped: list[str]
    folder_times: dict[str, int] = field(repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, number: int) -> str:
        start = self.ends[number - 1] if number else 0
        return f"{self.root}/{os.fsdecode(self.names[start : self.ends[number]].tobytes())}"


def class_folders(root: Path) -> list[str]:
    with os.scandir(root) as entries:
        return sorted((entry.name for entry in entries if entry.is_dir() and not is_litter(entry.name)), key=canonical)


def open_index(root: Path, cache_dir: Path) -> ImageIndex:
    file = cache_dir / f"index-{hashlib.sha256(os.fsencode(root)).hexdigest()[:16]}.npz"
    if index := _read_cached(root, file):
        return index
    try:
        index = _scan(root)
    except OSError as error:
        raise UserError(
            f"cannot list {error.filename}: {error.strerror}. Check data.root and its permissions."
        ) from None
    if max(index.folder_times.values()) < (time.time() - _SETTLED_SECONDS) * 1e9:
        with suppress(OSError):  # without a cache, the next start only takes longer
            _write_cached(index, file)
    return index


def _scan(root: Path) -> ImageIndex:
    times = {"": root.stat().st_mtime_ns}
    folders = class_folders(root)
    skipped = sorted(set(os.listdir(root)) - set(folders))
    classes: list[str] = []
    names, lengths, counts = bytearray(), [], list[int]()
    for folder in folders:
        paths = [os.fsencode(path) for path in _walk(root, folder, {os.path.realpath(root)}, times, skipped)]
        names += b"".join(paths)
        lengths.append(np.array([len(path) for path in paths], np.int64))
        if classes and classes[-1] == canonical(folder):  # the same name in two spellings
            counts[-1] += len(paths)
        else:
            classes.append(canonical(folder))
            counts.append(len(paths))
    labels = np.repeat(np.arange(len(classes), dtype=np.int32), counts)
    ends = np.cumsum(np.concatenate([np.zeros(0, np.int64), *lengths]))
    return ImageIndex(root, classes, np.frombuffer(names, np.uint8), ends, labels, skipped, times)


def _walk(root: Path, folder: str, above: set[str], times: dict[str, int], skipped: list[str]) -> Iterator[str]:
    real = os.path.realpath(root / folder)
    if real in above:  # a link that leads back up
        skipped.append(folder)
        return
    report_progress()
    times[folder] = os.stat(real).st_mtime_ns
    with os.scandir(real) as listing:
        entries = sorted(listing, key=lambda entry: canonical(entry.name))
    for entry in entries:
        path = f"{folder}/{entry.name}"
        if is_litter(entry.name):
            skipped.append(path)
        elif os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
            yield from _walk(root, path, above | {real}, times, skipped)
        elif is_image(entry):
            yield path
        else:
            skipped.append(path)


def _write_cached(index: ImageIndex, file: Path) -> None:
    facts = json.dumps([_CACHE_VERSION, index.classes, index.skipped, index.folder_times]).encode()
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as aside, open(aside, "wb") as out:
        np.savez(out, names=index.names, ends=index.ends, labels=index.labels, facts=np.frombuffer(facts, np.uint8))


def _read_cached(root: Path, file: Path) -> ImageIndex | None:
    """Adding, removing or renaming a file changes its folder's time, so only folders need a look."""
    try:
        with np.load(file) as arrays:
            version, classes, skipped, times = json.loads(arrays["facts"].tobytes())
            if version != _CACHE_VERSION or any(
                os.stat(f"{root}/{name}").st_mtime_ns != ns for name, ns in times.items()
            ):
                return None
            return ImageIndex(root, classes, arrays["names"], arrays["ends"], arrays["labels"], skipped, times)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None

"""The list of a folder's images, in three flat arrays: a million paths cost little, and forks copy none."""

import hashlib
import json
import os
import time
import unicodedata
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trainer.data.downloads import exclusively
from trainer.data.image.decoder import is_image, is_litter
from trainer.errors import UserError
from trainer.protocols import report_progress
from trainer.storage.files import replacing

_CACHE_VERSION = 1
_HASHED_BYTES = 16 << 20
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
    file = cache_dir / f"index-{_name_for(root)}.npz"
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


def fingerprint(index: ImageIndex) -> bytes:
    """Changes when any file does."""
    digest = hashlib.sha256(index.names.tobytes())
    for number in range(len(index)):
        with suppress(OSError):
            status = os.stat(index.path(number))
            digest.update(b"%d %d %d %d;" % (number, status.st_size, status.st_mtime_ns, status.st_mode))
        report_progress()
    return digest.digest()


def content_keys(index: ImageIndex, cache_dir: Path) -> np.ndarray:
    """For each file, a hash of its content and one of its name. One rank reads the files, once."""
    file, wanted = cache_dir / f"keys-{_name_for(index.root)}.npz", fingerprint(index)
    with ExitStack() as stack:
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            stack.enter_context(exclusively(file))
            with np.load(file) as arrays:
                if arrays["fingerprint"].tobytes() == wanted:
                    return arrays["keys"]
        keys = np.zeros((len(index), 2), np.int64)
        with ThreadPoolExecutor(8) as pool:
            for start in range(0, len(index), 1024):
                paths = [index.path(number) for number in range(start, min(start + 1024, len(index)))]
                keys[start : start + 1024, 0] = list(pool.map(_content_key, paths))
                keys[start : start + 1024, 1] = [_key(os.fsencode(canonical(p[len(str(index.root)) :]))) for p in paths]
                report_progress()
        with suppress(OSError), replacing(file) as aside, open(aside, "wb") as out:
            np.savez(out, keys=keys, fingerprint=np.frombuffer(wanted, np.uint8))
        return keys


def _content_key(path: str) -> int:
    try:
        with open(path, "rb") as file:
            return _key(file.read(_HASHED_BYTES) + b"%d" % os.fstat(file.fileno()).st_size)
    except OSError:
        return _key(os.fsencode(path))


def _key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def _name_for(root: Path) -> str:
    return hashlib.sha256(os.fsencode(root)).hexdigest()[:16]

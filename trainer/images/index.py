"""The list of a folder's images. It is held in flat arrays, which forked workers share without copying."""

import hashlib
import os
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from trainer.errors import UserError
from trainer.formats.litter import is_litter
from trainer.images.decoder import is_image
from trainer.protocols import report_progress
from trainer.storage.arrays import ArrayWriter, CacheDir, MappedArrays, Ragged, cached_arrays, digest_of_stamps, stamps

_FILES_AT_ONCE = 1024
_HASHED_BYTES = 16 << 20
# A folder that changed this recently could change again without getting a new modification time.
_SETTLED_SECONDS = 2.0


def canonical(name: str) -> str:
    """Normalise a name, as macOS stores an accent as a separate character and other systems do not."""
    return unicodedata.normalize("NFC", name)


class ImageIndex:
    """The path and the class of each image under a folder, by number."""

    def __init__(self, root: Path, arrays: MappedArrays) -> None:
        self.root = root
        self.names = arrays["names"]
        self.ends = arrays["names ends"]
        self.labels = arrays["labels"]
        self.classes: list[str] = arrays.facts["classes"]
        self.skipped: list[str] = arrays.facts["skipped"]

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, number: int) -> str:
        return f"{self.root}/{self.relative_path(number)}"

    def relative_path(self, number: int) -> str:
        return Ragged(self.names, self.ends).text(number)

    def used_classes(self) -> list[str]:
        """Return the classes whose folders have images."""
        return [self.classes[label] for label in np.flatnonzero(np.bincount(self.labels))]

    def fingerprint(self) -> str:
        return digest_of_stamps(map(self.path, range(len(self))))


def class_folders(root: Path) -> list[str]:
    with os.scandir(root) as entries:
        return sorted((entry.name for entry in entries if entry.is_dir() and not is_litter(entry.name)), key=canonical)


def open_index(root: Path, cache_dir: CacheDir) -> ImageIndex:
    def is_valid(arrays: MappedArrays) -> bool:
        # Adding, removing or renaming a file changes its folder's time, so the files themselves need no look.
        unchanged = all(os.stat(f"{root}/{name}").st_mtime_ns == ns for name, ns in arrays.facts["times"].items())
        return unchanged and arrays.facts["settled"]

    try:
        arrays = cached_arrays(
            cache_dir, root, stamps([root]), lambda writer: _scan(root, writer), prefix="index", is_valid=is_valid
        )
    except OSError as error:
        raise UserError(f"cannot list {error.filename}: {error.strerror}. Check data.root and permissions.") from None
    if "labels" not in arrays or not len(arrays["labels"]):
        raise UserError(f"{root} has no images in class folders. Lay them out as {root}/<class>/<image>.")
    return ImageIndex(root, arrays)


def _scan(root: Path, writer: ArrayWriter) -> None:
    times = {"": root.stat().st_mtime_ns}
    folders = class_folders(root)
    prefix = f"{root}/"
    skipped = [prefix + name for name in sorted(set(os.listdir(root)) - set(folders))]
    classes: dict[str, int] = {}

    def in_order(folder: str) -> list[os.DirEntry[str]]:
        times[folder.removeprefix(prefix)] = os.stat(folder).st_mtime_ns
        return sorted(os.scandir(folder), key=lambda entry: canonical(entry.name))

    for folder in folders:
        paths = list(walk(prefix + folder, {os.path.realpath(root)}, skipped.append, in_order))
        label = classes.setdefault(canonical(folder), len(classes))  # two folders may spell one name differently
        writer.add_texts("names", (path.removeprefix(prefix) for path in paths))
        writer.add("labels", np.full(len(paths), label), np.int32)
    skipped = [path.removeprefix(prefix) for path in skipped]
    settled = max(times.values()) < (time.time() - _SETTLED_SECONDS) * 1e9
    writer.facts.update(classes=list(classes), skipped=skipped, times=times, settled=settled)


def walk(
    folder: str, parents: set[str], skip: Callable[[str], None], entries: Callable[[str], Iterable[os.DirEntry[str]]]
) -> Iterator[str]:
    """Yield the paths of the images under a folder, following links, and pass every other path to `skip`."""
    if (real := os.path.realpath(folder)) in parents:  # a link to one of its own parents
        skip(folder)
        return
    for entry in entries(folder):
        report_progress()
        if is_litter(entry.name):
            skip(entry.path)
        elif os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
            yield from walk(entry.path, parents | {real}, skip, entries)
        elif is_image(entry):
            yield entry.path
        else:
            skip(entry.path)


def content_keys(index: ImageIndex, cache_dir: CacheDir) -> np.ndarray:
    """Return two hashes for each file, of its content and of its name. One process reads the files, once."""

    def write(writer: ArrayWriter) -> None:
        with ThreadPoolExecutor(8) as pool:
            for start in range(0, len(index), _FILES_AT_ONCE):
                numbers = range(start, min(start + _FILES_AT_ONCE, len(index)))
                names = [_key(os.fsencode(canonical(f"/{index.relative_path(number)}"))) for number in numbers]
                contents = pool.map(_content_key, map(index.path, numbers))
                writer.add("keys", list(zip(contents, names, strict=True)), np.int64)

    arrays = cached_arrays(cache_dir, index.root, index.fingerprint(), write, prefix="keys")
    return arrays["keys"].reshape(-1, 2)


def _content_key(path: str) -> int:
    try:
        with open(path, "rb") as file:
            return _key(file.read(_HASHED_BYTES) + b"%d" % os.fstat(file.fileno()).st_size)
    except OSError:
        return _key(os.fsencode(path))


def _key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def image_path(root: str | None, cell: str) -> str:
    """Return the path of the image that a table's cell names."""
    return os.path.join(root or "", cell.strip())

"""CIFAR-10 (Alex Krizhevsky), from its archive or the unpacked folder."""

import codecs
import functools
import pickle
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from trainer.errors import UserError, first_line
from trainer.images.pixels import InMemoryImages, small_images
from trainer.interfaces.source import BuiltInSource
from trainer.protocols import DataInfo
from trainer.splits.holdout import PublishedSplits
from trainer.storage.downloads import download

_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_ARCHIVE = "cifar-10-python.tar.gz"
_MD5 = "c58f30108f718f92721af3b95e74349a"
_FOLDER = "cifar-10-batches-py"
_TRAIN = [f"data_batch_{number}" for number in range(1, 6)]
_TEST = ["test_batch"]
_SHIFT_PIXELS = 4


class _ArraysOnly(pickle.Unpickler):
    """The batches are pickles, which could run any function. This loads only NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "ndarray": np.ndarray,
            "dtype": np.dtype,
            "_reconstruct": np.empty(0).__reduce__()[0],
            "_frombuffer": np.empty(0).__reduce_ex__(5)[0],
            "encode": codecs.encode,
        }
        if name not in allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return allowed[name]


class Cifar10(BuiltInSource):
    """The source of data=cifar10. It downloads the archive if data.root does not have it."""

    def __init__(
        self, root: str, url: str, augment: bool = True, val_fraction: float = 0.0, validate_on_test: bool = False
    ) -> None:
        self._root = Path(root)
        self._url = str(url)
        self._augment = augment
        self._splits = PublishedSplits(val_fraction, validate_on_test)

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        return small_images(_CLASSES, 32, [0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616])

    def open(self, split: str, info: DataInfo) -> InMemoryImages | None:
        part = self._splits.part(split)
        if part is None:
            return None
        batches = [self._batches[name] for name in (_TRAIN if part == "train" else _TEST)]
        images, labels = map(np.concatenate, zip(*batches, strict=True))
        rows = self._splits.rows(split, len(labels))
        shift = _SHIFT_PIXELS if self._augment and split == "train" else 0
        return InMemoryImages(np.ascontiguousarray(images[rows]), labels[rows], info, shift)

    @functools.cached_property
    def _batches(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        folder = next((f for f in (self._root / _FOLDER, self._root) if (f / _TEST[0]).exists()), None)
        path = self._root / _ARCHIVE
        batches = {}
        if folder is None and not path.exists():
            download(f"{self._url.rstrip('/')}/{_ARCHIVE}", path, _MD5)
        try:
            if folder:
                for name in _TRAIN + _TEST:
                    path = folder / name
                    with open(path, "rb") as file:
                        batches[name] = _read_batch(file)
                return batches
            with tarfile.open(path) as archive:
                for member in archive:
                    if (name := Path(member.name).name) in _TRAIN + _TEST and (content := archive.extractfile(member)):
                        batches[name] = _read_batch(content)
            return {name: batches[name] for name in _TRAIN + _TEST}
        except (OSError, EOFError, KeyError, ValueError, pickle.UnpicklingError, tarfile.TarError, zlib.error) as error:
            raise UserError(f"cannot read {path} as CIFAR-10 ({first_line(error)}). Replace or delete it.") from None


def _read_batch(file: IO[bytes]) -> tuple[np.ndarray, np.ndarray]:
    loaded = _ArraysOnly(file, encoding="latin1").load()
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in loaded.items()}
    labels = np.array(batch["labels"])
    return np.asarray(batch["data"], np.uint8).reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), labels

"""MNIST (Yann LeCun, Corinna Cortes and Christopher Burges, from NIST's data) and Zalando's Fashion-MNIST."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from trainer.errors import UserError
from trainer.formats.idx import read_idx
from trainer.images.pixels import InMemoryImages, small_images
from trainer.interfaces.source import BuiltInSource
from trainer.protocols import DataInfo
from trainer.splits.holdout import PublishedSplits
from trainer.storage.downloads import download

_SIDE = 28


class MnistSample(BuiltInSource):
    """Ships with the package. Of each digit: 500 training images, the next 100 to validate on, and 100 test images."""

    classes: ClassVar[list[str]] = [str(digit) for digit in range(10)]
    mean = 0.1307
    std = 0.3081

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        return small_images(self.classes, _SIDE, [self.mean], [self.std])

    def open(self, split: str, info: DataInfo) -> InMemoryImages | None:
        images, labels = self._read("t10k" if split == "test" else split)
        return InMemoryImages(images[..., None], labels, info)

    def _read(self, part: str) -> tuple[np.ndarray, np.ndarray]:
        with np.load(Path(__file__).with_name("mnist_sample.npz")) as arrays:
            return arrays[f"{part}_images"], arrays[f"{part}_labels"]


class Mnist(MnistSample):
    """The source of data=mnist. It reads the IDX files in data.root, and downloads those that are missing."""

    torchvision_folder = "MNIST"
    checksums: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
    }

    def __init__(self, root: str, url: str, val_fraction: float = 0.0, validate_on_test: bool = False) -> None:
        self._root = Path(root)
        self._url = str(url)
        self._splits = PublishedSplits(val_fraction, validate_on_test)

    def open(self, split: str, info: DataInfo) -> InMemoryImages | None:
        part = self._splits.part(split)
        if part is None:
            return None
        images, labels = self._read("t10k" if part == "test" else part)
        rows = self._splits.rows(split, len(labels))
        return InMemoryImages(images[rows, ..., None], labels[rows], info)

    def _read(self, part: str) -> tuple[np.ndarray, np.ndarray]:
        image_file = self._find(f"{part}-images-idx3-ubyte")
        label_file = self._find(f"{part}-labels-idx1-ubyte")
        images = read_idx(image_file, 3)
        labels = read_idx(label_file, 1)
        if images.shape[1:] != (_SIDE, _SIDE):
            raise UserError(
                f"{image_file} has images of {images.shape[1]} by {images.shape[2]}, not 28 by 28. Replace it."
            )
        if len(images) != len(labels):
            raise UserError(
                f"{image_file} has {len(images)} images and {label_file} {len(labels)} labels. Replace them."
            )
        if len(labels) and labels.max() >= len(self.classes):
            raise UserError(f"{label_file} has the label {labels.max()}, and the classes are 0 to 9. Replace it.")
        return images, labels

    def _find(self, name: str) -> Path:
        dotted = name.replace("-idx", ".idx")  # some unpackers and mirrors use this name
        for folder in (self._root, self._root / self.torchvision_folder / "raw", self._root / "raw"):
            for candidate in (name, f"{name}.gz", dotted, f"{dotted}.gz"):
                if (folder / candidate).is_file():
                    return folder / candidate
        download(f"{self._url.rstrip('/')}/{name}.gz", self._root / f"{name}.gz", self.checksums[name])
        return self._root / f"{name}.gz"


class FashionMnist(Mnist):
    """The source of data=fashion_mnist, whose files have MNIST's names and format."""

    torchvision_folder = "FashionMNIST"
    classes: ClassVar[list[str]] = [
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ]
    mean = 0.2860
    std = 0.3530
    checksums: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
    }

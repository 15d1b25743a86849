"""Folders of class folders, as ImageNet is laid out."""

import logging
import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainer.config import require, require_fraction, require_int
from trainer.data.augmenting import Augmentation
from trainer.data.decoding import RESAMPLING, centre_crop, decode, read_for_evaluation
from trainer.data.image_cache import ImageCache
from trainer.data.image_index import ImageIndex, class_folders, open_index
from trainer.data.pixels import Normalizer
from trainer.errors import UserError, some
from trainer.protocols import DataInfo, UnreadableSample, report_progress

log = logging.getLogger(__name__)

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_IMAGENET = {
    "size": 224,
    "resize": 256,
    "interpolation": "bilinear",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
_IMAGENET_CLASSES = 1000
_ESTIMATION_IMAGES = 500


class ImageFolder:
    def __init__(
        self,
        root: str,
        size: int | None = None,
        resize: int | None = None,
        interpolation: str | None = None,
        mean: Any = None,
        std: Any = None,
        crop_scale: Any = (0.08, 1.0),
        flip: bool = True,
        trivial_augment: bool = False,
        erase: float = 0.0,
        balanced: bool = False,
        val_fraction: float = 0.2,
        split_seed: int = 0,
        cache: bool = False,
        cache_dir: str | None = None,
    ) -> None:
        self._root = Path(root)
        given = {"size": size, "resize": resize, "interpolation": interpolation, "mean": mean, "std": std}
        self._given: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        _check_preprocessing(self._given)
        in_order = _are_numbers(crop_scale, 2) and 0 < crop_scale[0] <= crop_scale[1] <= 1
        require(in_order, "data.crop_scale", crop_scale, "[least,most], shares of the area above 0 and up to 1")
        require_fraction("data.erase", erase)
        require_fraction("data.val_fraction", val_fraction)
        require_int("data.split_seed", split_seed, 0)
        for key, value in (
            ("flip", flip),
            ("trivial_augment", trivial_augment),
            ("balanced", balanced),
            ("cache", cache),
        ):
            require(isinstance(value, bool), f"data.{key}", value, "true or false")
        self._augmentation = (tuple(crop_scale), flip, trivial_augment, erase)
        self._balanced, self._val_fraction, self._split_seed, self._cache = (
            balanced,
            val_fraction,
            split_seed,
            cache,
        )
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ddp-trainer")
        self._cache_dir = Path(cache_dir or home).expanduser()
        self._folders = self._find_splits()
        self._indexes: dict[Path, ImageIndex] = {}
        self._caches: dict[Path, ImageCache] = {}

    def _find_splits(self) -> dict[str, Path]:
        try:
            present = {name.lower(): self._root / name for name in class_folders(self._root)}
        except OSError as error:
            raise UserError(
                f"cannot list data.root={self._root}: {error.strerror}. Name the folder of images."
            ) from None
        found = {
            split: present[name] for split, names in _SPLIT_NAMES.items() for name in names[::-1] if name in present
        }
        # A class may well be called "test"; a split has class folders of its own.
        if not any(class_folders(folder) for folder in found.values()) and len(found) < len(present):
            return {"train": self._root}
        if "test" in found and not class_folders(found["test"]):
            log.warning(
                "%s has no class folders, so it is not scored; command=predict can label it",
                found.pop("test"),
            )
        return found or {"train": self._root}

    def _index(self, folder: Path) -> ImageIndex:
        if folder not in self._indexes:
            index = self._indexes[folder] = open_index(folder, self._cache_dir)
            if not len(index):
                raise UserError(f"{folder} has no images in class folders. Lay them out as {folder}/<class>/<image>.")
            if index.skipped:
                log.warning(
                    "%s: skipped %d hidden or other files: %s",
                    folder,
                    len(index.skipped),
                    some(index.skipped),
                )
                log.info("all that was skipped:\n%s", "\n".join(index.skipped), extra={"file_only": True})
        return self._indexes[folder]

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        index = self._index(self._folders.get("train") or next(iter(self._folders.values())))
        counts = np.bincount(index.labels, minlength=len(index.classes))
        classes = [name for name, count in zip(index.classes, counts, strict=True) if count]
        preprocessing = {**_IMAGENET, **preferred}
        if "size" in self._given:  # the crop keeps its share of the image
            preprocessing["resize"] = round(preprocessing["resize"] * self._given["size"] / preprocessing["size"])
        preprocessing.update(self._given)
        require(
            preprocessing["resize"] >= preprocessing["size"],
            "data.resize",
            preprocessing["resize"],
            "at least data.size",
        )
        if "estimate" in (preprocessing["mean"], preprocessing["std"]):
            preprocessing["mean"], preprocessing["std"] = self._estimate(index, preprocessing)
            preprocessing.update(
                {key: self._given[key] for key in ("mean", "std") if isinstance(self._given.get(key), list)}
            )
        shape = [len(preprocessing["mean"]), preprocessing["size"], preprocessing["size"]]
        return DataInfo(classes=classes, input_shape=shape, preprocessing=preprocessing)

    def _estimate(self, index: ImageIndex, preprocessing: Mapping[str, Any]) -> tuple[list[float], list[float]]:
        members = self._members(index, "train")
        moments = []
        for number in np.random.RandomState(0).permutation(members)[:_ESTIMATION_IMAGES]:
            report_progress()
            with suppress(UnreadableSample):
                pixels = (
                    read_for_evaluation(index.path(number), {**preprocessing, "mean": [0] * 3}).reshape(-1, 3) / 255
                )
                moments.append([pixels.mean(0), np.square(pixels).mean(0)])
        if not moments:
            raise UserError(f"no image in {index.root} can be read. Check the files.")
        mean, square = np.mean(moments, axis=0)
        return mean.round(4).tolist(), np.sqrt((square - mean**2).clip(1e-6)).round(4).tolist()

    def _members(self, index: ImageIndex, split: str) -> np.ndarray:
        """Without a val/ folder, each class gives the same share of its training images."""
        if split == "test" or "val" in self._folders:
            return np.arange(len(index), dtype=np.int32)
        held_out = np.zeros(len(index), bool)
        starts = np.searchsorted(index.labels, np.arange(len(index.classes) + 1))
        for name, start, stop in zip(index.classes, starts, starts[1:], strict=False):
            share = min(max(round((stop - start) * self._val_fraction), self._val_fraction > 0), stop - start - 1)
            generator = np.random.RandomState([self._split_seed % 2**32, zlib.crc32(os.fsencode(name))])
            held_out[start + generator.permutation(stop - start)[: max(share, 0)]] = True
        return np.flatnonzero(held_out == (split == "val")).astype(np.int32)

    def open(self, split: str, info: DataInfo) -> "Images | None":
        folder = self._folders.get(split) or (self._folders.get("train") if split == "val" else None)
        return self._open(folder, split, info) if folder else None

    def open_whole(self, info: DataInfo) -> "Images | None":
        """Every image of a folder that has class folders and no splits."""
        return self._open(self._root, "test", info) if self._folders == {"train": self._root} else None

    def _open(self, folder: Path, split: str, info: DataInfo) -> "Images | None":
        index = self._index(folder)
        members = self._members(index, split)
        if not len(members):
            return None
        if "size" not in info.preprocessing:
            raise UserError(
                "these weights were not trained on images of a known size. Use the data that they were made for."
            )
        if self._cache and folder not in self._caches:
            self._caches[folder] = ImageCache(index, info.preprocessing, self._cache_dir)
        images = Images(index, members, _labels_by_name(index, info), info, self._caches.get(folder))
        if split == "train":
            if empty := sorted(set(index.classes) - set(info.classes or [])):
                log.warning("%s: these folders have no images and are no classes: %s", folder, some(empty))
            images.augmentation = Augmentation(info.preprocessing, *self._augmentation)
            if self._balanced:
                labels = index.labels[members]
                images.sample_weights = 1 / np.bincount(labels)[labels]
        return images


def _labels_by_name(index: ImageIndex, info: DataInfo) -> list[int]:
    """The model's number for each of the folder's classes."""
    known = {name: number for names in (info.classes, info.class_ids) for number, name in enumerate(names or [])}
    synsets = [name for name in index.classes if re.fullmatch(r"n\d{8}", name) and name not in known]
    if len(synsets) == len(info.classes or []) == _IMAGENET_CLASSES:  # their sorted order is the standard one
        known = {name: number for number, name in enumerate(synsets)}
    used = np.unique(index.labels)
    if unknown := [index.classes[label] for label in used if index.classes[label] not in known]:
        raise UserError(
            f"{index.root} has classes that the model was not trained on: {some(unknown)}. "
            f"Its classes are {some(info.classes or [])}; rename or remove the others' folders."
        )
    return [known.get(name, -1) for name in index.classes]


def _are_numbers(values: Any, count: int) -> bool:
    return isinstance(values, list | tuple) and len(values) == count and all(isinstance(v, int | float) for v in values)


def _check_preprocessing(given: dict[str, Any]) -> None:
    for key, value in given.items():
        if key in ("size", "resize"):
            require_int(f"data.{key}", value, 1)
        elif key == "interpolation":
            require(str(value) in RESAMPLING, "data.interpolation", value, f"one of {', '.join(RESAMPLING)}")
        elif value != "estimate":
            usable = _are_numbers(value, 3) and (key == "mean" or min(value) > 0)
            require(usable, f"data.{key}", value, "three numbers, or estimate")


class Images:
    augmentation: Augmentation | None = None
    sample_weights: np.ndarray | None = None

    def __init__(
        self,
        index: ImageIndex,
        members: np.ndarray,
        labels: list[int],
        info: DataInfo,
        cache: ImageCache | None,
    ) -> None:
        self._index, self._members, self._labels, self._cache = index, members, labels, cache
        self._preprocessing = info.preprocessing
        self.finish_on_device = Normalizer(info.preprocessing)

    def __len__(self) -> int:
        return len(self._members)

    def without_augmentation(self) -> None:
        self.augmentation = None

    def sample_name(self, index: int) -> str:
        return self._index.path(self._members[index])

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        number, augmentation = int(self._members[index]), self.augmentation
        if self._cache and augmentation:
            pixels = augmentation.of_pixels(self._cache[number])
        elif self._cache:
            pixels = torch.tensor(centre_crop(self._cache[number], self._preprocessing["size"]))
        elif augmentation:
            image: Image.Image = decode(
                self._index.path(number), len(self._preprocessing["mean"]), augmentation.least_side
            )
            pixels = augmentation.of_image(image)
        else:
            pixels = torch.tensor(read_for_evaluation(self._index.path(number), self._preprocessing))
        return pixels, self._labels[self._index.labels[number]]

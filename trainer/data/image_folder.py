"""Folders of class folders, as ImageNet is laid out."""

import functools
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.schema import require_fraction, require_int
from trainer.data.downloads import cache_folder
from trainer.data.holdout import Holdout, Items, divide
from trainer.data.image.augmentation import Augmentation
from trainer.data.image.cache import ImageCache
from trainer.data.image.dataset import Images
from trainer.data.image.decoder import sides
from trainer.data.image.index import ImageIndex, content_keys, open_index
from trainer.data.image.layout import find_splits
from trainer.data.image.settings import check_augmentation, check_preprocessing, settle_preprocessing
from trainer.data.image.statistics import mean_and_std, value_range
from trainer.errors import UserError, some
from trainer.protocols import DataInfo, Purpose

log = logging.getLogger(__name__)

_IMAGENET_CLASSES = 1000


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
        layout: str = "auto",
        range: Any = None,
        decode: str = "auto",
    ) -> None:
        self._root = Path(root)
        given = {
            "size": size,
            "resize": resize,
            "interpolation": interpolation,
            "mean": mean,
            "std": std,
            "range": range,
        }
        self._given: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        check_preprocessing(self._given, can_estimate=True)
        check_augmentation(crop_scale, flip=flip, trivial_augment=trivial_augment, balanced=balanced, cache=cache)
        require_fraction("data.erase", erase)
        require_fraction("data.val_fraction", val_fraction)
        require_int("data.split_seed", split_seed, 0)
        self._augmentation = (tuple(crop_scale), flip, trivial_augment, erase, decode == "pillow")
        self._balanced, self._val_fraction, self._split_seed, self._cache = (
            balanced,
            val_fraction,
            split_seed,
            cache,
        )
        self._cache_dir, self._folders = cache_folder(cache_dir), find_splits(self._root, layout)
        self._record: tuple[dict[str, Any] | None, str] = None, "start"
        self._indexes: dict[Path, ImageIndex] = {}
        self._caches: dict[Path, ImageCache] = {}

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
        preprocessing = settle_preprocessing(preferred, self._given)
        if preprocessing.get("range") == "by_image":
            del preprocessing["range"]
        elif (
            "range" not in preprocessing
            and self._record[1] == "start"
            and (found := value_range(index, self._members(index, "train")))
        ):
            preprocessing["range"] = found
        if "estimate" in (preprocessing["mean"], preprocessing["std"]):
            estimates = mean_and_std(index, self._members(index, "train"), preprocessing)
            preprocessing.update(
                {key: value for key, value in estimates.items() if not isinstance(self._given.get(key), list)}
            )
        shape = [len(preprocessing["mean"]), *sides(preprocessing["size"])]
        return DataInfo(classes=classes, input_shape=shape, preprocessing=preprocessing)

    @property
    def _holds_out(self) -> bool:
        return "val" not in self._folders and "train" in self._folders and bool(self._val_fraction or self._record[0])

    @functools.cached_property
    def _items(self) -> Items:
        index = self._index(self._folders["train"])
        return Items(str(index.root), index.classes, index.labels, content_keys(index, self._cache_dir))

    @functools.cached_property
    def _holdout(self) -> Holdout:
        return divide(self._items, self._val_fraction, self._split_seed, *self._record)

    def remember(self) -> dict[str, Any] | None:
        return self._holdout.record(self._items) if self._holds_out else None

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        if "val" in record:
            self._record = record, purpose

    def _members(self, index: ImageIndex, split: str) -> np.ndarray:
        if split == "test" or not self._holds_out:
            return np.arange(len(index) * (split != "val" or "val" in self._folders), dtype=np.int32)
        return self._holdout.train if split == "train" else self._holdout.val

    def open(self, split: str, info: DataInfo) -> "Images | None":
        folder = self._folders.get(split) or (self._folders.get("train") if split == "val" else None)
        return self._open(folder, split, info) if folder else None

    def open_whole(self, info: DataInfo) -> "Images | None":
        """Of a folder that has class folders and no splits."""
        if self._folders != {"train": self._root} or (self._record[0] and self._holdout.is_own_data):
            return None
        return self._open(self._root, "val" if self._record[0] else "test", info)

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

"""data=image_folder: a folder of images for each class, as ImageNet is laid out."""

import logging
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.schema import require, require_fraction
from trainer.errors import some
from trainer.images.cache import ImageFiles
from trainer.images.dataset import Images
from trainer.images.index import ImageIndex, content_keys, open_index
from trainer.images.layout import find_splits
from trainer.images.settings import ImageKeys, ImageSettings, are_numbers, describe_images
from trainer.images.statistics import mean_and_std, value_range
from trainer.interfaces.source import BuiltInSource, require_switches
from trainer.protocols import DataInfo, Purpose
from trainer.splits.holdout import ContentHoldout, Items
from trainer.splits.selection import Selection, match_labels

log = logging.getLogger(__name__)


@dataclass
class ImageFolder(ImageKeys, BuiltInSource):
    """The source of data=image_folder. With no folder for validation, it holds out a share of each class."""

    root: str
    _: KW_ONLY
    layout: str = "auto"
    range: Any = None
    trivial_augment: bool = False
    erase: float = 0.0
    balanced: bool = False
    val_fraction: float = 0.2
    split_seed: int = 0

    def __post_init__(self) -> None:
        self._images = ImageSettings(self, can_estimate=True)
        usable = self.range in (None, "by_image") or (are_numbers(self.range, 2) and self.range[0] < self.range[1])
        require(usable, "data.range", self.range, "[black,white] or by_image")
        require_switches(trivial_augment=self.trivial_augment, balanced=self.balanced)
        require_fraction("data.erase", self.erase)
        require_fraction("data.val_fraction", self.val_fraction)
        self._folders = find_splits(Path(self.root), self.layout)
        lacks_val = "train" in self._folders and "val" not in self._folders
        self._holdout = ContentHoldout(self.val_fraction, self.split_seed, lacks_val, self._items)
        self._indexes: dict[Path, ImageIndex] = {}

    def remember(self) -> dict[str, Any] | None:
        return self._holdout.remember()

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        self._holdout.recall(record, purpose)

    def _index(self, folder: Path) -> ImageIndex:
        if folder in self._indexes:
            return self._indexes[folder]
        index = self._indexes[folder] = open_index(folder, self.cache_dir)
        if index.skipped:
            log.warning("%s: skipped %d hidden or other files: %s", folder, len(index.skipped), some(index.skipped))
            log.info("all skipped files:\n%s", "\n".join(index.skipped), extra={"file_only": True})
        return index

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        index = self._index(self._folders.get("train") or next(iter(self._folders.values())))
        preprocessing = self._images.preprocessing(preferred)
        inherited = preprocessing.pop("range", None)  # from the weights that the run starts with
        levels = self.range or inherited
        if not levels and self._holdout.purpose == "start":
            levels = value_range(index, self._holdout.rows("train", len(index)))
        if levels and levels != "by_image":
            preprocessing["range"] = levels
        if "estimate" in (preprocessing["mean"], preprocessing["std"]):
            estimates = mean_and_std(index, self._holdout.rows("train", len(index)), preprocessing)
            preprocessing |= {key: estimates[key] for key in estimates if not isinstance(getattr(self, key), list)}
        return describe_images(index.used_classes(), preprocessing)

    def _items(self) -> Items:
        index = self._index(self._folders["train"])
        return Items(str(index.root), index.classes, index.labels, content_keys(index, self.cache_dir))

    def open(self, split: str, info: DataInfo) -> Images | None:
        folder = self._folders.get("train" if self._holdout.divides(split) else split)
        return self._open(folder, split, info) if folder else None

    def open_whole(self, info: DataInfo) -> Images | None:
        """Open all that was never trained on, if the folder has class folders, no splits, and is not the run's own."""
        root = Path(self.root)
        is_recalled = self._holdout.record is not None
        if self._folders != {"train": root} or (is_recalled and self._holdout.division.is_own_data):
            return None
        return self._open(root, "val" if is_recalled else "test", info)

    def _open(self, folder: Path, split: str, info: DataInfo) -> Images | None:
        index = self._index(folder)
        if not len(rows := self._holdout.rows(split, len(index))):
            return None
        targets = match_labels(index.classes, info, folder, index.used_classes())[index.labels]
        files = ImageFiles((folder,), len(index), index.path, index.fingerprint)
        distortions = {"trivial_augment": self.trivial_augment, "erase": self.erase}
        images = self._images.open(files, Selection(rows, targets, index.path), split, info, **distortions)
        if split == "train":
            if empty := sorted(set(index.classes) - set(info.classes or [])):
                log.warning("%s: these folders have no images, so they are not classes: %s", folder, some(empty))
            if self.balanced:
                labels = index.labels[rows]
                images.sample_weights = 1 / np.bincount(labels)[labels]
        return images

"""The data keys that say how an image becomes an input, which folders, tables and shards share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from trainer.config.schema import require, require_int
from trainer.errors import UserError
from trainer.images.augmentation import Augmentation
from trainer.images.cache import ImageCache, ImageFiles
from trainer.images.dataset import Images
from trainer.images.decoder import RESAMPLING, sides
from trainer.protocols import DataInfo
from trainer.splits.selection import Selection

_IMAGENET = {
    "size": 224,
    "resize": 256,
    "interpolation": "bilinear",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}


@dataclass(kw_only=True)
class ImageSettings:
    size: int | None = None
    resize: int | None = None
    interpolation: str | None = None
    mean: Any = None
    std: Any = None
    crop_scale: Any = (0.08, 1.0)
    flip: bool = True
    decode: str = "auto"
    cache: bool = False
    cache_dir: str | None = None

    can_estimate: ClassVar[bool] = False  # whether `mean` and `std` may be "estimate"

    def __post_init__(self) -> None:
        self._given = {key: value for key in _IMAGENET if (value := getattr(self, key)) is not None}
        for key, value in self._given.items():
            if key in ("size", "resize"):
                require_int(f"data.{key}", value, 1)
            elif key == "interpolation":
                require(str(value) in RESAMPLING, "data.interpolation", value, f"one of {', '.join(RESAMPLING)}")
            elif value != "estimate" or not self.can_estimate:
                usable = are_numbers(value, 3) and (key == "mean" or min(value) > 0)
                require(usable, f"data.{key}", value, "three numbers" + ", or estimate" * self.can_estimate)
        in_order = are_numbers(self.crop_scale, 2) and 0 < self.crop_scale[0] <= self.crop_scale[1] <= 1
        require(in_order, "data.crop_scale", self.crop_scale, "[least,most] with 0 < least <= most <= 1")
        self.require_switches("flip", "cache")
        self._caches: dict[str, ImageCache] = {}

    def require_switches(self, *keys: str) -> None:
        for key in keys:
            require(isinstance(getattr(self, key), bool), f"data.{key}", getattr(self, key), "true or false")

    def preprocessing(self, preferred: Mapping[str, Any]) -> dict[str, Any]:
        """The user's keys override what the model prefers, and ImageNet's usual values fill in the rest."""
        preprocessing: dict[str, Any] = {**_IMAGENET, **preferred}
        if self.size:  # the crop keeps its share of the resized image
            resized, cropped = (min(sides(preprocessing[key])) for key in ("resize", "size"))
            preprocessing["resize"] = round(resized * self.size / cropped)
        preprocessing.update(self._given)
        if self.resize:
            require(self.resize >= max(sides(preprocessing["size"])), "data.resize", self.resize, "at least data.size")
        return preprocessing

    def images(self, files: ImageFiles, selection: Selection, split: str, info: DataInfo, **distortions: Any) -> Images:
        """Open one split. `distortions` are further fields of the training split's Augmentation."""
        if "size" not in info.preprocessing:
            raise UserError(
                "these weights were not trained on images of a known size. Use the data they were made for."
            )
        if (key := ascii(files.origin)) not in self._caches and self.cache:
            self._caches[key] = ImageCache(files, info.preprocessing, self.cache_dir)
        images = Images(selection, files.locate, info.preprocessing, self._caches.get(key))
        if split == "train":
            images.augmentation = Augmentation(info.preprocessing, tuple(self.crop_scale), self.flip, **distortions)
        return images


def describe_images(classes: list[str] | None, preprocessing: dict[str, Any]) -> DataInfo:
    shape = [len(preprocessing["mean"]), *sides(preprocessing["size"])]
    return DataInfo(classes=classes, input_shape=shape, preprocessing=preprocessing)


def are_numbers(values: Any, count: int) -> bool:
    return isinstance(values, list | tuple) and len(values) == count and all(isinstance(v, int | float) for v in values)

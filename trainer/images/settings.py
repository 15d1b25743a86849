"""The data keys that say how an image becomes an input, which folders, tables and shards share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.config.schema import require, require_int
from trainer.errors import UserError
from trainer.images.augmentation import Augmentation
from trainer.images.cache import ImageCache, ImageFiles
from trainer.images.dataset import Images
from trainer.images.decoder import RESAMPLING
from trainer.interfaces.data_info import image_shape, sides
from trainer.interfaces.source import require_switches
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
class ImageKeys:
    """Declares the keys as arguments of a source, which gets all of `data` in one flat call."""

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


class ImageSettings:
    """Checks a source's image keys, and describes and opens its images as they say."""

    def __init__(self, keys: ImageKeys, can_estimate: bool = False) -> None:
        """With `can_estimate`, `mean` and `std` may be "estimate"."""
        self._keys = keys
        self._given = {key: getattr(keys, key) for key in _IMAGENET if getattr(keys, key) is not None}
        self._caches: dict[str, ImageCache] = {}
        for key, value in self._given.items():
            if key in ("size", "resize"):
                require_int(f"data.{key}", value, 1)
            elif key == "interpolation":
                require(str(value) in RESAMPLING, "data.interpolation", value, f"one of {', '.join(RESAMPLING)}")
            elif value != "estimate" or not can_estimate:
                usable = are_numbers(value, 3) and (key == "mean" or min(value) > 0)
                require(usable, f"data.{key}", value, "three numbers, or estimate" if can_estimate else "three numbers")
        in_order = are_numbers(keys.crop_scale, 2) and 0 < keys.crop_scale[0] <= keys.crop_scale[1] <= 1
        require(in_order, "data.crop_scale", keys.crop_scale, "[least,most] with 0 < least <= most <= 1")
        require_switches(flip=keys.flip, cache=keys.cache)

    def preprocessing(self, preferred: Mapping[str, Any]) -> dict[str, Any]:
        """The user's keys override what the model prefers, and ImageNet's usual values fill in the rest."""
        keys = self._keys
        preprocessing: dict[str, Any] = {**_IMAGENET, **preferred}
        if keys.size:  # the crop keeps its share of the resized image
            resized = min(sides(preprocessing["resize"]))
            cropped = min(sides(preprocessing["size"]))
            preprocessing["resize"] = round(resized * keys.size / cropped)
        preprocessing.update(self._given)
        if keys.resize:
            require(keys.resize >= max(sides(preprocessing["size"])), "data.resize", keys.resize, "at least data.size")
        return preprocessing

    def open(self, files: ImageFiles, selection: Selection, split: str, info: DataInfo, **distortions: Any) -> Images:
        """Open one split. `distortions` are further fields of the training split's Augmentation."""
        if "size" not in info.preprocessing:
            raise UserError(
                "these weights were not trained on images of a known size. Use the data they were made for."
            )
        keys = self._keys
        origin = ascii(files.origin)
        if keys.cache and origin not in self._caches:
            self._caches[origin] = ImageCache(files, info.preprocessing, keys.cache_dir)
        images = Images(selection, files.locate, info.preprocessing, self._caches.get(origin))
        if split == "train":
            images.augmentation = Augmentation(info.preprocessing, tuple(keys.crop_scale), keys.flip, **distortions)
        return images


def describe_images(classes: list[str] | None, preprocessing: dict[str, Any]) -> DataInfo:
    return DataInfo(classes=classes, input_shape=image_shape(preprocessing), preprocessing=preprocessing)


def are_numbers(values: Any, count: int) -> bool:
    return isinstance(values, list | tuple) and len(values) == count and all(isinstance(v, int | float) for v in values)

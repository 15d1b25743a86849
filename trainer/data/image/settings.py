"""The data keys that say how an image becomes an input."""

from collections.abc import Mapping
from typing import Any

from trainer.config.schema import require, require_int
from trainer.data.image.decoder import RESAMPLING, sides

_IMAGENET = {
    "size": 224,
    "resize": 256,
    "interpolation": "bilinear",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}


def settle_preprocessing(preferred: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What the user gave goes before what the model prefers."""
    preprocessing = {**_IMAGENET, **preferred}
    if "size" in given:  # the crop keeps its share of the image
        resized, cropped = (min(sides(preprocessing[key])) for key in ("resize", "size"))
        preprocessing["resize"] = round(resized * given["size"] / cropped)
    preprocessing.update(given)
    if "resize" in given:
        covers = given["resize"] >= max(sides(preprocessing["size"]))
        require(covers, "data.resize", given["resize"], "at least data.size")
    return preprocessing


def check_augmentation(crop_scale: Any, **switches: Any) -> None:
    in_order = _are_numbers(crop_scale, 2) and 0 < crop_scale[0] <= crop_scale[1] <= 1
    require(in_order, "data.crop_scale", crop_scale, "[least,most], shares of the area above 0 and up to 1")
    for key, value in switches.items():
        require(isinstance(value, bool), f"data.{key}", value, "true or false")


def _are_numbers(values: Any, count: int) -> bool:
    return isinstance(values, list | tuple) and len(values) == count and all(isinstance(v, int | float) for v in values)


def check_preprocessing(given: dict[str, Any], can_estimate: bool) -> None:
    for key, value in given.items():
        if key in ("size", "resize"):
            require_int(f"data.{key}", value, 1)
        elif key == "interpolation":
            require(str(value) in RESAMPLING, "data.interpolation", value, f"one of {', '.join(RESAMPLING)}")
        elif key == "range":
            usable = value == "by_image" or (_are_numbers(value, 2) and value[0] < value[1])
            require(usable, "data.range", value, "[black,white] or by_image")
        elif value != "estimate" or not can_estimate:
            usable = _are_numbers(value, 3) and (key == "mean" or min(value) > 0)
            require(usable, f"data.{key}", value, "three numbers" + ", or estimate" * can_estimate)

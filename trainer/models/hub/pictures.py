"""Translates the steps of a transformers image processor into a run's `preprocessing`."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from trainer.data.image.decoder import RESAMPLING, centre_crop, resize, to_array

log = logging.getLogger(__name__)

_UNCROPPED_FROM = 384  # ConvNeXt's processor, which ResNets use too, squashes from this size on
_MOST_DIFFERENCE = 0.01  # the mean over all pixels, on a scale from 0 to 1


def preprocessing_of(processor: Any) -> dict[str, Any]:
    steps = processor.to_dict()
    size = dict(steps.get("size") or {})
    crop = dict(steps.get("crop_size") or {}) if steps.get("do_center_crop") else {}
    resized: Any = [size["height"], size["width"]] if size.get("height") else size.get("shortest_edge") or 224
    cropped: Any = [crop["height"], crop["width"]] if crop.get("height") else resized
    squash = isinstance(resized, list)
    if steps.get("crop_pct") and not squash and not crop:
        squash = resized >= _UNCROPPED_FROM
        resized = resized if squash else int(resized / steps["crop_pct"])
    normalizes = steps.get("do_normalize", True)
    preprocessing = {
        "size": cropped,
        "resize": resized,
        "squash": squash,
        "interpolation": next((name for name, way in RESAMPLING.items() if way == steps.get("resample")), "bilinear"),
        "mean": list(steps["image_mean"]) if normalizes else [0.0] * 3,
        "std": list(steps["image_std"]) if normalizes else [1.0] * 3,
    }
    warn_if_different(processor, preprocessing)
    return preprocessing


def warn_if_different(processor: Any, preprocessing: Mapping[str, Any]) -> None:
    blobs = np.random.RandomState(0).randint(256, size=(9, 12, 3), dtype=np.uint8)
    image = Image.fromarray(blobs).resize((640, 480), Image.Resampling.BICUBIC)
    theirs = processor(image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).numpy()
    ours = centre_crop(to_array(resize(image, preprocessing)), preprocessing) / 255
    theirs = theirs * preprocessing["std"] + preprocessing["mean"]
    if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > _MOST_DIFFERENCE:
        log.warning(
            "the model's image processor prepares images differently from this run (%s), so a pipeline will give "
            "different results. Check data.size, data.resize, data.mean and data.std.",
            ", ".join(f"{key} {value}" for key, value in preprocessing.items()),
        )

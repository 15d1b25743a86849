"""Translates between the steps of a transformers image processor and a run's `preprocessing`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from trainer.errors import UserError
from trainer.images.decoder import RESAMPLING, centre_crop, resize, to_array
from trainer.interfaces.data_info import sides

_UNCROPPED_FROM = 384  # ConvNeXt's processor, which ResNets use too, squashes from this size on
_MOST_DIFFERENCE = 0.01  # the mean over all pixels, on a scale from 0 to 1


def preprocessing_of(processor: Any, must_match: bool) -> dict[str, Any]:
    """Return the steps that come closest to the processor's. A head that is used as published needs just those."""
    steps = processor.to_dict()
    size = dict(steps.get("size") or {})
    crop = dict(steps.get("crop_size") or {}) if steps.get("do_center_crop") else {}
    resized: Any = [size["height"], size["width"]] if size.get("height") else size.get("shortest_edge") or 224
    cropped: Any = [crop["height"], crop["width"]] if crop.get("height") else resized
    squash = isinstance(resized, list)
    if steps.get("crop_pct") and not squash and not crop:
        squash = resized >= _UNCROPPED_FROM
        resized = resized if squash else int(resized / steps["crop_pct"])
    stated = {
        "size": cropped,
        "resize": resized,
        "squash": squash,
        "interpolation": next((name for name, way in RESAMPLING.items() if way == steps.get("resample")), "bilinear"),
        "crop_rounding": "down",
        **_normalization(processor, steps),
    }
    if timm := steps.get("data_config"):  # a timm model in a wrapper
        side = timm["input_size"][-1]
        stated |= {"size": side, "resize": int(side / timm["crop_pct"]), "interpolation": timm["interpolation"]}
        del stated["crop_rounding"]
    # Some processors, such as PoolFormer's and LeViT's, enlarge the size that they state.
    factors = () if squash else (1 / (steps.get("crop_pct") or 1), 256 / 224)
    for candidate in (stated, *({**stated, "resize": int(resized * factor)} for factor in factors)):
        if prepares_alike(processor, candidate):
            return candidate
    if must_match:
        raise UserError(
            f"this model's {type(processor).__name__} prepares images in a way that the built-in data cannot, so its "
            "published head would give wrong answers. Train it, or prepare the images yourself with data=custom."
        )
    return stated


def _normalization(processor: Any, steps: dict[str, Any]) -> dict[str, list[float]]:
    """Measure it, since a processor may rescale and normalise more than once."""
    black, white = (_pixels(processor, Image.new("RGB", (64, 64), colour)) for colour in ("black", "white"))
    low, high = (pixels[len(pixels) // 2, pixels.shape[1] // 2].astype(float) for pixels in (black, white))
    std = 1 / (high - low)
    measured = {"mean": (-low * std).tolist(), "std": std.tolist()}
    stated = {key: np.broadcast_to(steps.get(f"image_{key}") or 0.0, 3).tolist() for key in measured}
    return stated if np.allclose([*stated.values()], [*measured.values()], atol=1e-5) else measured


def trial_image() -> Image.Image:
    blobs = np.random.RandomState(0).randint(256, size=(9, 12, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize((640, 480), Image.Resampling.BICUBIC)


def _pixels(processor: Any, image: Image.Image) -> np.ndarray:
    return processor(image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).numpy()


def is_prepared_as(pixels: np.ndarray, preprocessing: Mapping[str, Any]) -> bool:
    """Whether a run would make these normalised pixels, with the channels last, of the trial image."""
    image = trial_image().convert("L" if len(preprocessing["mean"]) == 1 else "RGB")
    ours = centre_crop(to_array(resize(image, preprocessing)), preprocessing) / 255
    if ours.shape != pixels.shape:
        return False
    return bool(np.abs(ours - (pixels * preprocessing["std"] + preprocessing["mean"])).mean() <= _MOST_DIFFERENCE)


def prepares_alike(processor: Any, preprocessing: Mapping[str, Any]) -> bool:
    return is_prepared_as(_pixels(processor, trial_image()), preprocessing)


def processor_for(preprocessing: Mapping[str, Any], published: Any) -> Any:
    """Return the published processor if it prepares images as the run does, and otherwise one that does."""
    import transformers

    if published is not None and prepares_alike(published, preprocessing):
        return published
    resized = preprocessing["resize"]
    has_both_sides = preprocessing.get("squash") or not isinstance(resized, int)
    return transformers.BitImageProcessor(  # it has just the steps of a run
        size=dict(zip(("height", "width"), sides(resized), strict=True))
        if has_both_sides
        else {"shortest_edge": resized},
        crop_size=dict(zip(("height", "width"), sides(preprocessing["size"]), strict=True)),
        resample=RESAMPLING[preprocessing.get("interpolation", "bilinear")],
        image_mean=preprocessing["mean"],
        image_std=preprocessing["std"],
    )

"""Preprocessing that is estimated from a sample of the training images."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.images.decoder import deep_values, read_for_evaluation
from trainer.images.index import ImageIndex
from trainer.protocols import UnreadableSample, report_progress

log = logging.getLogger(__name__)

_IMAGES = 500


def _sample(index: ImageIndex, members: np.ndarray) -> list[str]:
    return [index.path(number) for number in np.random.RandomState(0).permutation(members)[:_IMAGES]]


def mean_and_std(index: ImageIndex, members: np.ndarray, preprocessing: Mapping[str, Any]) -> dict[str, list[float]]:
    moments = []
    for path in _sample(index, members):
        report_progress()
        with suppress(UnreadableSample):
            pixels = read_for_evaluation(path, {**preprocessing, "mean": [0] * 3}).reshape(-1, 3) / 255
            moments.append([pixels.mean(0), np.square(pixels).mean(0)])
    if not moments:
        raise UserError(f"no image in {index.root} can be read. Check the files.")
    mean, square = np.mean(moments, axis=0)
    return {"mean": mean.round(4).tolist(), "std": np.sqrt((square - mean**2).clip(1e-6)).round(4).tolist()}


def value_range(index: ImageIndex, members: np.ndarray) -> list[float] | None:
    """Find one black and one white level for all images of more than 8 bits, so their brightness stays comparable."""
    lowest = 0.0
    highest = 0.0
    whole = True
    seen = 0
    for path in _sample(index, members):
        report_progress()
        if not path.lower().endswith((".jpg", ".jpeg")) and (values := deep_values(path)) is not None and values.size:
            lowest = min(lowest, float(values.min()))
            highest = max(highest, float(values.max()))
            whole = whole and values.dtype.kind != "f"
            seen = seen + 1
    if not seen or highest == lowest:
        return None
    highest = float(2 ** int(highest).bit_length() - 1) if whole else highest  # round up to a whole number of bits
    log.info(
        f"images of more than 8 bits are read with {lowest:g} as black and {highest:g} as white, judging by {seen} "
        "of them. Set data.range=[black,white] to choose other levels."
    )
    return [lowest, highest]

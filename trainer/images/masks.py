"""A segmenter's masks, at the size of the images that they are for."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from trainer.images.decoder import checked_size
from trainer.interfaces.data_inputs import Row
from trainer.storage.files import replacing

# A PNG with a palette holds the class numbers, and shows them in colours. Class 0 is black.
_PALETTE = bytes(number * step % 256 for number in range(256) for step in (151, 67, 223))


def _enlarged(row: Row) -> Image.Image:
    classes = np.asarray(row["mask"])
    mask = Image.fromarray(classes.astype(np.uint8 if classes.max() < 256 else np.uint16))
    return mask.resize(checked_size(row["path"]), Image.Resampling.NEAREST)


def as_lists(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        yield {**row, "mask": np.asarray(_enlarged(row)).tolist()} if "mask" in row else row


def as_files(rows: Iterable[Row], wanted: str, folder: Path) -> Iterator[Row]:
    """Write each mask into `folder`, under its image's name within the input `wanted`, and put its path in the row."""
    root = os.path.expanduser(wanted)
    while not os.path.isdir(root or "."):  # it is a file or a pattern
        root = os.path.dirname(root)
    for row in rows:
        if "mask" not in row:
            yield row
            continue
        path = folder / f"{os.path.relpath(row['path'], root or '.')}.png"
        mask = _enlarged(row)
        if mask.mode == "L":
            mask.putpalette(_PALETTE)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as aside:
            mask.save(aside, "PNG")
        yield {**row, "mask": str(path)}

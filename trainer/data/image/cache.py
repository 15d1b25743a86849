"""Decoded, resized images in one memory-mapped file that a node's ranks and workers share."""

import hashlib
import json
import logging
import math
import os
import shutil
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from trainer.data.downloads import cached_version
from trainer.data.image import index as image_index
from trainer.data.image.decoder import decode, resize, sides, to_array
from trainer.data.image.device_cache import longest_crop
from trainer.data.image.index import ImageIndex
from trainer.errors import UserError
from trainer.protocols import UnreadableSample, report_progress
from trainer.storage.files import open_large, replacing

log = logging.getLogger(__name__)

# The file: pixels, then (offset, height, width) for each image, then the unreadable ones as JSON, then this.
_FOOTER = struct.Struct("<32sQQ")  # the files' fingerprint, where the table starts, where the JSON starts
_TYPICAL_ASPECT = 1.4
_BLOCK_IMAGES = 256


class ImageCache:
    _file: Path

    def __init__(self, index: ImageIndex, preprocessing: Mapping[str, Any], folder: Path) -> None:
        self._channels = len(preprocessing["mean"])
        recipe = [
            str(index.root),
            self._channels,
            *map(preprocessing.get, ("resize", "squash", "interpolation")),
            *((key, preprocessing[key]) for key in ("border", "range") if key in preprocessing),
        ]
        name = f"images-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}"
        self._pixels: np.ndarray | None = None
        fingerprint = image_index.fingerprint(index)
        try:
            with cached_version(folder, name, fingerprint) as self._file:
                if not self._open(fingerprint):
                    self._build(index, preprocessing, fingerprint)
                    self._open(fingerprint)
        except OSError as error:
            raise UserError(
                f"cannot write the image cache in {folder}: {error.strerror}. Name another data.cache_dir."
            ) from None

    def __getitem__(self, number: int) -> np.ndarray:
        if number in self._unreadable:
            raise UnreadableSample(self._unreadable[number])
        if self._pixels is None:
            self._pixels = np.asarray(np.memmap(self._file, np.uint8, "r"))
        offset, height, width = self._table[number].tolist()
        return self._pixels[offset : offset + height * width * self._channels].reshape(height, width, -1)

    def rows_of(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """All pixels, and these images' offsets, heights and widths; None if one of them is unreadable."""
        if np.isin(list(self._unreadable), numbers).any():
            return None
        return np.asarray(np.memmap(self._file, np.uint8, "c")), self._table[numbers]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pixels": None}  # a spawned worker maps the file for itself

    def _open(self, fingerprint: bytes) -> bool:
        with suppress(OSError, ValueError, struct.error):
            content = np.asarray(np.memmap(self._file, np.uint8, "r"))
            found, table_start, notes_start = _FOOTER.unpack(content[-_FOOTER.size :].tobytes())
            if found == fingerprint:
                self._unreadable: dict[int, str] = dict(json.loads(content[notes_start : -_FOOTER.size].tobytes()))
                self._table = np.frombuffer(content[table_start:notes_start], "<i8").reshape(-1, 3)
                self._pixels = content
                return True
        return False

    def _build(self, index: ImageIndex, preprocessing: Mapping[str, Any], fingerprint: bytes) -> None:
        needed = len(index) * math.prod(sides(preprocessing["resize"])) * self._channels * _TYPICAL_ASPECT
        if needed > (free := shutil.disk_usage(self._file.parent).free):
            raise UserError(
                f"the image cache of {index.root} needs about {needed / 1e9:.1f} GB, and {self._file.parent} has "
                f"{free / 1e9:.1f} GB free. Name another data.cache_dir, or set data.cache=false."
            )
        log.info(
            "caching %d images of %s in %s",
            len(index),
            index.root,
            self._file,
            extra={"this_rank_only": True},
        )
        with replacing(self._file, durable=True) as aside, open_large(aside) as file:
            table, unreadable = self._write_pixels(file, index, preprocessing)
            # Room for a window of the device path that begins in the last image's last row.
            file.write(bytes(longest_crop(max(sides(preprocessing["resize"]))) * self._channels))
            table_start = file.tell()
            file.write(table.tobytes())
            notes_start = file.tell()
            file.write(json.dumps(unreadable).encode() + _FOOTER.pack(fingerprint, table_start, notes_start))

    def _write_pixels(
        self, file: BinaryIO, index: ImageIndex, preprocessing: Mapping[str, Any]
    ) -> tuple[np.ndarray, list[tuple[int, str]]]:
        def prepare(number: int) -> np.ndarray | str:
            try:
                return to_array(resize(decode(index.path(number), preprocessing), preprocessing))
            except UnreadableSample as error:
                return str(error)

        table, unreadable = np.zeros((len(index), 3), "<i8"), []
        # Pillow decodes without the GIL, so threads use every core.
        with (
            ThreadPoolExecutor(os.cpu_count()) as pool,
            tqdm(total=len(index), unit="image", disable=None) as bar,
        ):
            for start in range(0, len(index), _BLOCK_IMAGES):
                numbers = range(start, min(start + _BLOCK_IMAGES, len(index)))
                for number, pixels in zip(numbers, pool.map(prepare, numbers), strict=True):
                    if isinstance(pixels, str):
                        unreadable.append((number, pixels))
                    else:
                        table[number] = file.tell(), *pixels.shape[:2]
                        file.write(pixels.tobytes())
                    bar.update()
                    report_progress()
        return table, unreadable

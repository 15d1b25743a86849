"""data.cache: decoded and resized images in one memory-mapped file."""

import logging
import math
import os
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from trainer.errors import UserError
from trainer.formats.media import File
from trainer.images.decoder import decode, resize, to_array
from trainer.images.device_cache import longest_crop
from trainer.interfaces.data_info import sides
from trainer.protocols import UnreadableSample
from trainer.storage.arrays import ArrayWriter, CacheDir, cache_folder, cached_arrays

log = logging.getLogger(__name__)

_TYPICAL_ASPECT = 1.4
_BLOCK_IMAGES = 256


@dataclass
class ImageFiles:
    """All the images of a folder, a table or a set of shards, by number."""

    origin: tuple[Any, ...]  # identifies them; it begins with the path that messages name
    count: int
    locate: Callable[[int], File]
    version: Callable[[], object]  # its result changes when any of the images does


class ImageCache:
    """Gives each image's resized pixels by its number. The first job that needs the file writes it."""

    def __init__(self, files: ImageFiles, preprocessing: Mapping[str, Any], cache_dir: CacheDir) -> None:
        self._channels = len(preprocessing["mean"])
        self._folder = cache_folder(cache_dir)
        name = [
            *files.origin,
            self._channels,
            *map(preprocessing.get, ("resize", "squash", "interpolation")),
            *((key, preprocessing[key]) for key in ("border", "range") if key in preprocessing),
        ]
        try:
            self._arrays = cached_arrays(
                cache_dir,
                name,
                files.version(),
                partial(self._write, files, preprocessing),
                prefix="images",
                required=True,
            )
        except OSError as error:
            raise UserError(
                f"cannot write the image cache in {self._folder}: {error.strerror}. Name another data.cache_dir."
            ) from None
        self.unreadable: dict[int, str] = dict(self._arrays.facts["unreadable"])

    @property
    def pixels(self) -> np.ndarray:
        return self._arrays["pixels"]

    @property
    def table(self) -> np.ndarray:
        """Each image's offset in `pixels`, its height and its width."""
        return self._arrays["table"].reshape(-1, 3)

    def __getitem__(self, number: int) -> np.ndarray:
        if number in self.unreadable:
            raise UnreadableSample(self.unreadable[number])
        offset, height, width = self.table[number].tolist()
        return self.pixels[offset : offset + height * width * self._channels].reshape(height, width, -1)

    def _write(self, files: ImageFiles, preprocessing: Mapping[str, Any], writer: ArrayWriter) -> None:
        needed = files.count * math.prod(sides(preprocessing["resize"])) * self._channels * _TYPICAL_ASPECT
        if needed > (free := shutil.disk_usage(self._folder).free):
            raise UserError(
                f"the image cache of {files.origin[0]} needs about {needed / 1e9:.1f} GB, and {self._folder} has "
                f"{free / 1e9:.1f} GB free. Name another data.cache_dir, or set data.cache=false."
            )
        log.info(f"caching {files.count} images of {files.origin[0]} in {self._folder}", extra={"this_rank_only": True})
        unreadable = writer.facts["unreadable"] = []

        def prepare(number: int) -> np.ndarray:
            try:
                return to_array(resize(decode(files.locate(number), preprocessing), preprocessing))
            except UnreadableSample as error:
                unreadable.append((number, str(error)))
                return np.zeros((0, 0))

        # Pillow releases the GIL while it decodes, so threads use every core.
        with ThreadPoolExecutor(os.cpu_count()) as pool, tqdm(total=files.count, unit="image", disable=None) as bar:
            for start in range(0, files.count, _BLOCK_IMAGES):
                for pixels in pool.map(prepare, range(start, min(start + _BLOCK_IMAGES, files.count))):
                    offset = writer.add("pixels", pixels, np.uint8)
                    writer.add("table", [offset, *pixels.shape[:2]], np.int64)
                    bar.update()
        # Cropping on the device reads windows of a fixed width, which may reach beyond the last image.
        writer.add("pixels", np.zeros(longest_crop(max(sides(preprocessing["resize"]))) * self._channels), np.uint8)

"""The dataset of every source of image files: folders, tables and shards."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.formats.media import File
from trainer.images.augmentation import Augmentation
from trainer.images.cache import ImageCache
from trainer.images.decoder import centre_crop, decode, read_for_evaluation
from trainer.images.device_cache import CachedOnDevice
from trainer.images.device_decoder import EncodedImages
from trainer.images.file_samples import FileSamples
from trainer.images.pixels import Normalizer
from trainer.interfaces.data_info import sides
from trainer.interfaces.split import ImageSplit
from trainer.protocols import Resident
from trainer.splits.selection import Selection


class Images(FileSamples, ImageSplit):
    """A sample is a (height, width, channel) tensor of bytes and its target. It is normalised on the device."""

    augmentation: Augmentation | None = None
    sample_weights: np.ndarray | None = None

    def __init__(
        self,
        selection: Selection,
        locate: Callable[[int], File],
        preprocessing: Mapping[str, Any],
        cache: ImageCache | None,
    ) -> None:
        super().__init__(selection, locate)
        self._preprocessing = preprocessing
        self._cache = cache
        self.shape = (*sides(preprocessing["size"]), len(preprocessing["mean"]))
        self.is_cached = cache is not None
        self.finish_on_device = Normalizer(preprocessing)

    def without_augmentation(self) -> None:
        self.augmentation = None

    @property
    def is_augmented(self) -> bool:
        return self.augmentation is not None

    def why_only_on_cpu(self) -> str | None:
        if (self.augmentation and self.augmentation.trivial_augment) or self.shape[2] != 3:
            return "data.trivial_augment and grey inputs work only on the CPU"
        return None

    def encoded(self) -> EncodedImages:
        return EncodedImages(self)

    def cache_as_tensors(self) -> Resident | None:
        cache = self._cache
        rows = self.selection.rows
        if cache is None or self.augmentation is None or np.isin(list(cache.unreadable), rows).any():
            return None
        targets = self.selection.targets[rows]
        return CachedOnDevice(cache.pixels, cache.table[rows], targets, self.augmentation).as_tensors()

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        augmentation = self.augmentation
        if self._cache and augmentation:
            pixels = augmentation.of_pixels(self._cache[self.row(index)])
        elif self._cache:
            pixels = torch.tensor(centre_crop(self._cache[self.row(index)], self._preprocessing))
        elif augmentation:
            pixels = augmentation.of_image(decode(self.file(index), self._preprocessing, augmentation.least_side))
        else:
            pixels = torch.tensor(read_for_evaluation(self.file(index), self._preprocessing))
        return pixels, self.target(index)

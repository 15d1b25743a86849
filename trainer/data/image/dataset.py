"""A split of image files: each sample as bytes of the model's size, and its label."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainer.data.image.augmentation import Augmentation
from trainer.data.image.cache import ImageCache
from trainer.data.image.decoder import centre_crop, decode, read_for_evaluation, sides
from trainer.data.image.device_cache import CachedOnDevice
from trainer.data.image.index import ImageIndex
from trainer.data.image.pixels import Normalizer
from trainer.protocols import DataInfo, Resident


class Images:
    augmentation: Augmentation | None = None
    sample_weights: np.ndarray | None = None

    def __init__(
        self,
        index: ImageIndex,
        members: np.ndarray,
        labels: list[int],
        info: DataInfo,
        cache: ImageCache | None,
    ) -> None:
        self._index, self._members, self._labels, self._cache = index, members, labels, cache
        self._preprocessing = info.preprocessing
        self.shape = (*sides(info.preprocessing["size"]), len(info.preprocessing["mean"]))
        self.finish_on_device = Normalizer(info.preprocessing)

    def __len__(self) -> int:
        return len(self._members)

    def without_augmentation(self) -> None:
        self.augmentation = None

    def sample_name(self, index: int) -> str:
        return self._index.path(self._members[index])

    def label(self, index: int) -> int:
        return self._labels[self._index.labels[self._members[index]]]

    @property
    def is_cached(self) -> bool:
        return self._cache is not None

    def cache_as_tensors(self) -> Resident | None:
        found = self._cache.rows_of(self._members) if self._cache else None
        if found is None or self.augmentation is None:
            return None
        labels = np.array(self._labels, np.int64)[self._index.labels[self._members]]
        return CachedOnDevice(*found, labels, self.augmentation).as_tensors()

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        number, augmentation = int(self._members[index]), self.augmentation
        if self._cache and augmentation:
            pixels = augmentation.of_pixels(self._cache[number])
        elif self._cache:
            pixels = torch.tensor(centre_crop(self._cache[number], self._preprocessing))
        elif augmentation:
            image: Image.Image = decode(self._index.path(number), self._preprocessing, augmentation.least_side)
            pixels = augmentation.of_image(image)
        else:
            pixels = torch.tensor(read_for_evaluation(self._index.path(number), self._preprocessing))
        return pixels, self.label(index)

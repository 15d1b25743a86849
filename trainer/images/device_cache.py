"""The image cache as tensors on the device, where a whole batch is cropped, resized, mirrored and erased at once."""

import math
import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.images.augmentation import Augmentation, filter_of
from trainer.interfaces.data_info import sides
from trainer.protocols import Resident
from trainer.storage.arrays import read_only_tensor


class CachedOnDevice:
    """Makes a Resident of the cache. The host draws each crop, and the device cuts and resizes it."""

    def __init__(self, pixels: np.ndarray, table: np.ndarray, labels: np.ndarray, augmentation: Augmentation) -> None:
        """`table` has each sample's offset, height and width."""
        self._pixels = pixels
        self._table = table
        self._labels = labels
        self._augmentation = augmentation
        self._channels = len(augmentation.preprocessing["mean"])
        self._window = longest_crop(int(table[:, 1:].min(1).max()))

    def as_tensors(self) -> Resident:
        tensors = [read_only_tensor(self._pixels), torch.from_numpy(self._labels), self._augmentation.fill]
        return Resident(tensors, self._take, self._draw, self._labels_alone)

    def _labels_alone(self, indices: np.ndarray) -> list[Tensor]:
        return [torch.zeros(len(indices), 0), torch.from_numpy(self._labels[indices])]

    def _draw(self, indices: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        drawn = []
        for (offset, height, width), seed in zip(self._table[indices].tolist(), seeds.tolist(), strict=True):
            random.seed(seed)
            top, left, *rest = self._augmentation.draw_crop(height, width)
            start = offset + (top * width + left) * self._channels
            stride = width * self._channels
            drawn.append([start, stride, *rest, *self._augmentation.draw_erased()])
        return np.array(drawn, np.int64).T

    def _take(self, tensors: Sequence[Tensor], indices: Tensor, drawn: Tensor) -> list[Tensor]:
        pixels, labels, fill = tensors
        start, stride, rows, columns, mirrored, *erased = drawn[:, :, None].unbind()
        count = len(indices)
        window = self._window
        preprocessing = self._augmentation.preprocessing
        height, width = sides(preprocessing["size"])
        places = torch.arange(window, device=pixels.device)
        # Every crop is read through a window of the same size. Pixels beyond the crop get a weight of zero.
        cut = pixels.unfold(0, window * self._channels, 1)[start + places.minimum(rows - 1) * stride].float()
        cut = _weights(rows, height, places, filter_of(preprocessing)) @ cut
        across = _weights(columns, width, places, filter_of(preprocessing))
        across = torch.where(mirrored[:, :, None] > 0, across.flip(1), across)
        cut = across @ cut.view(count, height, window, -1).transpose(1, 2).flatten(2)
        images = cut.view(count, width, height, -1).transpose(1, 2).round().clamp_(0, 255).byte()
        if self._augmentation.erase:
            top, left, tall, wide = erased
            down, along = (torch.arange(side, device=pixels.device) for side in (height, width))
            box = ((down >= top) & (down < top + tall))[:, :, None] & ((along >= left) & (along < left + wide))[:, None]
            images = torch.where(box[..., None], fill, images)
        return [images.contiguous(), labels.index_select(0, indices)]


def longest_crop(short_side: int) -> int:
    return math.ceil((short_side + 1) * 4 / 3) + 1


def _weights(lengths: Tensor, size: int, places: Tensor, kind: str) -> Tensor:
    """Return each sample's (size, window) matrix for an antialiased resize, as Pillow and torch define it."""
    scale = (lengths / size)[:, :, None]
    centres = (torch.arange(size, device=places.device)[:, None] + 0.5) * scale
    x = ((places + 0.5 - centres) / scale.clamp(min=1)).abs()
    if kind == "bilinear":
        weights = (1 - x).clamp(min=0)
    else:
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2)
    weights = weights * (places < lengths[:, :, None])
    return weights / weights.sum(2, keepdim=True)

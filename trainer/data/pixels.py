"""Images stay bytes until they reach the device; a small data set stays in memory as one array."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import UserError
from trainer.protocols import DataInfo


class Normalizer:
    """From (batch, height, width, channel) bytes to normalised (batch, channel, height, width) floats."""

    def __init__(self, preprocessing: Mapping[str, Any]) -> None:
        self._mean, self._std = preprocessing["mean"], preprocessing["std"]
        self._on_device: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def __call__(self, batch: Any) -> list[Tensor]:
        images, labels = batch
        if images.device not in self._on_device:
            mean, std = (torch.tensor(values, device=images.device) for values in (self._mean, self._std))
            # Repeated along a row, as a broadcast over three numbers is not vectorised.
            self._on_device[images.device] = (
                (mean * 255).repeat(images.shape[2]),
                (std * 255).repeat(images.shape[2]),
            )
        offset, scale = self._on_device[images.device]
        rows = images.flatten(2).float().sub_(offset).div_(scale)
        return [rows.view(images.shape).permute(0, 3, 1, 2), labels]


def small_images(classes: list[str], side: int, mean: list[float], std: list[float]) -> DataInfo:
    preprocessing = {
        "size": side,
        "resize": side,
        "squash": True,
        "interpolation": "bilinear",
        "mean": mean,
        "std": std,
    }
    return DataInfo(classes=classes, input_shape=[len(mean), side, side], preprocessing=preprocessing)


class InMemoryImages:
    def __init__(self, images: np.ndarray, labels: np.ndarray, info: DataInfo, shift: int = 0) -> None:
        """With `shift`, each image is moved by up to that many pixels and mirrored at random."""
        shape = [images.shape[3], *images.shape[1:3]]
        if info.input_shape != shape:
            raise UserError(
                f"these images have the shape {shape}, and the model takes {info.input_shape}. Use other data."
            )
        self._images, self._labels, self._shift = images, labels.astype(np.int64), shift
        self.finish_on_device = Normalizer(info.preprocessing)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.tensor(self._images[index]), int(self._labels[index])

    def without_augmentation(self) -> None:
        self._shift = 0

    def fetch_batch(self, indices: np.ndarray, seeds: np.ndarray) -> list[Tensor]:
        images = self._images[indices]
        if self._shift:
            images = _shift_and_mirror(images, seeds.astype(np.int64), self._shift)
        return [torch.from_numpy(images), torch.from_numpy(self._labels[indices])]


def _shift_and_mirror(images: np.ndarray, seeds: np.ndarray, shift: int) -> np.ndarray:
    count, height, width, _ = images.shape
    padded = np.pad(images, ((0, 0), (shift, shift), (shift, shift), (0, 0)))
    choices = 2 * shift + 1
    top, left, mirrored = seeds % choices, seeds // choices % choices, seeds // choices**2 % 2
    rows = top[:, None] + np.arange(height)
    columns = left[:, None] + np.where(mirrored[:, None], np.arange(width)[::-1], np.arange(width))
    return padded[np.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]

"""Normalises images once they are on the device, and holds small datasets such as MNIST in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import UserError
from trainer.interfaces.split import BuiltInSplit
from trainer.protocols import DataInfo, Resident, take_rows


class Normalizer:
    """Turns (batch, height, width, channel) bytes into normalised (batch, channel, height, width) floats."""

    def __init__(self, preprocessing: Mapping[str, Any]) -> None:
        self._mean = preprocessing["mean"]
        self._std = preprocessing["std"]
        self._on_device: dict[torch.device, Tensor] = {}

    def __call__(self, batch: Any) -> list[Tensor]:
        images, labels = batch
        if images.device not in self._on_device:
            # Repeat the values along a row, as broadcasting over three numbers is not vectorised.
            both = torch.tensor([self._mean, self._std], device=images.device) * 255
            self._on_device[images.device] = both.repeat(1, images.shape[2])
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


class InMemoryImages(BuiltInSplit):
    """A small dataset whose pixels are one tensor, which may be kept on the device."""

    is_stored = True

    def __init__(self, images: np.ndarray, labels: np.ndarray, info: DataInfo, shift: int = 0) -> None:
        """With `shift`, each image is moved by up to that many pixels and mirrored at random."""
        shape = [images.shape[3], *images.shape[1:3]]
        if info.input_shape != shape:
            raise UserError(
                f"these images have the shape {shape}, and the model takes {info.input_shape}. Use other data."
            )
        self._images = torch.from_numpy(images)
        self._labels = torch.from_numpy(labels.astype(np.int64))
        self._shift = shift
        self.finish_on_device = Normalizer(info.preprocessing)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._images[index].clone(), int(self._labels[index])

    def without_augmentation(self) -> None:
        self._shift = 0

    def as_tensors(self) -> Resident:
        return Resident([self._images, self._labels], self._take)

    def _take(self, tensors: Sequence[Tensor], indices: Tensor, seeds: Tensor) -> list[Tensor]:
        images, labels = take_rows(tensors, indices, seeds)
        return [_shift_and_mirror(images, seeds, self._shift) if self._shift else images, labels]


def _shift_and_mirror(images: Tensor, seeds: Tensor, shift: int) -> Tensor:
    count, height, width, _ = images.shape
    padded = torch.nn.functional.pad(images, (0, 0, shift, shift, shift, shift))
    choices = 2 * shift + 1
    seeds = seeds[:, None]
    top = seeds % choices
    left = seeds // choices % choices
    mirrored = seeds // choices**2 % 2
    samples, down, across = (torch.arange(length, device=images.device) for length in (count, height, width))
    rows = top + down
    columns = left + torch.where(mirrored > 0, width - 1 - across, across)
    return padded[samples[:, None, None], rows[:, :, None], columns[:, None, :]]

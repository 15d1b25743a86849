"""Random changes to one training image. The loader seeds the generators for each sample."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from trainer.data.decoding import RESAMPLING, sides

_CROP_ASPECT, _ERASED_ASPECT, _ERASED_AREA = 4 / 3, 3.3, (0.02, 0.33)


def _random_box(height: int, width: int, area: tuple[float, float], aspect: float) -> tuple[int, int, int, int]:
    """Top, left, height and width; the largest central box of an allowed aspect if ten draws do not fit."""
    for _ in range(10):
        pixels, ratio = height * width * random.uniform(*area), aspect ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(pixels / ratio)), round(math.sqrt(pixels * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            return random.randint(0, height - rows), random.randint(0, width - columns), rows, columns
    rows, columns = min(height, round(width * aspect)), min(width, round(height * aspect))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@dataclass
class Augmentation:
    preprocessing: Mapping[str, Any]
    crop_scale: tuple[float, float]
    flip: bool
    trivial_augment: bool
    erase: float

    @property
    def least_side(self) -> int:
        """How large a decoded image should be for its smallest crop to need no enlarging."""
        return math.ceil(max(sides(self.preprocessing["size"])) / math.sqrt(self.crop_scale[0]))

    def of_image(self, image: Image.Image) -> Tensor:
        top, left, rows, columns = _random_box(image.height, image.width, self.crop_scale, _CROP_ASPECT)
        size, method = sides(self.preprocessing["size"]), RESAMPLING[self.preprocessing["interpolation"]]
        image = image.resize(size[::-1], method, (left, top, left + columns, top + rows))
        if self._mirrors():
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return self._distort(torch.from_numpy(np.array(image).reshape(*size, -1)))

    def of_pixels(self, pixels: np.ndarray) -> Tensor:
        """For the cache's images, with torch's vectorised resizing of bytes."""
        top, left, rows, columns = _random_box(pixels.shape[0], pixels.shape[1], self.crop_scale, _CROP_ASPECT)
        crop = torch.from_numpy(pixels[top : top + rows, left : left + columns].copy())
        mode = "bilinear" if self.preprocessing["interpolation"] in ("bilinear", "nearest") else "bicubic"
        planes = crop.unsqueeze(0).permute(0, 3, 1, 2)
        planes = functional.interpolate(planes, sides(self.preprocessing["size"]), mode=mode, antialias=True)
        if self._mirrors():
            planes = planes.flip(3)
        return self._distort(planes[0].permute(1, 2, 0))

    def _mirrors(self) -> bool:
        return self.flip and random.random() < 0.5

    def _distort(self, pixels: Tensor) -> Tensor:
        if self.trivial_augment:
            from torchvision.transforms import v2

            pixels = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)(pixels.permute(2, 0, 1))
            pixels = pixels.permute(1, 2, 0)
        if self.erase and random.random() < self.erase:
            top, left, rows, columns = _random_box(pixels.shape[0], pixels.shape[1], _ERASED_AREA, _ERASED_ASPECT)
            pixels[top : top + rows, left : left + columns] = torch.tensor(self.preprocessing["mean"]).mul(255).byte()
        return pixels

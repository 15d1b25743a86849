"""Random changes to one training image. The loader seeds the generators for each sample."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from trainer.interfaces.data_info import sides

_CROP_ASPECT = 4 / 3
_ERASED_ASPECT = 3.3
_ERASED_AREA = (0.02, 0.33)


def _random_box(height: int, width: int, area: tuple[float, float], aspect: float) -> tuple[int, int, int, int]:
    """Draw a box's top, left, height and width. If ten draws do not fit, take the largest central box that does."""
    for _ in range(10):
        pixels = height * width * random.uniform(*area)
        ratio = aspect ** random.uniform(-1, 1)
        rows = round(math.sqrt(pixels / ratio))
        columns = round(math.sqrt(pixels * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            return random.randint(0, height - rows), random.randint(0, width - columns), rows, columns
    rows = min(height, round(width * aspect))
    columns = min(width, round(height * aspect))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


class Crop(NamedTuple):
    """A box in an image, in pixels, and whether it is to be mirrored."""

    top: int
    left: int
    rows: int
    columns: int
    mirrored: bool


def resized(planes: Tensor, crop: Crop, preprocessing: Mapping[str, Any]) -> Tensor:
    """Resize and mirror a cropped (channel, row, column) image, and return it as (row, column, channel) bytes."""
    # The CPU has vectorised kernels for bytes, and a GPU has none.
    values = planes.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
    values = values if planes.is_cpu else values.float()
    values = functional.interpolate(values, sides(preprocessing["size"]), mode=filter_of(preprocessing), antialias=True)
    values = values if planes.is_cpu else values.round_().clamp_(0, 255).byte()
    return (values.flip(3) if crop.mirrored else values)[0].permute(1, 2, 0)


def erased(pixels: Tensor, box: tuple[int, int, int, int], fill: Tensor) -> Tensor:
    top, left, rows, columns = box
    if rows:
        pixels[top : top + rows, left : left + columns] = fill
    return pixels


def filter_of(preprocessing: Mapping[str, Any]) -> str:
    return "bilinear" if preprocessing["interpolation"] in ("bilinear", "nearest") else "bicubic"


@dataclass
class Augmentation:
    """The CPU and the GPU both draw the crop first and the erased box second, so a seed means the same on both."""

    preprocessing: Mapping[str, Any]
    crop_scale: tuple[float, float]
    flip: bool
    trivial_augment: bool = False
    erase: float = 0.0

    @property
    def least_side(self) -> int:
        """The side that a decoded image needs so that its smallest crop does not have to be enlarged."""
        return math.ceil(max(sides(self.preprocessing["size"])) / math.sqrt(self.crop_scale[0]))

    @property
    def fill(self) -> Tensor:
        return torch.tensor(self.preprocessing["mean"]).mul(255).byte()

    def draw_crop(self, height: int, width: int) -> Crop:
        return Crop(*_random_box(height, width, self.crop_scale, _CROP_ASPECT), self.flip and random.random() < 0.5)

    def draw_erased(self) -> tuple[int, int, int, int]:
        if self.erase and random.random() < self.erase:
            return _random_box(*sides(self.preprocessing["size"]), _ERASED_AREA, _ERASED_ASPECT)
        return 0, 0, 0, 0

    def of_image(self, image: Image.Image) -> Tensor:
        top, left, rows, columns, _ = crop = self.draw_crop(image.height, image.width)
        cut = np.array(image.crop((left, top, left + columns, top + rows)))
        pixels = torch.from_numpy(cut.reshape(rows, columns, -1))
        return self._distort(resized(pixels.permute(2, 0, 1), crop, self.preprocessing))

    def of_pixels(self, pixels: np.ndarray) -> Tensor:
        top, left, rows, columns, _ = crop = self.draw_crop(*pixels.shape[:2])
        cut = torch.from_numpy(pixels[top : top + rows, left : left + columns].copy())
        return self._distort(resized(cut.permute(2, 0, 1), crop, self.preprocessing))

    def _distort(self, pixels: Tensor) -> Tensor:
        if self.trivial_augment:
            from torchvision.transforms import v2

            pixels = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)(pixels.permute(2, 0, 1))
            pixels = pixels.permute(1, 2, 0)
        return erased(pixels, self.draw_erased(), self.fill) if self.erase else pixels

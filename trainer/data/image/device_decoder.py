"""Training images that workers only read, and the device decodes and crops. On a GPU that is nvJPEG."""

import functools
import importlib
import random
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.image.augmentation import Crop, resized
from trainer.data.image.dataset import Images
from trainer.data.image.decoder import PlainJpeg, decode, read_plain_jpeg, sides, to_array
from trainer.errors import first_line, is_out_of_memory
from trainer.protocols import UnreadableSample

_COMPARED_PHOTOS, _FILES_TRIED = 8, 200
_MOST_MEAN_DIFFERENCE = 3.0  # of 255; decoders differ in how they enlarge the colour planes
_PIXELS_AT_ONCE = 64_000_000
_MOST_SHRINKING = 40  # the GPU's antialiased bicubic resize refuses more than 46 times
# By EXIF orientation: whether rows and columns are swapped, and which of them are then reversed.
_UPRIGHT = {
    2: (False, [2]),
    3: (False, [1, 2]),
    4: (False, [1]),
    5: (True, []),
    6: (True, [2]),
    7: (True, [1, 2]),
    8: (True, [1]),
}


class _Undecodable(Exception):
    pass


class Sample(NamedTuple):
    index: int  # type: ignore[assignment]
    label: int
    length: int  # of its content, which is finished pixels if there is no crop
    crop: Crop | None = None  # in the whole, upright image
    erased: tuple[int, int, int, int] = (0, 0, 0, 0)
    orientation: int = 1
    pixels: int = 0


class Encoded:
    """A batch on its way from a worker. Not a container, so torch's loader neither walks through it nor pins it."""

    def __init__(self, samples: list[tuple[bytes, Sample]]) -> None:
        self.content = torch.frombuffer(bytearray().join(content for content, _ in samples), dtype=torch.uint8)
        self.samples = [sample for _, sample in samples]


@functools.cache
def _decoders() -> list[Any]:
    """TorchCodec's succeeds torchvision's, which is to be removed. Either may be absent, or built without CUDA."""
    found = []
    for module in ("torchcodec.decoders", "torchvision.io"):
        with suppress(Exception):
            found.append(importlib.import_module(module).decode_jpeg)
    return found


def _decode_jpegs(files: list[Tensor], device: torch.device) -> list[Tensor]:
    if device.type == "cuda":
        # nvJPEG writes without waiting for the stream, into freed memory that our queued kernels may still be reading.
        torch.cuda.current_stream(device).synchronize()
    problem = "neither TorchCodec nor torchvision offers a JPEG decoder"
    for decoder in _decoders():
        try:
            return decoder(files, mode="RGB", device=device)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            problem = first_line(error)
    raise _Undecodable(problem)


def _upright(planes: Tensor, orientation: int) -> Tensor:
    swapped, reversed_axes = _UPRIGHT.get(orientation, (False, []))
    planes = planes.transpose(1, 2) if swapped else planes
    return planes.flip(reversed_axes) if reversed_axes else planes


class EncodedImages:
    collate_samples = Encoded

    def __init__(self, images: Images) -> None:
        assert images.augmentation
        self._images, self._augmentation = images, images.augmentation
        self.finish_on_device, self.sample_name = images.finish_on_device, images.sample_name
        self.sample_weights = images.sample_weights

    def __len__(self) -> int:
        return len(self._images)

    def _read_for_device(self, path: str) -> PlainJpeg | None:
        """None for a file that must go the CPU's way."""
        file = read_plain_jpeg(path, self._augmentation.least_side)
        height, width = sides(self._augmentation.preprocessing["size"])
        return (
            file if file and file.reduction * max(file.height / height, file.width / width) <= _MOST_SHRINKING else None
        )

    def __getitem__(self, index: int) -> tuple[bytes, Sample]:
        augmentation, label = self._augmentation, self._images.label(index)
        if (file := self._read_for_device(self.sample_name(index))) is None:
            content = self._images[index][0].numpy().tobytes()
            return content, Sample(index, label, len(content))
        *box, mirrored = augmentation.draw_crop(file.height, file.width)
        crop = Crop._make([*(side * file.reduction for side in box), mirrored])
        pixels = file.height * file.width * file.reduction**2
        return file.content, Sample(
            index, label, len(file.content), crop, augmentation.draw_erased(), file.orientation, pixels
        )

    def difference_from_pillow(self, device: torch.device) -> str | None:
        paths = (
            self.sample_name(index) for index in random.Random(0).sample(range(len(self)), min(len(self), _FILES_TRIED))
        )
        compared = 0
        for path in paths:
            if compared < _COMPARED_PHOTOS and (file := self._read_for_device(path)):
                try:
                    expected = torch.tensor(to_array(decode(path))).permute(2, 0, 1)
                    (planes,) = _decode_jpegs([torch.frombuffer(bytearray(file.content), dtype=torch.uint8)], device)
                    difference = float((_upright(planes, file.orientation).cpu().float() - expected).abs().mean())
                except UnreadableSample:
                    continue
                except Exception as error:
                    return f"its decoder failed ({first_line(error)})"
                if difference > _MOST_MEAN_DIFFERENCE:
                    return f"its pixels of {path} differ from Pillow's by {difference:.1f} of 255"
                compared += 1
        return None if compared else "the images are not JPEG files that the GPU can take"

    def decode_on_device(self, batch: Encoded, device: torch.device) -> tuple[Any, dict[int, str]]:
        files = batch.content.split([sample.length for sample in batch.samples])
        # In groups, as a batch of a camera's photos would take gigabytes.
        groups = np.cumsum([sample.pixels for sample in batch.samples]) // _PIXELS_AT_ONCE
        crops, labels, unreadable = [], [], {}
        fill = self._augmentation.fill.to(device, non_blocking=True)
        for group in np.unique(groups):
            places = np.flatnonzero(groups == group).tolist()
            jpegs = [place for place in places if batch.samples[place].crop]
            try:
                decoded = dict(
                    zip(jpegs, _decode_jpegs([files[place] for place in jpegs], device) if jpegs else [], strict=True)
                )
            except _Undecodable:
                decoded = {}
            for place in places:
                try:
                    crops.append(self._cropped(batch.samples[place], files[place], decoded.get(place), fill))
                    labels.append(batch.samples[place].label)
                except UnreadableSample as error:
                    unreadable[place] = str(error)
        return [torch.stack(crops), torch.tensor(labels)] if crops else None, unreadable

    def _cropped(self, sample: Sample, file: Tensor, planes: Tensor | None, fill: Tensor) -> Tensor:
        if sample.crop is None:
            return file.view(self._images.shape).to(fill.device, non_blocking=True)
        try:
            planes = _upright(_decode_jpegs([file], fill.device)[0] if planes is None else planes, sample.orientation)
        except _Undecodable:
            planes = torch.tensor(to_array(decode(self.sample_name(sample.index)))).permute(2, 0, 1).to(fill.device)
        top, left, rows, columns, _ = sample.crop
        pixels = resized(
            planes[:, top : top + rows, left : left + columns], sample.crop, self._augmentation.preprocessing
        )
        top, left, rows, columns = sample.erased
        if rows:
            pixels[top : top + rows, left : left + columns] = fill
        return pixels

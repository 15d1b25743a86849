"""data.decode=gpu: workers only read the training images, and the device decodes (with nvJPEG) and crops them."""

import functools
import importlib
import random
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from trainer.errors import first_line, is_out_of_memory
from trainer.formats.media import File
from trainer.images.augmentation import Augmentation, Crop, erased, resized
from trainer.images.decoder import PlainJpeg, decode, read_plain_jpeg, to_array
from trainer.images.pixels import Normalizer
from trainer.interfaces.split import EncodedSplit
from trainer.protocols import UnreadableSample
from trainer.splits.selection import Samples, Selection

_COMPARED_PHOTOS = 8
_FILES_TRIED = 200
_MOST_MEAN_DIFFERENCE = 3.0  # of 255; decoders differ in how they enlarge the colour planes
_PIXELS_AT_ONCE = 64_000_000
_MOST_SHRINKING = 40  # the GPU's antialiased bicubic resize refuses more than 46 times
# For each EXIF orientation: whether to swap rows and columns, and which axes to reverse after that.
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
    """What a worker sends along with a file's bytes, so that the device can finish the image."""

    index: int  # type: ignore[assignment]
    length: int  # in bytes: of the JPEG, or of the finished pixels if `crop` is None
    crop: Crop | None = None  # in the whole, upright image
    erased: tuple[int, int, int, int] = (0, 0, 0, 0)
    orientation: int = 1
    pixels: int = 0


class Encoded:
    """A batch of undecoded files. It is not a container, so torch's DataLoader neither looks into it nor pins it."""

    def __init__(self, samples: list[tuple[bytes, Sample]]) -> None:
        self.content = torch.frombuffer(bytearray().join(content for content, _ in samples), dtype=torch.uint8)
        self.samples = [sample for _, sample in samples]


@functools.cache
def _decoders() -> list[Any]:
    """Prefer TorchCodec, as torchvision's decoder is to be removed. Either may be absent or built without CUDA."""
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


def _pillow_planes(path: File) -> Tensor:
    return torch.tensor(to_array(decode(path))).permute(2, 0, 1)


class DecodedImages(Protocol):
    """The images as the CPU prepares them. They stand in for each file that the device cannot decode."""

    selection: Selection
    shape: tuple[int, int, int]
    augmentation: Augmentation | None
    sample_weights: np.ndarray | None
    finish_on_device: Normalizer

    def file(self, index: int) -> File: ...

    def __getitem__(self, index: int) -> tuple[Tensor, Any]: ...


class EncodedImages(Samples, EncodedSplit):
    """A sample is a JPEG's bytes with the crop that was drawn for it."""

    collate_samples = Encoded

    def __init__(self, images: DecodedImages) -> None:
        assert images.augmentation
        super().__init__(images.selection)
        self._images = images
        self._augmentation = images.augmentation
        self.finish_on_device = images.finish_on_device
        self.sample_weights = images.sample_weights

    def _read_for_device(self, path: File) -> PlainJpeg | None:
        """Return None for a file that must be decoded on the CPU."""
        if (file := read_plain_jpeg(path, self._augmentation.least_side)) is None:
            return None
        height, width, _ = self._images.shape
        return file if file.reduction * max(file.height / height, file.width / width) <= _MOST_SHRINKING else None

    def __getitem__(self, index: int) -> tuple[bytes, Sample]:
        if (file := self._read_for_device(self._images.file(index))) is None:
            content = self._images[index][0].numpy().tobytes()
            return content, Sample(index, len(content))
        *box, mirrored = self._augmentation.draw_crop(file.height, file.width)
        crop = Crop._make([*(side * file.reduction for side in box), mirrored])
        hole = self._augmentation.draw_erased()
        pixels = file.height * file.width * file.reduction**2
        return file.content, Sample(
            index, len(file.content), crop, erased=hole, orientation=file.orientation, pixels=pixels
        )

    def difference_from_pillow(self, device: torch.device) -> str | None:
        indices = random.Random(0).sample(range(len(self)), min(len(self), _FILES_TRIED))
        compared = 0
        for path in map(self._images.file, indices):
            if file := self._read_for_device(path):
                try:
                    expected = _pillow_planes(path)
                    (planes,) = _decode_jpegs([torch.frombuffer(bytearray(file.content), dtype=torch.uint8)], device)
                    difference = float((_upright(planes, file.orientation).cpu().float() - expected).abs().mean())
                except UnreadableSample:
                    continue
                except Exception as error:
                    return f"its decoder failed ({first_line(error)})"
                if difference > _MOST_MEAN_DIFFERENCE:
                    return f"its pixels of {path} differ from Pillow's by {difference:.1f} of 255"
                compared += 1
                if compared == _COMPARED_PHOTOS:
                    break
        return None if compared else "the images are not JPEG files that the GPU can decode"

    def decode_on_device(self, batch: Encoded, device: torch.device) -> tuple[Any, dict[int, str]]:
        files = batch.content.split([sample.length for sample in batch.samples])
        # Decode in groups, as a whole batch of camera photos would take gigabytes.
        groups = np.cumsum([sample.pixels for sample in batch.samples]) // _PIXELS_AT_ONCE
        crops = []
        targets = []
        unreadable = {}
        fill = self._augmentation.fill.to(device, non_blocking=True)
        for group in np.unique(groups):
            places = np.flatnonzero(groups == group).tolist()
            jpegs = [place for place in places if batch.samples[place].crop]
            decoded = {}
            with suppress(_Undecodable):  # then `_cropped` tries each file alone
                if jpegs:
                    decoded = dict(zip(jpegs, _decode_jpegs([files[place] for place in jpegs], device), strict=True))
            for place in places:
                try:
                    crops.append(self._cropped(batch.samples[place], files[place], decoded.get(place), fill))
                    targets.append(self.target(batch.samples[place].index))
                except UnreadableSample as error:
                    unreadable[place] = str(error)
        return [torch.stack(crops), default_collate(targets)] if crops else None, unreadable

    def _cropped(self, sample: Sample, file: Tensor, planes: Tensor | None, fill: Tensor) -> Tensor:
        if sample.crop is None:
            return file.view(self._images.shape).to(fill.device, non_blocking=True)
        try:
            planes = _upright(_decode_jpegs([file], fill.device)[0] if planes is None else planes, sample.orientation)
        except _Undecodable:
            planes = _pillow_planes(self._images.file(sample.index)).to(fill.device)
        top, left, rows, columns, _ = sample.crop
        cut = planes[:, top : top + rows, left : left + columns]
        return erased(resized(cut, sample.crop, self._augmentation.preprocessing), sample.erased, fill)

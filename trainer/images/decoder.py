"""Decodes any image file to upright 8-bit pixels, and resizes and crops them for evaluation."""

import functools
import io
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from trainer.formats.media import File, FileBytes
from trainer.interfaces.data_info import sides
from trainer.protocols import UnreadableSample

MOST_PIXELS = 100_000_000
_MOST_PIXELS_ON_A_GPU = 16_000_000
# Longer strips are cut, as enlarging their short side could take any amount of memory.
_MOST_ASPECT = 10
# Pillow recognises these formats but cannot decode them itself. For EPS it would run Ghostscript.
_NOT_IMAGES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}

RESAMPLING = {name: Image.Resampling[name.upper()] for name in ("nearest", "bilinear", "bicubic", "lanczos")}


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return sorted((name for name in Image.ID if name not in _NOT_IMAGES), key=lambda name: name not in ("JPEG", "PNG"))


@functools.cache
def _extensions() -> set[str]:
    # A photo that Pillow cannot read without a plug-in should be reported as such, not taken for a stray file.
    return {".heic", ".heif"} | {ending for ending, name in Image.registered_extensions().items() if name in _formats()}


def has_image_extension(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _extensions()


def is_image(entry: os.DirEntry[str]) -> bool:
    """A file with an image's extension counts without being opened. Any other file is judged by its content."""
    if has_image_extension(entry.name):
        return entry.is_symlink() or entry.is_file()
    return has_image_content(entry.path)


def has_image_content(path: str) -> bool:
    try:
        if not os.path.isfile(path):
            return False
        with _reading(path) as file, Image.open(file, formats=_formats()):
            return True
    except UnreadableSample as error:
        return isinstance(error.__cause__, Image.DecompressionBombError)


@contextmanager
def _reading(path: File) -> Iterator[BinaryIO]:
    """Open the file, and turn any failure to read or decode it into an UnreadableSample."""
    try:
        file = io.BytesIO(path.content) if isinstance(path, FileBytes) else open(path, "rb")  # noqa: SIM115
        with file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # odd EXIF data is common and harmless
            yield file
    except Image.DecompressionBombError as error:
        raise UnreadableSample(f"{path}: it has more than the limit of {MOST_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableSample(f"{path}: it is not an image that Pillow can read") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UnreadableSample(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def decode(
    path: File, preprocessing: Mapping[str, Any] = MappingProxyType({}), least_side: int | None = None
) -> Image.Image:
    """Like `decode_whole`, but a long strip loses its ends, unless `preprocessing` has `whole`."""
    image = decode_whole(path, preprocessing, least_side)
    longest = _MOST_ASPECT * min(image.size)
    if max(image.size) > longest and not preprocessing.get("whole"):
        width = min(image.width, longest)
        height = min(image.height, longest)
        left = round((image.width - width) / 2)
        top = round((image.height - height) / 2)
        image = image.crop((left, top, left + width, top + height))
    return image


def decode_whole(
    path: File, preprocessing: Mapping[str, Any] = MappingProxyType({}), least_side: int | None = None
) -> Image.Image:
    """With `least_side`, a large JPEG is decoded at a fraction of its size, which is much faster."""
    with _reading(path) as file:
        image: Image.Image = Image.open(file, formats=_formats())
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        if least_side:
            image.draft(None, (least_side, least_side))
        image.load()
        with suppress(Exception):  # damaged EXIF data leaves the pixels usable
            ImageOps.exif_transpose(image, in_place=True)
        image = _to_bytes(image, preprocessing.get("range"))
        mode = "L" if len(preprocessing.get("mean", ())) == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    return image


def checked_size(path: File) -> tuple[int, int]:
    """Return the width and the height that `decode_whole` would give, after a quick decoding to find any damage."""
    small = decode_whole(path, least_side=1)
    with _reading(path) as file:
        short, long = sorted(Image.open(file, formats=_formats()).size)
    return (long, short) if small.width > small.height else (short, long)


class PlainJpeg(NamedTuple):
    """A JPEG file that the GPU can decode, with what its header says."""

    content: bytes
    orientation: int  # from EXIF; the caller applies it
    height: int  # after turning it upright and dividing by `reduction`, as `decode` would
    width: int
    reduction: int


def read_plain_jpeg(path: File, least_side: int) -> PlainJpeg | None:
    """Read a JPEG without decoding it. Return None if the GPU's decoder might read it differently from `decode`."""
    with suppress(UnreadableSample), _reading(path) as file:
        image = Image.open(file, formats=["JPEG"])
        width, height = image.size
        usual_shape = width * height <= _MOST_PIXELS_ON_A_GPU and max(image.size) <= _MOST_ASPECT * min(image.size)
        usual_colours = image.mode in ("RGB", "L") and image.info.get("adobe_transform") != 0
        if image.format == "JPEG" and usual_shape and usual_colours:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            image.draft(None, (least_side, least_side))
            file.seek(0)
            if (content := file.read()).rstrip(b"\0").endswith(b"\xff\xd9"):
                if orientation != 1:  # TorchCodec would apply it and torchvision would not, so hide it from both
                    content = content.replace(b"Exif\0\0", b"None\0\0")
                upright = image.size if orientation in (5, 6, 7, 8) else image.size[::-1]
                return PlainJpeg(content, orientation, *upright, round(width / image.width))
    return None


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def deep_values(path: str) -> np.ndarray | None:
    """Return the finite values of an image with more than 8 bits, and None for any other."""
    with suppress(UnreadableSample), _reading(path) as file, Image.open(file, formats=_formats()) as image:
        if _is_deep(image) and image.width * image.height <= MOST_PIXELS:
            values = np.asarray(image)
            return values[np.isfinite(values)]
    return None


def _to_bytes(image: Image.Image, value_range: list[float] | None) -> Image.Image:
    if _is_deep(image):  # convert() would cut everything above 255 to white
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        tops = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
        low, high = value_range or (0, next((top for top in tops if values.max() <= top), values.max()))
        return Image.fromarray(((values.clip(low, high) - low) * (255 / (high - low))).round().astype(np.uint8))
    if image.has_transparency_data:
        # Transparent pixels become white, whatever colour they hold.
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def resize(image: Image.Image, preprocessing: Mapping[str, Any]) -> Image.Image:
    """Scale the image to cover `resize`, or with `border` to fit into it. Sizes are rounded as in torchvision."""
    height, width = sides(preprocessing["resize"])
    short = min(image.size)
    if preprocessing.get("squash"):
        size = width, height
    elif height == width and not preprocessing.get("border"):
        size = width * image.width // short, height * image.height // short
    else:
        ratio = (max if preprocessing.get("border") else min)(image.height / height, image.width / width)
        size = round(image.width / ratio), round(image.height / ratio)
    return image.resize(size, RESAMPLING[preprocessing["interpolation"]])


def centre_crop(pixels: np.ndarray, preprocessing: Mapping[str, Any]) -> np.ndarray:
    """An image that is too small is padded with black, or with the mean colour if `border` is set.

    An odd margin is halved as in torchvision, or with `crop_rounding: down` as in transformers.
    """
    height, width = sides(preprocessing["size"])
    rounds_down = preprocessing.get("crop_rounding") == "down"
    rows = max(height - pixels.shape[0], 0)
    columns = max(width - pixels.shape[1], 0)
    if rows or columns:
        fill = [round(255 * value) if preprocessing.get("border") else 0 for value in preprocessing["mean"]]
        padded = np.full((pixels.shape[0] + rows, pixels.shape[1] + columns, len(fill)), fill, np.uint8)
        top = (rows + rounds_down) // 2
        left = (columns + rounds_down) // 2
        padded[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        pixels = padded
    rounded: Any = math.floor if rounds_down else round
    top = rounded((pixels.shape[0] - height) / 2)
    left = rounded((pixels.shape[1] - width) / 2)
    return pixels[top : top + height, left : left + width]


def to_array(image: Image.Image) -> np.ndarray:
    return np.asarray(image).reshape(image.height, image.width, -1)


def read_for_evaluation(path: File, preprocessing: Mapping[str, Any]) -> np.ndarray:
    return centre_crop(to_array(resize(decode(path, preprocessing), preprocessing)), preprocessing)

"""Pictures for people: sheets of inputs, and a confusion matrix."""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from trainer.errors import UserError

MOST_IMAGES = 32
_COLUMNS = 8
_TILE = 144
_LINE = 15
_MARGIN = 6
_MOST_CLASSES = 25
_CELL = 38
_LABEL = 150


@functools.cache
def _font() -> Any:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 12)  # has far more scripts than Pillow's own
    except OSError:
        return ImageFont.load_default(12)


def _fit(text: str, width: int) -> str:
    text = "".join(letter if letter.isprintable() else "?" for letter in text[:100])
    while len(text) > 4 and _font().getlength(text) > width:
        text = text[:-4] + "..."
    return text


def images_in(batch: Any, preprocessing: Mapping[str, Any]) -> list[Image.Image]:
    """The batch's inputs as the model sees them; none if they are not pictures."""
    if not isinstance(batch, Mapping | list | tuple):
        return []
    values = batch.values() if isinstance(batch, Mapping) else batch
    images = next((v for v in values if isinstance(v, Tensor) and v.ndim == 4 and v.shape[1] in (1, 3)), None)
    if images is None:
        return []
    images = images[:MOST_IMAGES].detach().float().cpu().nan_to_num()
    if "mean" in preprocessing:
        mean, std = (torch.tensor(preprocessing[key]).view(-1, 1, 1) for key in ("mean", "std"))
        images = images * std + mean
    else:
        images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
    pixels = images.mul(255).round().clamp(0, 255).byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous()
    return [Image.fromarray(image.numpy()) for image in pixels]


def as_picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    is_list = isinstance(image, list | tuple) and bool(image) and hasattr(image[0], "shape")
    planes = (torch.stack(list(map(torch.as_tensor, image))) if is_list else torch.as_tensor(image)).detach().cpu()
    if planes.ndim in (3, 4) and planes.shape[-3] not in (1, 3) and planes.shape[-1] in (1, 3):
        planes = planes.movedim(-1, -3)
    if planes.ndim == 3 and len(planes) not in (1, 3):  # a batch of grey images
        planes = planes[:, None]
    if not (planes.ndim == 2 or (planes.ndim in (3, 4) and planes.shape[-3] in (1, 3))):
        raise UserError(f"log_image got the shape {list(planes.shape)}. Give it images with 1 or 3 channels.")
    if planes.ndim == 4:
        from torchvision.utils import make_grid

        planes = make_grid(planes, nrow=math.isqrt(len(planes) - 1) + 1)
    planes = planes.float().nan_to_num().mul(255).round().clamp(0, 255) if planes.is_floating_point() else planes
    return Image.fromarray(planes.byte().expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())


def sheet(images: list[Image.Image], captions: list[list[str]] | None = None) -> Image.Image:
    columns = min(len(images), _COLUMNS)
    width = _TILE + _MARGIN
    height = _TILE + _MARGIN + (_LINE * len(captions[0]) + _MARGIN if captions else 0)
    page = Image.new("RGB", (columns * width + _MARGIN, math.ceil(len(images) / columns) * height + _MARGIN), "white")
    for number, image in enumerate(images):
        left = _MARGIN + number % columns * width
        top = _MARGIN + number // columns * height
        method = Image.Resampling.NEAREST if image.width < _TILE / 2 else Image.Resampling.BICUBIC
        page.paste(image.resize((_TILE, _TILE), method), (left, top))
        for line, text in enumerate(captions[number] if captions else []):
            ImageDraw.Draw(page).text((left, top + _TILE + 2 + line * _LINE), _fit(text, _TILE), "black", _font())
    return page


def confusion(counts: Counter[tuple[int, int]], names: list[str]) -> Image.Image:
    """Draw the confusion matrix. With many classes, only the most confused ones are shown."""
    seen = sorted({number for pair in counts for number in pair})
    pairs = sorted(counts, key=lambda pair: (pair[0] == pair[1], -counts[pair], pair))
    shown = sorted(list(dict.fromkeys(number for pair in pairs for number in pair))[:_MOST_CLASSES])
    totals: Counter[int] = Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    title = "rows: true class; columns: predicted class"
    title += f" (the {len(shown)} most confused of {len(seen)})" if len(shown) < len(seen) else ""
    side = _LABEL + len(shown) * _CELL + _MARGIN
    page = Image.new("RGB", (max(side, int(_font().getlength(title)) + 2 * _MARGIN), side + 2 * _LINE), "white")
    draw = ImageDraw.Draw(page)
    draw.text((_MARGIN, side + _MARGIN), title, "black", _font())
    for row, true in enumerate(shown):
        middle = _LABEL + row * _CELL + _CELL // 2
        name = _fit(names[true], _LABEL - 2 * _MARGIN)
        draw.text((_LABEL - _MARGIN, middle), name, "black", _font(), "rm")
        heading = Image.new("RGB", (_LABEL, _CELL), "white")
        ImageDraw.Draw(heading).text((_MARGIN, _CELL // 2), name, "black", _font(), "lm")
        page.paste(heading.rotate(90, expand=True), (middle - _CELL // 2, 0))
        for column, predicted in enumerate(shown):
            count = counts[true, predicted]
            strength = math.sqrt(count / totals[true]) if count else 0.0
            ink = (30, 100, 180) if true == predicted else (200, 50, 30)
            left = _LABEL + column * _CELL
            top = _LABEL + row * _CELL
            colour = tuple(round(255 + (part - 255) * strength) for part in ink)
            draw.rectangle((left, top, left + _CELL, top + _CELL), colour, "lightgrey")
            if count:
                draw.text(
                    (left + _CELL // 2, middle), str(count), "white" if strength > 0.6 else "black", _font(), "mm"
                )
    return page

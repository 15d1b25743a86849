"""The plot of a range test: the loss over the learning rate."""

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

_SIZE = (800, 480)
_LEFT, _TOP, _RIGHT, _BOTTOM = 80, 40, 770, 420
_ROOM_ABOVE = 0.6  # of the loss's fall; the blow-up would otherwise flatten all before it
_LINES = 5


def rate_plot(
    rates: Sequence[float], losses: Sequence[float], smoothed: Sequence[float], suggestion: float | None
) -> Image.Image:
    first = math.floor(math.log10(min(rates[0], suggestion or math.inf)))
    last = math.ceil(math.log10(rates[-1]))
    low = min(losses)
    start = max(losses[: len(losses) // 4 + 1])
    high = start + (_ROOM_ABOVE * (start - low) or 1)

    def place(rate: float, loss: float) -> tuple[float, float]:
        across = (math.log10(rate) - first) / (last - first)
        up = (min(loss, high) - low) / (high - low)
        return _LEFT + across * (_RIGHT - _LEFT), _BOTTOM - up * (_BOTTOM - _TOP)

    picture = Image.new("RGB", _SIZE, "white")
    draw = ImageDraw.Draw(picture)
    font = ImageFont.load_default(14)
    for power in range(first, last + 1):
        x, _ = place(10.0**power, low)
        draw.line([(x, _TOP), (x, _BOTTOM)], "gainsboro")
        draw.text((x, _BOTTOM + 8), f"1e{power}", "black", font, anchor="mt")
    for number in range(_LINES):
        loss = low + (high - low) * number / (_LINES - 1)
        _, y = place(rates[0], loss)
        draw.line([(_LEFT, y), (_RIGHT, y)], "gainsboro")
        draw.text((_LEFT - 8, y), f"{loss:.3g}", "black", font, anchor="rm")
    for values, colour, width in ((losses, "lightsteelblue", 1), (smoothed, "navy", 3)):
        points = [place(rate, loss) for rate, loss in zip(rates, values, strict=True) if math.isfinite(loss)]
        draw.line(points, colour, width)
    if suggestion:
        x, _ = place(suggestion, low)
        draw.line([(x, _TOP), (x, _BOTTOM)], "firebrick", 2)
        draw.text((x, _TOP - 6), f"suggested: {suggestion:g}", "firebrick", font, anchor="mb")
    draw.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 32), "optimizer.lr", "black", font, anchor="mt")
    draw.text((_LEFT - 8, _TOP - 14), "loss", "black", font, anchor="rb")
    return picture

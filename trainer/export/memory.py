"""Gives an exported model its values in float32, without holding them in memory."""

import itertools
import mmap
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from trainer import deferred
from trainer.models.hub.deferring import defer_weights
from trainer.models.hub.learned import fold_in
from trainer.models.hub.quantization import as_quantized
from trainer.protocols import report_progress


def widen(model: Any, folder: Path) -> None:
    """Make the model a plain one in float32 that computes the same. Its placeholders get a file in `folder`.

    Merged into bfloat16 weights, most of a short fine-tune would be rounded away.
    """
    rooms = _rooms([parameter for parameter in model.parameters() if deferred.is_placeholder(parameter)], folder)
    for parameter, values in as_quantized(model):
        deferred.defer(parameter, values)
        deferred.fill(parameter, rooms.get(parameter))
    for parameter, room in rooms.items():
        deferred.fill(parameter, room)
        report_progress()
    fold_in(model.float())


def opened_wide(maker: Any, source: Path, scratch: Path, **options: Any) -> Any:
    """Load a model with its library's `from_pretrained`, in float32."""
    model = maker.from_pretrained(source, dtype="auto", use_kernels=False, **options)
    if model.dtype != torch.float32:
        defer_weights(model, set(), torch.float32, torch.get_rng_state())
        widen(model, scratch)
    return model


def _rooms(parameters: list[Any], folder: Path) -> dict[Any, torch.Tensor]:
    """Return a tensor for each parameter, in a temporary file, whose pages the kernel can drop."""
    if not parameters:
        return {}
    sizes = [parameter.numel() for parameter in parameters]
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, 4 * sum(sizes))  # or a full disk would end the process with SIGBUS
        content = mmap.mmap(file.fileno(), 0)
    rooms = {}
    for parameter, size, end in zip(parameters, sizes, itertools.accumulate(sizes), strict=True):
        # Views of one tensor would pass for tied weights.
        room = torch.frombuffer(content, dtype=torch.float32, count=size, offset=4 * (end - size))
        rooms[parameter] = room.view(parameter.shape)
    return rooms

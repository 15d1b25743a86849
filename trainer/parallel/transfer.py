"""Sends nested tensors to other ranks one tensor at a time, since an object collective would copy it whole."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.parallel.sealing import seal, unseal
from trainer.parallel.world import World

T = TypeVar("T")


def broadcast(value: T, is_wanted: bool, world: World) -> T:
    """Return rank 0's value on the ranks that want it, and their own on the others."""
    skeleton, tensors = _take_apart(value, world) if world.rank == 0 else (b"", [])
    skeleton, forms = world.on_first(lambda: (skeleton, _forms(tensors)))
    received = []
    for number, (shape, dtype) in enumerate(forms):
        tensor = tensors[number].cpu().contiguous() if world.rank == 0 else torch.empty(shape, dtype=dtype)
        _move(dist.broadcast, tensor, 0, world)
        if is_wanted:
            received.append(tensor)
    return unseal(skeleton, world.key, received.__getitem__) if is_wanted else value


def gather(value: T, world: World) -> list[T]:
    """Return every rank's value on rank 0, and an empty list on the others."""
    skeleton, tensors = _take_apart(value, world)
    values = [value] if world.rank == 0 else []
    for source, (theirs, forms) in list(enumerate(world.gather_object((skeleton, _forms(tensors)))))[1:]:
        received = [torch.empty(shape, dtype=dtype) for shape, dtype in forms]
        for tensor in received:
            _move(dist.recv, tensor, source, world)
        values.append(unseal(theirs, world.key, received.__getitem__))
    if world.rank:
        for tensor in tensors:
            _move(dist.send, tensor.cpu().contiguous(), 0, world)
    world.count_collectives_from_here()  # torch counts sends too, and the watchdog compares the ranks' counts
    return values


def _move(call: Callable[..., Any], tensor: Tensor, peer: int, world: World) -> None:
    with world.heartbeat.flag("waiting"):
        call(tensor.detach().view(-1).view(torch.uint8), peer, world.host_group)


def _forms(tensors: list[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _take_apart(value: Any, world: World) -> tuple[bytes, list[Tensor]]:
    numbers: dict[Tensor, int] = {}

    def number_of(item: Any) -> int | None:
        is_plain = isinstance(item, Tensor) and item.layout == torch.strided and not item.is_quantized
        return numbers.setdefault(item, len(numbers)) if is_plain and item.numel() else None

    return seal(value, world.key, number_of), list(numbers)

"""Parameters that have a shape and take no memory, so that a model can be built without holding its weights.

Such a placeholder may know where its values are, usually in a file that is mapped into memory.
"""

import hashlib
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from trainer.protocols import report_progress


def _hollow(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def is_placeholder(parameter: Any) -> bool:
    return hasattr(parameter, "deferred_values")


def defer(parameter: Any, values: Tensor | None, dtype: torch.dtype | None = None) -> None:
    """Turn the parameter into a placeholder for `values`, which are None if a checkpoint is still to bring them."""
    parameter.data = _hollow(parameter.shape, dtype or parameter.dtype)
    parameter.deferred_values = values


def values_of(parameter: Any) -> Tensor:
    """Return the parameter's values, and leave a placeholder as it is."""
    return parameter.deferred_values.to(parameter.dtype) if is_placeholder(parameter) else parameter.detach()


def take_values(parameter: Any) -> Tensor | None:
    """Return where a placeholder's values are. The caller must give it memory, as it is no placeholder any more."""
    return vars(parameter).pop("deferred_values")


def fill(parameter: Any, room: Tensor | None = None) -> None:
    """Give a placeholder its values, in `room` or in memory of its own."""
    if is_placeholder(parameter):
        room = torch.empty(parameter.shape, dtype=parameter.dtype) if room is None else room
        parameter.data = room.copy_(values_of(parameter))
        take_values(parameter)


class Ranks(Protocol):
    """The processes that share the work on a model's weights, so that none has to read them all."""

    rank: int
    size: int

    def all_gather_object(self, mine: Any) -> list[Any]: ...

    def broadcast(self, tensors: Iterable[Tensor], source: int) -> None: ...


def fingerprint(tensors: Iterable[Any], ranks: Ranks | None = None) -> str:
    """Hash weights or their placeholders. Names and order are left out, as releases of transformers change them."""
    by_size = sorted(tensors, key=Tensor.numel)
    digests = []
    for tensor in by_size[ranks.rank :: ranks.size] if ranks else by_size:
        digests.append(hashlib.sha256(values_of(tensor).cpu().reshape(-1).view(torch.uint8).numpy().data).digest())
        report_progress()
    if ranks:
        digests = [digest for share in ranks.all_gather_object(digests) for digest in share]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()

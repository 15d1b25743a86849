"""Refuses the uses of a sharded weight that torch would answer with a wrong number."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer import compat
from trainer.errors import UserError
from trainer.own_code import code_of

Slot = tuple[nn.Module, str, nn.Parameter]  # a module, a name in it, and the sharded parameter of that name


@contextmanager
def no_partial_numbers() -> Iterator[None]:
    """torch turns the sum or the norm of a DTensor into a number without adding up the ranks' shares."""
    from torch.distributed.tensor import DTensor

    def guarded(name: str) -> Any:
        def convert(tensor: Any) -> Any:
            if any(placement.is_partial() for placement in tensor.placements):
                raise UserError(
                    "a number was taken from a sharded weight, and would cover only this rank's rows. In a hook, "
                    "call .full_tensor() first, on all ranks, or pass the tensor to log_scalar."
                )
            return getattr(Tensor, name)(tensor)

        return convert

    names = [name for name in ("item", "__float__", "__int__", "__bool__") if name not in vars(DTensor)]
    for name in names:
        setattr(DTensor, name, guarded(name))
    try:
        yield
    finally:
        for name in names:
            delattr(DTensor, name)


def refuse_direct_gradient(name: str, _gradient: Tensor) -> None:
    raise UserError(
        f"the loss uses {name} outside a call of its block, where the ranks' gradients would not be added up. Compute "
        "that term in the block's forward; for an L2 penalty, use optimizer.weight_decay."
    )


def _checksum(weight: Tensor) -> int:
    return int(weight.detach().contiguous().view(torch.int16).sum())


class WriteWatch:
    """A gathered weight is a copy, so a change to it is lost when its unit returns."""

    def __init__(self, unit: nn.Module, slots: list[Slot]) -> None:
        self._slots = slots
        self._before: list[Any] = []
        # torch does not count a write through .data. Only the values show it, and reading them makes the host wait.
        forwards = [code for code in code_of(unit.modules()) if code.co_name != "__init__"]
        self._compares_values = any("data" in code.co_names for code in forwards)

    def _read(self) -> list[Any]:
        weights = [getattr(module, name) for module, name, _ in self._slots]
        if self._compares_values:
            return [(compat.writes_so_far(weight), _checksum(weight)) for weight in weights]
        return [compat.writes_so_far(weight) for weight in weights]

    def begin(self, *_: Any) -> None:
        self._before = self._read()

    def end(self, *_: Any) -> None:
        for (module, name, _parameter), before, after in zip(self._slots, self._before, self._read(), strict=True):
            if before != after:
                kind = type(module).__name__.removeprefix("FSDP")
                raise UserError(
                    f"the {name} of a {kind} is changed in the forward pass, as max_norm does, and a sharded model "
                    "would lose that. Make the change in a hook's after_step."
                )

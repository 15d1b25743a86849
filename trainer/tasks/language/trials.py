"""Compares two ways of computing the same, on inputs that draw from no generator of the run's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer.compat import tree_leaves


class Draw:
    """Makes the same random tensors each time, and on every rank."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, spread: float = 1.0) -> Tensor:
        values = spread * torch.randn(shape, generator=self._generator, device="cpu")
        return values.to(self._device, self._dtype).requires_grad_()

    def constant(self, values: list[float]) -> Tensor:
        return torch.tensor(values, device=self._device, dtype=self._dtype)


@torch.enable_grad()
def difference(fast: Callable[..., Any], plain: Callable[..., Any], inputs: list[Tensor]) -> float:
    """Return the largest relative error in any output or gradient. `plain` gets the inputs in float32."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        expected = _with_gradients(plain, [each.float() for each in inputs])
    found = _with_gradients(fast, inputs)
    return max(relative_error(*pair) for pair in zip(found, expected, strict=True))


def relative_error(found: Tensor, expected: Tensor) -> float:
    error = (found.float() - expected.float()).norm() / expected.float().norm()
    return float(error.nan_to_num(nan=torch.inf))


def _with_gradients(function: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    leaves = [each.detach().requires_grad_(each.requires_grad) for each in inputs]
    outputs = tree_leaves(function(*(leaf.clone() for leaf in leaves)))  # a kernel may overwrite its inputs
    values = [output.detach().clone() for output in outputs]
    draw = Draw(inputs[0].device, torch.float32)
    total: Any = sum((output.float() * draw(*output.shape).detach().flip(-1)).sum() for output in outputs)
    return [*values, *torch.autograd.grad(total, [leaf for leaf in leaves if leaf.requires_grad])]

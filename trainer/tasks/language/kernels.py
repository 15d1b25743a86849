"""The elementwise steps of a decoder block, each as a formula and as one of Liger's kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Kernels(NamedTuple):
    """One way to compute each step. All take the arguments of the formulas below."""

    norm: Callable[[Tensor, Tensor, float, float], Tensor]
    rope: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    swiglu: Callable[[Tensor, Tensor], Tensor]
    geglu: Callable[[Tensor, Tensor], Tensor]
    needs_gpu: bool = False


def _norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    wide = hidden.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * (offset + weight.float())).to(hidden.dtype)


def _rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def turned(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return (heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(heads.dtype)

    return turned(query), turned(key)


FORMULAS = Kernels(
    _norm,
    _rope,
    lambda gate, up: functional.silu(gate) * up,
    lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
)


def liger() -> Kernels:
    """Raises ImportError if liger-kernel is missing."""
    from liger_kernel import ops

    def norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        # "gemma" keeps float32 until the end. The gradient may be the residual's too, and so must not be overwritten.
        return ops.LigerRMSNormFunction.apply(hidden, weight, eps, offset, "gemma", False)

    gates = ops.LigerSiLUMulFunction.apply, ops.LigerGELUMulFunction.apply
    return Kernels(norm, ops.LigerRopeFunction.apply, *gates, needs_gpu=True)

"""A layer under spectral_norm keeps two vectors that belong to its matrix, so an averaged matrix needs its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

_ITERATIONS = 100


@dataclass
class SpectralNorm:
    """One layer's matrix, and its estimates of that matrix's first singular vectors."""

    weight: nn.Parameter
    left: Tensor
    right: Tensor
    dim: int

    @torch.no_grad()
    def vectors_of(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the vectors for other values of the matrix."""
        matrix = weight.movedim(self.dim, 0).flatten(1)
        left = self.left.to(matrix.dtype)
        for _ in range(_ITERATIONS):
            right = normalize(matrix.H @ left, dim=0)
            left = normalize(matrix @ right, dim=0)
        return left, right


def spectral_norms(model: nn.Module) -> Iterator[SpectralNorm]:
    """Find the layers of torch's parametrization, and of its older hook."""
    module: Any
    for module in model.modules():
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            buffers = dict(module[0].named_buffers(recurse=False))
            if {"_u", "_v"} <= buffers.keys():
                yield SpectralNorm(module.original, buffers["_u"], buffers["_v"], module[0].dim)  # type: ignore[arg-type]
        for name, weight in module.named_parameters(recurse=False):
            stem = name.removesuffix("_orig")
            if stem != name and hasattr(module, f"{stem}_u"):
                left = getattr(module, f"{stem}_u")
                is_transposed = getattr(module, "transposed", False)
                dim = 1 if is_transposed else weight.shape.index(len(left))
                yield SpectralNorm(weight, left, getattr(module, f"{stem}_v"), dim)

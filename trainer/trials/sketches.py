"""Stands for a tensor by 64 sums of its entries, with random signs. Two models' gradients would not fit side by side.

The sums are linear, so the distance of two sketches tells that of their tensors, and the sketches of shards add up.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_SIDE = 8
# Of the whole gradient's norm. A gradient that is zero but for rounding, as a key's bias has, is measured by this.
_FLOOR = 0.01

Sketches = dict[str, np.ndarray]  # by the parameters' names


class Sketcher:
    """Gives the same signs on every rank and in every trial."""

    def __init__(self) -> None:
        self._signs: dict[tuple[int, int], Tensor] = {}

    def __call__(self, rows: Tensor, first_row: int = 0, all_rows: int | None = None) -> Tensor:
        """`rows` may be a shard, which begins at `first_row` of `all_rows`."""
        rows = torch.atleast_1d(torch.view_as_real(rows) if rows.is_complex() else rows)
        matrix = rows.reshape(len(rows), math.prod(rows.shape[1:])).float()
        left = self._signs_of(all_rows or len(matrix), 0, matrix.device)[first_row : first_row + len(matrix)]
        return left.T @ (matrix @ self._signs_of(matrix.shape[1], 1, matrix.device))

    def _signs_of(self, count: int, side: int, device: torch.device) -> Tensor:
        if (count, side) not in self._signs:
            bits = np.random.default_rng([count, side]).integers(2, size=(count, _SIDE), dtype=np.int8)
            self._signs[count, side] = torch.from_numpy(2 * bits - 1).float().to(device)
        return self._signs[count, side]


class Distance(NamedTuple):
    """How far two sets of tensors are apart, as a share of their size."""

    largest: float
    by_name: dict[str, float]

    def first_beyond(self, tolerance: float) -> str | None:
        return next((name for name, value in self.by_name.items() if not value <= tolerance), None)


def distance(expected: Sketches, found: Sketches) -> Distance:
    whole = math.sqrt(sum(np.square(sketch, dtype=float).sum() for sketch in expected.values()))
    by_name = {}
    for name in {**expected, **found}:
        wanted = np.asarray(expected.get(name, 0), float)
        difference = float(np.linalg.norm(found.get(name, 0) - wanted))
        by_name[name] = relative(difference, float(np.linalg.norm(wanted)) + _FLOOR * whole)
    return Distance(max(by_name.values(), default=0.0), by_name)


def relative(difference: float, size: float) -> float:
    if not difference:
        return 0.0
    return difference / size if size and math.isfinite(difference) else math.inf

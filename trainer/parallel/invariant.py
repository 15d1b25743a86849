"""The strategy of train.invariant, which gives the same bits on any number of ranks.

It rounds each micro-batch's gradient to a fixed grid and adds integers, whose sum does not depend on their order.
"""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.parallel.buffers import Buffers, Snapshot
from trainer.parallel.strategy import ModelWithLoss, Strategy
from trainer.parallel.world import World

_GRID = 2.0**40
_STATS_GRID = 2.0**24
_PIECE = 1 << 16  # on a CPU, converting in pieces keeps the temporaries in the cache


class InvariantStrategy(Strategy):
    """Adds up the micro-batches' gradients in a way that does not depend on which rank had them."""

    def __init__(self, replica: ModelWithLoss, modules: nn.Module, most_micro_batches: int, world: World) -> None:
        super().__init__(replica, world)
        self._parameters = [*replica.trained, replica.stats]
        self._buffers = Buffers(modules)
        sizes = [_in_memory_order(parameter).numel() for parameter in self._parameters]
        # The last entries count each parameter's uses, and the micro-batches that the grid could not hold.
        self._totals = torch.zeros(sum(sizes) + len(sizes) + 1, dtype=torch.int64, device=world.device)
        *self._parts, self._uses, self._overflows = self._totals.split([*sizes, len(sizes), 1])
        self._limit = 2.0**62 / (most_micro_batches + 1)
        self._after_first: Snapshot = []

    def reset(self) -> None:
        self._totals.zero_()

    def _grid(self, parameter: Tensor, loss_scale: Tensor | None) -> Tensor | float:
        if parameter is self.replica.stats:
            return _STATS_GRID
        return _GRID if loss_scale is None else _GRID / loss_scale

    def accumulate(self, number: int, count: int, buffers_before: Snapshot, loss_scale: Tensor | None) -> None:
        extremes = []
        if self.replica.may_skip_parameters:
            self._uses += torch.tensor([p.grad is not None for p in self._parameters], device=self.world.device)
        for parameter, part in zip(self._parameters, self._parts, strict=True):
            if parameter.grad is None or not parameter.numel():
                continue
            values = _in_memory_order(parameter.grad)
            values = values if values.element_size() >= 4 else values.float()
            piece_size = len(values) if self.world.on_gpu else _PIECE
            for piece, total in zip(values.split(piece_size), part.split(piece_size), strict=True):
                extremes += piece.mul_(self._grid(parameter, loss_scale)).round_().aminmax()
                if parameter is self.replica.stats:
                    piece.nan_to_num_(0.0, 0.0, 0.0)  # the requests beside a NaN loss must still count
                total += piece.to(torch.int64)
            parameter.grad = None
        self._overflows += ~(torch.stack(extremes).abs().max() < self._limit)
        # Every micro-batch starts from the same buffers, and those that the step's first one leaves are kept.
        self._after_first = self._after_first if number else self._buffers.snapshot()
        self._buffers.restore(buffers_before if number < count - 1 else self._after_first)

    def reduce(self, loss_scale: Tensor | None) -> None:
        self.world.all_reduce(self._totals)
        uses = self._uses.tolist() if self.replica.may_skip_parameters else [1] * len(self._parts)
        for parameter, part, is_used in zip(self._parameters, self._parts, uses, strict=True):
            if not is_used:  # with no gradient it gets no momentum and no decay
                continue
            total = torch.empty_like(parameter, dtype=torch.promote_types(parameter.dtype, torch.float32))
            _in_memory_order(total).copy_(part).div_(self._grid(parameter, loss_scale))
            parameter.grad = total.to(parameter.dtype)
        # After an overflow the step is skipped, like any other whose loss is not finite.
        loss: Any = self.stats().loss
        loss.masked_fill_(self._overflows[0] > 0, torch.nan)
        self.reset()
        self.world.broadcast(self._buffers.tensors())


def _in_memory_order(tensor: Tensor) -> Tensor:
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat

"""A language model's output layer fused with its cross-entropy, which together are most of its work.

Autograd would make four passes over a float32 table of tokens by words. Here one softmax gives both the loss
and the gradient, a block of tokens at a time.
"""

from typing import Any

import torch
from torch import Tensor

from trainer.protocols import IGNORED_LABEL

_BLOCK_ENTRIES = 1 << 24
_LEAST_PROBABILITY = 1e-37


class DecoderLoss(torch.autograd.Function):
    """The summed cross-entropy of linear(features, weight, bias), computed in `dtype`."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        counted = (targets != IGNORED_LABEL).unsqueeze(1)
        columns = targets.clamp(min=0)
        # The bias is one more column, so that the matrix products yield its gradient too.
        inputs = torch.cat([features.to(dtype), torch.ones_like(counted, dtype=dtype)], dim=1)
        table = weight.new_empty((len(weight), inputs.shape[1]), dtype=dtype)
        table[:, :-1] = weight
        table[:, -1] = bias
        rows = max(1, _BLOCK_ENTRIES // len(weight))
        chosen = []
        feature_gradients = []
        table_gradient = None
        for block, column, mask in zip(inputs.split(rows), columns.split(rows), counted.split(rows), strict=True):
            errors = block @ table.T
            torch.softmax(errors, dim=1, out=errors)
            # Use indexing, as scatter_ would copy a bf16 table to float32 and back.
            places = torch.arange(len(block), device=block.device), column
            chosen.append(errors[places])
            errors[places] = chosen[-1] - 1
            feature_gradients.append((errors @ table)[:, :-1] * mask)
            part = errors.T @ (block * mask)
            table_gradient = part if table_gradient is None else table_gradient.to(weight.dtype).add_(part)
        ctx.save_for_backward(torch.cat(feature_gradients), table_gradient)
        ctx.dtypes = features.dtype, weight.dtype
        return -(torch.cat(chosen).to(weight.dtype).clamp(min=_LEAST_PROBABILITY).log() * counted[:, 0]).sum()

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        features, table = ctx.saved_tensors
        feature_type, weight_type = ctx.dtypes
        weight = table[:, :-1].to(weight_type, memory_format=torch.contiguous_format, copy=True).mul_(loss_grad)
        return features.to(feature_type) * loss_grad, weight, table[:, -1].to(weight_type) * loss_grad, None, None

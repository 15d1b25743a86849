"""The log-probability of each target under an output layer, without a table of all logits.

torch's `linear_cross_entropy` does not serve. It returns each token's loss in the weights' 16 bits, which is too coarse
for DPO and for exact scores, and it goes through the tokens, so it adds to the weight's whole gradient for each chunk.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

BLOCK_ENTRIES = 1 << 24  # 64 MB of float32 logits
LEAST_WIDTH = 4096  # the backward pass reads and writes the whole gradient of the hidden states for each part
_TILE = 256  # cuBLAS is fastest on whole tiles
_ALIGNMENT = 8  # and uses tensor cores fully only on aligned rows


class Transform(NamedTuple):
    """What a model does to its head's output: it may scale it, and then cap it softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def at(self, temperature: float) -> "Transform":
        """Return the transform that also divides the logits by a temperature."""
        return Transform(self.scale / temperature, self.cap and self.cap / temperature)


class Scored(NamedTuple):
    """Each field has an entry for each target."""

    log_probabilities: Tensor
    is_likeliest: Tensor


def scored_by(logits: Tensor, targets: Tensor) -> Scored:
    return Scored(-functional.cross_entropy(logits, targets, reduction="none"), logits.argmax(1) == targets)


def log_probabilities(
    head: Any, forward: Callable[[Tensor], Tensor], size: int, transform: Transform, hidden: Tensor, targets: Tensor
) -> Scored:
    """`forward` is the head's own, and gives `size` logits for each row of `hidden`."""
    direct = functools.partial(_direct, forward, transform)
    if len(hidden) * size <= BLOCK_ENTRIES:
        return direct(hidden, targets)
    if type(head).forward is nn.Linear.forward:
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
        return Scored(*_ByVocabulary.apply(hidden.to(dtype), head.weight, head.bias, targets, transform))
    rows = max(BLOCK_ENTRIES // size, 1)  # a head with adapters is called as it is, and again in the backward pass
    blocks = zip(hidden.split(rows), targets.split(rows), strict=True)
    parts = [checkpoint(direct, *block, use_reentrant=False) for block in blocks]
    return Scored(*map(torch.cat, zip(*parts, strict=True)))


def _direct(forward: Callable[[Tensor], Tensor], transform: Transform, hidden: Tensor, targets: Tensor) -> Scored:
    return scored_by(transform(forward(hidden)), targets)


def _blocks(hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: Transform) -> Iterator[Any]:
    """Yield the slice, the weights and the logits of each part of the vocabulary."""
    width = max(BLOCK_ENTRIES // max(hidden.shape) // _TILE * _TILE, LEAST_WIDTH)
    aligned = len(weight) - len(weight) % _ALIGNMENT  # GPT-2's one odd row must not slow a whole part
    for start, stop in itertools.pairwise(sorted({*range(0, aligned, width), aligned, len(weight)})):
        part = slice(start, stop)
        rows = weight[part].to(hidden.dtype)
        offsets = None if bias is None else bias[part].to(rows.dtype)
        yield part, rows, transform(functional.linear(hidden, rows, offsets))


def _within(targets: Tensor, part: slice, width: int) -> tuple[Tensor, Tensor]:
    columns = (targets - part.start)[:, None]
    return columns.clamp(0, width - 1), (columns >= 0) & (columns < width)


class _ByVocabulary(torch.autograd.Function):
    """Going through the vocabulary, and not through the tokens, writes each row of the weight's gradient only once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: Any) -> Any:
        chosen = hidden.new_zeros((len(hidden), 1), dtype=torch.float32)
        totals = []
        peaks = []
        are_peaks = []  # whether the target is the likeliest token of each part
        for part, rows, logits in _blocks(hidden, weight, bias, transform):
            columns, is_here = _within(targets, part, len(rows))
            chosen = torch.where(is_here, logits.gather(1, columns), chosen)
            highest, place = logits.max(1, keepdim=True)
            peaks.append(highest)
            are_peaks.append(place == (targets - part.start)[:, None])
            totals.append(logits.sub_(highest).exp_().sum(1, keepdim=True).log_() + highest)
        total = torch.cat(totals, 1).logsumexp(1, keepdim=True)
        ctx.save_for_backward(hidden, weight, bias, targets, total)
        ctx.transform = transform
        is_likeliest = torch.cat(are_peaks, 1).gather(1, torch.cat(peaks, 1).argmax(1, keepdim=True))[:, 0]
        ctx.mark_non_differentiable(is_likeliest)
        return chosen[:, 0] - total[:, 0], is_likeliest  # not a view, of which FSDP would warn

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Any) -> Any:  # type: ignore[override]
        hidden, weight, bias, targets, total = ctx.saved_tensors
        scale, cap = ctx.transform
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_weight, of_bias = (
            torch.empty_like(each) if is_needed else None
            for each, is_needed in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
        )
        for part, rows, logits in _blocks(hidden, weight, bias, ctx.transform):
            columns, is_here = _within(targets, part, len(rows))
            slope = None if cap is None else 1 - (logits / cap).square_()
            errors = logits.sub_(total).exp_().scatter_add_(1, columns, -is_here.float())
            errors = errors.mul_(gradient[:, None] * -scale)
            errors = (errors if slope is None else errors.mul_(slope)).to(hidden.dtype)
            of_hidden += errors @ rows
            if of_weight is not None:
                of_weight[part] = errors.T @ hidden
            if of_bias is not None:
                of_bias[part] = errors.sum(0, dtype=torch.float32)
        return of_hidden.to(hidden.dtype), of_weight, of_bias, None, None

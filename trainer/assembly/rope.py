"""Keeps a sample's result from depending on the length of its micro-batch, where its RoPE goes by a length."""

import itertools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from trainer.compat import forward_replaced


def rotate_each_sample(model: nn.Module, undo: ExitStack) -> None:
    """LongRoPE and dynamic RoPE choose their frequencies by the batch's longest sample. Let each choose its own."""
    for parent in model.modules():
        for rotary in parent.children():
            if threshold := _threshold(rotary):
                each = _ForEachSample(rotary.forward, threshold)
                undo.enter_context(parent.register_forward_pre_hook(each.note_mask, with_kwargs=True))
                undo.enter_context(forward_replaced(rotary, each))


def _threshold(rotary: Any) -> int | None:
    """Return the length up to which a rotary embedding has fixed frequencies, or None if it always has."""
    kinds = getattr(rotary, "rope_type", None)
    if not kinds or not hasattr(rotary, "config"):
        return None
    settings = rotary.config.rope_parameters
    lengths = []
    for own in [settings] if isinstance(kinds, str) else [settings[layer_type] for layer_type in kinds]:
        if own.get("rope_type") == "longrope":
            lengths.append(own["original_max_position_embeddings"])
        elif "dynamic" in own.get("rope_type", ""):
            lengths.append(rotary.config.max_position_embeddings)
    return min(lengths, default=None)


class _ForEachSample:
    def __init__(self, forward: Any, threshold: int) -> None:
        self._forward = forward
        self._threshold = threshold
        self._mask: Any = None

    def note_mask(self, _module: nn.Module, _arguments: Any, keywords: dict[str, Any]) -> None:
        self._mask = keywords.get("attention_mask")

    @torch.compiler.disable
    def __call__(self, hidden: Tensor, position_ids: Tensor, *arguments: Any, **keywords: Any) -> Any:
        mask = self._mask if isinstance(self._mask, Tensor) and self._mask.ndim == 2 else None
        width = position_ids.shape[-1]
        if position_ids.ndim != 2 or max(width, 0 if mask is None else mask.shape[1]) < self._threshold:
            return self._forward(hidden, position_ids, *arguments, **keywords)
        positions = position_ids.expand(len(hidden), -1)
        # In generation, the mask also covers the tokens that are in the cache.
        real = positions if mask is None else positions * mask[:, -width:]
        rows = []
        for row, starts in zip(real, (positions == 0).tolist(), strict=True):
            bounds = [place for place, is_start in enumerate(starts) if is_start or not place]
            parts = []
            for start, stop in itertools.pairwise([*bounds, width]):
                # Dynamic RoPE keeps the frequencies of its longest sample until it sees a short one.
                self._forward(hidden, row.new_zeros(1, 1), *arguments, **keywords)
                parts.append(self._forward(hidden, row[None, start:stop], *arguments, **keywords))
            rows.append([torch.cat(tables, 1) for tables in zip(*parts, strict=True)])
        return tuple(torch.cat(tables) for tables in zip(*rows, strict=True))

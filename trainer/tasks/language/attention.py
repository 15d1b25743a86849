"""Attention over a packed row, in which each sequence sees only itself.

transformers would build a mask over the whole row, at a cost that is quadratic in its length. Here sequences of like
length form a bucket, which is padded for the attention alone and takes one call of torch's causal kernel.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

_NAME = "ddp_trainer_sdpa"
_SHORTEST_SHARE = 0.75  # of the longest sequence in its bucket


class Buckets(NamedTuple):
    shapes: list[tuple[int, int]]  # each bucket's number of sequences, and its width
    spread: Tensor  # for each place in the buckets, the token of the row that goes there
    collect: Tensor  # for each token of the row, its place in the buckets

    @classmethod
    def of(cls, lengths: Tensor) -> "Buckets":
        sizes, starts, groups = lengths.tolist(), lengths.cumsum(0) - lengths, list[list[int]]()
        for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
            if groups and sizes[number] >= _SHORTEST_SHARE * sizes[groups[-1][0]]:
                groups[-1].append(number)
            else:
                groups.append([number])
        spread, is_real = [], []
        for group in groups:  # padding repeats the last token, and causal attention keeps it from the real ones
            steps, own = torch.arange(sizes[group[0]], device=lengths.device), lengths[group, None]
            spread.append((starts[group, None] + steps.minimum(own - 1)).flatten())
            is_real.append((steps < own).flatten())
        tokens, places = torch.cat(spread), torch.cat(is_real).nonzero()[:, 0]
        shapes = [(len(group), sizes[group[0]]) for group in groups]
        return cls(shapes, tokens, torch.empty_like(places).index_copy_(0, tokens[places], places))


class _Masks:
    """It reaches the blocks in place of the mask, so a block that is recomputed gets it again."""

    def __init__(self, buckets: Buckets, masks: list[Tensor | None]) -> None:
        self.buckets, self.masks = buckets, masks


_current: list[Buckets] = []


@contextmanager
def in_buckets(buckets: Buckets | None) -> Iterator[None]:
    _current[:] = [] if buckets is None else [buckets]
    try:
        yield
    finally:
        _current.clear()


def _mask(**arguments: Any) -> Any:
    from transformers.masking_utils import sdpa_mask

    if not _current:
        return sdpa_mask(**arguments)
    # This is None for plain causal attention, and a band for a sequence that is longer than a sliding window.
    alone = {**arguments, "batch_size": 1, "attention_mask": None}
    masks = [sdpa_mask(**alone | {"q_length": width, "kv_length": width}) for _, width in _current[0].shapes]
    return _Masks(_current[0], masks)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if not isinstance(attention_mask, _Masks):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    shapes, spread, collect = attention_mask.buckets
    sizes = [count * width for count, width in shapes]
    inputs = (each.squeeze(0).transpose(0, 1).index_select(0, spread).split(sizes) for each in (query, key, value))
    outputs = []
    for shape, mask, *parts in zip(shapes, attention_mask.masks, *inputs, strict=True):
        padded = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        outputs.append(sdpa_attention_forward(module, *padded, mask, **options)[0].flatten(0, 1))
    return torch.cat(outputs).index_select(0, collect)[None], None


def use_buckets(model: Any, undo: ExitStack) -> bool:
    """Have the model's attention honour `in_buckets`. Return False if it does not use transformers' SDPA function."""
    import transformers

    config = model.config.get_text_config()
    if config._attn_implementation != "sdpa" or not getattr(model, "_supports_attention_backend", False):
        return False
    transformers.AttentionInterface.register(_NAME, _attend)
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    undo.callback(setattr, config, "_attn_implementation", "sdpa")
    config._attn_implementation = _NAME
    return True

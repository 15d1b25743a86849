"""Attention over a packed row, in which each sequence sees only itself.

transformers would build a mask over the whole row, at a cost that is quadratic in its length. On a GPU, one call of
torch's `varlen_attn` serves all sequences. Elsewhere, sequences of like length form a bucket, which is padded for the
attention alone and takes one call of torch's causal kernel.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trainer import compat
from trainer.compat.transformers import attention_of, is_transformers_model, set_attention

_NAME = "ddp_trainer_sdpa"
_VARLEN_NAME = "ddp_trainer_varlen"
_SHORTEST_SHARE = 0.75  # of the longest sequence in its bucket
_WIDEST_HEAD = 256  # that the flash kernel takes
UNLIMITED = -1  # a window that reaches back to the sequence's start


class Buckets(NamedTuple):
    """Where the sequences of a packed row are. It is made on the host, so that no kernel has to search for them."""

    shapes: list[tuple[int, int]]  # each bucket's number of sequences, and its width
    spread: Tensor  # for each place in the buckets, the token of the row that goes there
    collect: Tensor  # for each token of the row, its place in the buckets
    bounds: Tensor  # where each sequence starts, and where the last one ends
    # If sequences share tokens of the row, the fields above describe them laid end to end in full, and these link them.
    sources: Tensor | None = None  # for each token of the full sequences, its place in the row
    owners: Tensor | None = None  # for each token of the row, its first place in the full sequences

    @classmethod
    def of(cls, lengths: Tensor) -> "Buckets":
        sizes = lengths.tolist()
        starts = lengths.cumsum(0) - lengths
        groups: list[list[int]] = []
        for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
            if groups and sizes[number] >= _SHORTEST_SHARE * sizes[groups[-1][0]]:
                groups[-1].append(number)
            else:
                groups.append([number])
        spread = []
        is_real = []
        for group in groups:  # padding repeats the last token, and causal attention keeps it from the real ones
            steps = torch.arange(sizes[group[0]], device=lengths.device)
            own = lengths[group, None]
            spread.append((starts[group, None] + steps.minimum(own - 1)).flatten())
            is_real.append((steps < own).flatten())
        tokens = torch.cat(spread)
        places = torch.cat(is_real).nonzero()[:, 0]
        shapes = [(len(group), sizes[group[0]]) for group in groups]
        collect = torch.empty_like(places).index_copy_(0, tokens[places], places)
        return cls(shapes, tokens, collect, bounds_of(lengths))


def bounds_of(lengths: Tensor) -> Tensor:
    return functional.pad(lengths.cumsum(0), (1, 0)).int()


class _Masks:
    """It reaches the blocks in place of the mask, so a block that is recomputed gets it again."""

    def __init__(self, buckets: Buckets, arguments: dict[str, Any], allows_varlen: bool) -> None:
        self.buckets = buckets
        self.longest = buckets.shapes[0][1]
        self._arguments = arguments
        # transformers forbids the skip for any mask that is more than causal or a sliding window.
        self.allows_varlen = allows_varlen and arguments.get("allow_is_causal_skip", True)
        self.window = arguments["local_size"] - 1 if arguments.get("local_size") else UNLIMITED

    @functools.cached_property
    def of_buckets(self) -> list[Tensor | None]:
        """None for plain causal attention, and a band for a sequence that is longer than a sliding window."""
        from transformers.masking_utils import sdpa_mask

        alone = {**self._arguments, "batch_size": 1, "attention_mask": None}
        return [sdpa_mask(**alone | {"q_length": width, "kv_length": width}) for _, width in self.buckets.shapes]


_current: ContextVar[Buckets | None] = ContextVar("buckets", default=None)


@contextmanager
def in_buckets(buckets: Buckets | None) -> Iterator[None]:
    token = _current.set(buckets)
    try:
        yield
    finally:
        _current.reset(token)


def _mask(allows_varlen: bool, /, **arguments: Any) -> Any:
    from transformers.masking_utils import sdpa_mask

    buckets = _current.get()
    return sdpa_mask(**arguments) if buckets is None else _Masks(buckets, arguments, allows_varlen)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    masks = attention_mask
    if not isinstance(masks, _Masks):
        return sdpa_attention_forward(module, query, key, value, masks, **options)
    sources = masks.buckets.sources
    if sources is None:
        return _attend_apart(module, query, key, value, masks, options), None
    query, key, value = (each.transpose(1, 2).index_select(1, sources).transpose(1, 2) for each in (query, key, value))
    return _attend_apart(module, query, key, value, masks, options)[:, masks.buckets.owners], None


def _attend_apart(module: Any, query: Tensor, key: Tensor, value: Tensor, masks: _Masks, options: Any) -> Tensor:
    if masks.allows_varlen and _suits_varlen(query, value, options):
        query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
        bounds = masks.buckets.bounds
        output = varlen(
            query, key, value, bounds=bounds, longest=masks.longest, scale=options.get("scaling"), window=masks.window
        )
        return output[None]
    return _attend_in_buckets(module, query, key, value, masks=masks, options=options)


def _suits_varlen(query: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    width = query.shape[-1]
    has_more_terms = any(options.get(name) is not None for name in ("softcap", "position_bias", "s_aux"))
    is_plain = not options.get("dropout") and not has_more_terms and torch.is_autocast_enabled(query.device.type)
    return is_plain and width == value.shape[-1] and width % 8 == 0 and width <= _WIDEST_HEAD


def varlen(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float | None, window: int
) -> Tensor:
    """Causal attention over tensors of (tokens, heads, width), in autocast's dtype."""
    dtype = torch.get_autocast_dtype(query.device.type)
    return compat.varlen_attention(query.to(dtype), key.to(dtype), value.to(dtype), bounds, longest, scale, window)


@torch.compiler.disable  # the buckets' shapes are Python values, for each of which it would compile anew
def _attend_in_buckets(
    module: Any, query: Tensor, key: Tensor, value: Tensor, masks: _Masks, options: dict[str, Any]
) -> Tensor:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    shapes, spread, collect, *_ = masks.buckets
    if shapes == [(1, masks.longest)]:
        return sdpa_attention_forward(module, query, key, value, masks.of_buckets[0], **options)[0]
    sizes = [count * width for count, width in shapes]
    inputs = (each.squeeze(0).transpose(0, 1).index_select(0, spread).split(sizes) for each in (query, key, value))
    outputs = []
    for shape, mask, *parts in zip(shapes, masks.of_buckets, *inputs, strict=True):
        padded = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        outputs.append(sdpa_attention_forward(module, *padded, mask, **options)[0].flatten(0, 1))
    return torch.cat(outputs).index_select(0, collect)[None]


def use_buckets(model: Any, undo: ExitStack) -> bool:
    """Have the model's attention honour `in_buckets`. Return False if it does not use transformers' SDPA function."""
    config = model.config.get_text_config()
    if attention_of(config) != "sdpa" or not (is_transformers_model(model) and model.is_backend_compatible()):
        return False
    _switch_to(_NAME, config, undo)
    return True


def use_varlen(model: Any, undo: ExitStack) -> bool:
    """Let a model that uses buckets take the varlen kernel wherever that suits. Return False if it never does."""
    config = model.config.get_text_config()
    # The mask of a chunk looks like that of a sliding window, and is another.
    if attention_of(config) != _NAME or getattr(config, "attention_chunk_size", None):
        return False
    _switch_to(_VARLEN_NAME, config, undo)
    return True


def _switch_to(name: str, config: Any, undo: ExitStack) -> None:
    import transformers

    transformers.AttentionInterface.register(name, _attend)
    transformers.AttentionMaskInterface.register(name, functools.partial(_mask, name == _VARLEN_NAME))
    undo.callback(set_attention, config, attention_of(config))
    set_attention(config, name)

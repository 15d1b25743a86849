"""The flash kernel under torch's `varlen_attn`. It has no CPU version, so this one writes all scores out."""

import itertools

import torch

_library = torch.library.Library("aten", "IMPL")


def _sequences(query, key, bounds, longest, is_causal, scale, windows):
    """Yield each sequence's rows and its attention weights. Refuse what the real kernel refuses, or would misread."""
    if query.dtype not in (torch.float16, torch.bfloat16) or key.dtype != query.dtype:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if bounds.dtype != torch.int32 or query.shape[-1] % 8 or query.shape[-1] > 256:
        raise RuntimeError("FlashAttention needs int32 bounds, and a head size that is a multiple of 8 up to 256")
    assert bounds[-1] == len(query) and bounds.diff().max() <= longest, "the bounds do not describe these rows"
    for start, stop in itertools.pairwise(bounds.tolist()):
        rows = slice(start, stop)
        scores = _heads(query, rows, query) @ _heads(key, rows, query).mT * scale
        distance = torch.arange(stop - start)[:, None] - torch.arange(stop - start)
        back, ahead = windows["window_size_left"], 0 if is_causal else windows["window_size_right"]
        hidden = ((distance > back) & (back >= 0)) | ((-distance > ahead) & (ahead >= 0))
        yield rows, scores.masked_fill(hidden, -torch.inf).softmax(-1)


def _heads(tensor, rows, query):
    return tensor[rows].float().repeat_interleave(query.shape[1] // tensor.shape[1], 1).transpose(0, 1)


def _forward(query, key, value, bounds, _, longest, __, dropout, is_causal, debug, scale=None, **windows):
    scale, output = scale or query.shape[-1] ** -0.5, torch.empty_like(query)
    for rows, weights in _sequences(query, key, bounds, longest, is_causal, scale, windows):
        output[rows] = (weights @ _heads(value, rows, query)).transpose(0, 1)
    return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2), torch.zeros(0), torch.zeros(0)


def _backward(gradient, query, key, value, _out, _sums, bounds, _, longest, *rest, scale=None, **windows):
    scale, is_causal = scale or query.shape[-1] ** -0.5, rest[2]
    found = [torch.empty_like(each) for each in (query, key, value)]
    for rows, weights in _sequences(query, key, bounds, longest, is_causal, scale, windows):
        given, queries, keys, values = (_heads(each, rows, query) for each in (gradient, query, key, value))
        of_weights = given @ values.mT
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
        for target, part in zip(found, (of_scores @ keys, of_scores.mT @ queries, weights.mT @ given), strict=True):
            target[rows] = part.transpose(0, 1).unflatten(1, (target.shape[1], -1)).sum(2)
    return tuple(found)


def install(library=_library):
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")

"""Draws tokens with noise that belongs to an answer and to a position in it, whatever else is in the batch."""

import torch
from torch import Tensor
from torch.nn import functional

_BLOCK = 256
# The constants of SplitMix64, as signed numbers.
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))
_BITS = 23  # with one more, float32 would round the highest number up to 1


def seed_of_answer(prompt_seed: int, number: int) -> int:
    return (prompt_seed + number * 0xD1342543DE82EF95) % (1 << 64)


def as_keys(seeds: list[int], device: torch.device) -> Tensor:
    return torch.tensor([seed % (1 << 63) for seed in seeds]).to(device)


def draw(logits: Tensor, keys: Tensor, position: int, temperature: float) -> tuple[Tensor, Tensor]:
    """Return a token for each row, and its log-probability. At a temperature of 0 it is the likeliest.

    Gumbel noise picks a block of the vocabulary, and then a token in it. That is exact, and takes a hundredth of the
    noise that all tokens would. Unlike a search in cumulative sums, it rarely turns rounding into another token.
    """
    logits = logits.float()
    if not temperature:
        highest, tokens = logits.max(1)
        return tokens, highest - logits.logsumexp(1)
    if temperature != 1:
        logits = logits / temperature
    if lacking := -logits.shape[1] % _BLOCK:
        logits = functional.pad(logits, (0, lacking), value=-torch.inf)
    blocks = logits.unflatten(1, (-1, _BLOCK))
    totals = blocks.logsumexp(2)
    noise = _gumbel(keys, position, _BLOCK + totals.shape[1])
    block = (totals + noise[:, _BLOCK:]).argmax(1)
    within = blocks[torch.arange(len(blocks), device=blocks.device), block]
    place = (within + noise[:, :_BLOCK]).argmax(1)
    return block * _BLOCK + place, within.gather(1, place[:, None])[:, 0] - totals.logsumexp(1)


def only(tokens: Tensor, logits: Tensor) -> Tensor:
    """Return logits like these, under which each row can have no other token."""
    return torch.full_like(logits, -torch.inf).scatter(1, tokens[:, None], 0.0)


def _gumbel(keys: Tensor, position: int, count: int) -> Tensor:
    counters = torch.arange(position * count, (position + 1) * count, device=keys.device)
    mixed = keys[:, None] + counters * _GOLDEN
    for shift, factor in _ROUNDS:
        mixed = (mixed ^ _high_bits(mixed, 64 - shift)) * factor
    uniform = (_high_bits(mixed, _BITS).float() + 0.5) / (1 << _BITS)
    return -(-uniform.log()).log()


def _high_bits(values: Tensor, count: int) -> Tensor:
    return (values >> (64 - count)) & ((1 << count) - 1)

"""Answers and rewards that do not depend on the model. Rounding could change a sampled token, and all after it."""

import zlib
from typing import Any

import numpy as np

from trainer.tasks.language.sampling import SamplingRequest

_MOST_TOKENS = 32


def answers(model: Any, request: SamplingRequest) -> list[list[int]]:
    """Each answer is some of its prompt's tokens, and then a token that ends it."""
    found = []
    for prompt, seed in zip(request.prompts, request.seeds, strict=True):
        random = np.random.default_rng(seed)
        tokens = [token for token in prompt if token not in request.stop_tokens]
        length = random.integers(min(request.max_new_tokens, _MOST_TOKENS))
        found.append([*random.choice(tokens, length).tolist(), request.stop_tokens[0]])
    return found


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(str(tokens).encode()) / 2**32 for tokens in completion_ids]

"""Randomness as a function of where in the run it is used, so that there is no generator state to save."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive(*keys: int | str) -> int:
    """Return a 64-bit seed that depends on all the keys, such as the run's seed and a step."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest(), "little")


def spread(base: int, start: int, count: int) -> np.ndarray:
    """Return `count` 32-bit seeds, derived from `base`, for the positions from `start` on."""
    mixed = (np.arange(start, start + count, dtype=np.uint64) + np.uint64(base)) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(32)
    return (mixed * np.uint64(0xD6E8FEB86659FD93)) >> np.uint64(32)


def seed_host(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators."""
    # All three are Mersenne Twisters: with one seed, NumPy and torch would draw from the same numbers.
    random.seed(seed)
    np.random.seed((seed ^ 0x5BD1E995) & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


class HostGenerators:
    """The states of the three generators that `seed_host` seeds, for draws that must resume where they stopped."""

    def __init__(self) -> None:
        self._states: list[Any] = [random.getstate(), np.random.get_state(), torch.get_rng_state()]

    @classmethod
    def seeded(cls, seed: int) -> "HostGenerators":
        generators = cls()
        with generators.applied():
            seed_host(seed)
        return generators

    @classmethod
    def of(cls, plain_values: list[Any]) -> "HostGenerators":
        generators = cls()
        generators._states = plain_values
        return generators

    def as_plain_values(self) -> list[Any]:
        python, (kind, key, *rest), of_torch = self._states
        return [python, (kind, np.asarray(key).tolist(), *rest), of_torch]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within this block, draws come from these states and advance them. The outer states stay as they were."""
        others = HostGenerators()
        self._install()
        try:
            yield
        finally:
            self._states = HostGenerators()._states
            others._install()

    def _install(self) -> None:
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])
        torch.set_rng_state(self._states[2])

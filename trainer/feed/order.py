"""The order of the samples in each pass over the data. Stored runs depend on it, so it may never change."""

import math
from typing import Any

import numpy as np

from trainer.feed.seeds import derive, spread

# Beyond this size a rank works out only its own part of a pass, so that its work does not grow with the job.
_MOST_LISTED = 1 << 17
_ROUNDS = 8


class Order:
    def __init__(self, size: int, seed: int, weights: Any = None) -> None:
        self._size, self._seed = size, seed
        self._cumulative = None if weights is None else np.cumsum(np.asarray(weights, dtype=np.float64))
        self._side = math.isqrt(size - 1) + 1
        self._pass = -1
        self._table: Any = None

    def part(self, number: int, start: int, stop: int) -> np.ndarray:
        """The samples at these places of pass `number`."""
        if self._cumulative is not None:
            draws = spread(derive(self._seed, "draws", number), start, stop - start) / 2**32
            return np.searchsorted(self._cumulative, draws * self._cumulative[-1], side="right")
        listed = self._size <= _MOST_LISTED
        if number != self._pass:
            # Unlike NumPy's newer generators, this one is promised to stay the same in every release.
            generator = np.random.RandomState([self._seed, number])
            self._table = (
                generator.permutation(self._size)
                if listed
                else generator.randint(self._side, size=(_ROUNDS, self._side))
            )
            self._pass = number
        return self._table[start:stop] if listed else self._scramble(np.arange(start, stop))

    def _scramble(self, places: np.ndarray) -> np.ndarray:
        """A Feistel network permutes a square just larger than the data; what lands outside goes round again."""
        left, right = np.divmod(places, self._side)
        for shifts in self._table:
            left, right = right, (left + shifts[right]) % self._side
        samples = left * self._side + right
        if (outside := samples >= self._size).any():
            samples[outside] = self._scramble(samples[outside])
        return samples

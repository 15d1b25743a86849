"""The order of the samples in each pass over the data. Stored runs depend on it, so it may never change."""

import math
from typing import Any

import numpy as np

from trainer.loader.seeds import derive, spread

# Beyond this size a rank works out only its own part of a pass, so that its work does not grow with the job.
_MOST_LISTED = 1 << 17
_ROUNDS = 8
_LONGEST_BLOCK = 256


class Order:
    def __init__(self, size: int, seed: int, weights: Any = None) -> None:
        self._size, self._seed = size, seed
        self._cumulative = None if weights is None else np.cumsum(np.asarray(weights, dtype=np.float64))
        self._side = math.isqrt(size - 1) + 1
        self._pass = -1
        self._table: Any = None

    def part(self, number: int, start: int, stop: int) -> np.ndarray:
        """Return the samples at positions `start` to `stop` of pass `number`."""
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


class InterleavedOrder:
    """A shuffled order for files that are read fastest from front to back.

    The data is cut into blocks, anew for each pass. The shuffled blocks are read `width` at a time, each from its
    front, and the block that gives the next sample is drawn at random.
    """

    def __init__(self, size: int, seed: int, width: int) -> None:
        self._size, self._seed = size, seed
        self._block = min(max(size // (8 * width), 1), _LONGEST_BLOCK)
        self._window, self._blocks = width * self._block, Order(max(size // self._block, 1), seed)
        self._held: tuple[tuple[int, int], np.ndarray] | None = None

    def part(self, number: int, start: int, stop: int) -> np.ndarray:
        first, last = start // self._window, (stop - 1) // self._window
        samples = np.concatenate([self._samples(number, window) for window in range(first, last + 1)])
        return samples[start - first * self._window :][: stop - start]

    def _samples(self, number: int, window: int) -> np.ndarray:
        if self._held is None or self._held[0] != (number, window):
            places = np.arange(window * self._window, min((window + 1) * self._window, self._size))
            blocks, whole = (
                np.arange(places[0] // self._block, places[-1] // self._block + 1),
                self._size // self._block,
            )
            shuffled = blocks[blocks < whole]  # a short last block stays last
            if len(shuffled):
                blocks[: len(shuffled)] = self._blocks.part(number, int(shuffled[0]), int(shuffled[-1]) + 1)
            owners = (places - places[0]) // self._block
            turns = np.random.RandomState([self._seed, number, window]).permutation(owners)
            samples, shift = np.empty_like(places), derive(self._seed, "shift", number) % self._size
            samples[np.argsort(turns, kind="stable")] = blocks[owners] * self._block + places % self._block
            self._held = (number, window), (samples + shift) % self._size
        return self._held[1]

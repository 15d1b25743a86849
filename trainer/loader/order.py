"""The order of the samples in each pass over the data. Stored runs depend on it, so it may never change."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.loader.seeds import HostGenerators, derive, spread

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


class MixedOrder:
    """Draws from several sets in turn, in their shares. Each set is gone through in shuffled passes of its own."""

    def __init__(self, sizes: dict[str, int], shares: list[int] | None, seed: int, widths: list[int | None]) -> None:
        self._names, self._sizes, self._shares = list(sizes), list(sizes.values()), shares or list(sizes.values())
        self._firsts, self._size = np.cumsum([0, *self._sizes]), sum(self._sizes)
        self._whole = None if shares else Order(self._size, seed)
        seeds = [derive(seed, "set", name) % 2**32 for name in sizes]
        self._orders = [
            InterleavedOrder(size, own, width) if width else Order(size, own)
            for size, own, width in zip(self._sizes, seeds, widths, strict=True)
        ]
        # Each set's turns are spread evenly over one round, which then repeats.
        times = np.concatenate([(np.arange(share) + 0.5) / share for share in shares or [1]])
        self._owners = np.repeat(np.arange(len(shares or [1])), shares or [1])[np.argsort(times, kind="stable")]
        self._turns = [np.flatnonzero(self._owners == number) for number in range(len(sizes))]

    def _drawn(self, number: int, position: int) -> int:
        """Return how many samples a set has given before this position."""
        rounds, rest = divmod(position, len(self._owners))
        return rounds * self._shares[number] + int(np.searchsorted(self._turns[number], rest))

    def part(self, number: int, start: int, stop: int) -> np.ndarray:
        if self._whole:
            return self._whole.part(number, start, stop)
        positions = number * self._size + np.arange(start, stop)
        owners, samples = self._owners[positions % len(self._owners)], np.empty(len(positions), np.int64)
        for owner in np.unique(owners).tolist():
            first, count = self._drawn(owner, int(positions[0])), int((owners == owner).sum())
            own = across_passes(self._orders[owner].part, self._sizes[owner], first, first + count)
            samples[owners == owner] = self._firsts[owner] + own
        return samples

    def describe(self, total: int) -> str:
        shares = (share / sum(self._shares) for share in self._shares)
        return "the mixture: " + "; ".join(
            f"{name} gives {share:.1%} of the samples, so the run sees its {size:,} samples "
            f"{share * total / size:.3g} times"
            for name, size, share in zip(self._names, self._sizes, shares, strict=True)
        )


class OwnOrder:
    """The order that a dataset's `epoch_order` gives. It may draw from the global generators, which are seeded."""

    def __init__(self, give: Callable[[int], Any], samples: int, seed: int) -> None:
        self._give, self._samples, self._seed, self._number = give, samples, seed, 0
        self.table = self._read(0)
        self.size = len(self.table)

    def _read(self, number: int) -> np.ndarray:
        with HostGenerators.seeded(derive(self._seed, "order", number)).applied():
            given = self._give(number)
            table = np.asarray(list(given) if isinstance(given, Iterable) and not hasattr(given, "shape") else given)
        if table.ndim != 1 or table.dtype.kind not in "iu" or table.min() < 0 or table.max() >= self._samples:
            raise UserError(f"epoch_order({number}) must give a flat list of indices from 0 to {self._samples - 1}.")
        return table.astype(np.int64)

    def part(self, number: int, start: int, stop: int) -> np.ndarray:
        if number != self._number:
            self.table, self._number = self._read(number), number
        if len(self.table) != self.size:
            raise UserError(
                f"epoch_order({number}) gave {len(self.table)} indices, and the first epoch had {self.size}. Give "
                "each epoch equally many."
            )
        return self.table[start:stop]


def across_passes(part: Callable[[int, int, int], np.ndarray], size: int, start: int, stop: int) -> np.ndarray:
    """Return the samples at positions that are counted over all passes."""
    numbers = range(start // size, (stop - 1) // size + 1)
    parts = [part(number, max(start - number * size, 0), min(stop - number * size, size)) for number in numbers]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)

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
    """A plain shuffle, anew for each pass. With `weights`, samples are drawn with replacement."""

    def __init__(self, size: int, seed: int, weights: Any = None) -> None:
        self._size = size
        self._seed = seed
        self._cumulative = None if weights is None else np.cumsum(np.asarray(weights, dtype=np.float64))
        self._side = math.isqrt(size - 1) + 1
        self._pass = -1
        self._table: Any = None  # of the current pass: all its samples, or the shifts for `_scramble`

    def part(self, number: int, start: int, stop: int) -> np.ndarray:
        """Return the samples at positions `start` to `stop` of pass `number`."""
        if self._cumulative is not None:
            draws = spread(derive(self._seed, "draws", number), start, stop - start) / 2**32
            return np.searchsorted(self._cumulative, draws * self._cumulative[-1], side="right")
        listed = self._size <= _MOST_LISTED
        if number != self._pass:
            # Unlike NumPy's newer generators, this one is promised to stay the same in every release.
            generator = np.random.RandomState([self._seed, number])
            if listed:
                self._table = generator.permutation(self._size)
            else:
                self._table = generator.randint(self._side, size=(_ROUNDS, self._side))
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
        self._size = size
        self._seed = seed
        self._block = min(max(size // (8 * width), 1), _LONGEST_BLOCK)
        self._window = width * self._block
        self._blocks = Order(max(size // self._block, 1), seed)
        self._held: tuple[tuple[int, int], np.ndarray] | None = None

    def part(self, number: int, start: int, stop: int) -> np.ndarray:
        first = start // self._window
        last = (stop - 1) // self._window
        samples = np.concatenate([self._samples(number, window) for window in range(first, last + 1)])
        return samples[start - first * self._window :][: stop - start]

    def _samples(self, number: int, window: int) -> np.ndarray:
        if self._held is None or self._held[0] != (number, window):
            self._held = (number, window), self._draw_window(number, window)
        return self._held[1]

    def _draw_window(self, number: int, window: int) -> np.ndarray:
        """Return the samples of those `width` blocks that are read side by side."""
        places = np.arange(window * self._window, min((window + 1) * self._window, self._size))
        blocks = np.arange(places[0] // self._block, places[-1] // self._block + 1)
        whole_blocks = blocks[blocks < self._size // self._block]  # a short last block stays last
        if len(whole_blocks):
            blocks[: len(whole_blocks)] = self._blocks.part(number, int(whole_blocks[0]), int(whole_blocks[-1]) + 1)
        owners = (places - places[0]) // self._block
        turns = np.random.RandomState([self._seed, number, window]).permutation(owners)
        samples = np.empty_like(places)
        samples[np.argsort(turns, kind="stable")] = blocks[owners] * self._block + places % self._block
        shift = derive(self._seed, "shift", number) % self._size  # so that each pass is cut at other places
        return (samples + shift) % self._size


class MixedOrder:
    """Draws from several sets in turn, in their shares. Each set is gone through in shuffled passes of its own."""

    def __init__(self, sizes: dict[str, int], shares: list[int] | None, seed: int, widths: list[int | None]) -> None:
        """With no `shares`, the sets are shuffled as one. A set that has a width is read in an InterleavedOrder."""
        self._names = list(sizes)
        self._sizes = list(sizes.values())
        self._shares = shares or list(sizes.values())
        self._firsts = np.cumsum([0, *self._sizes])
        self._size = sum(self._sizes)
        self._whole = None if shares else Order(self._size, seed)
        seeds = [derive(seed, "set", name) % 2**32 for name in sizes]
        self._orders = [
            InterleavedOrder(size, own, width) if width else Order(size, own)
            for size, own, width in zip(self._sizes, seeds, widths, strict=True)
        ]
        # Each set's turns are spread evenly over one round, which then repeats.
        turns_in_round = shares or [1]
        times = np.concatenate([(np.arange(turns) + 0.5) / turns for turns in turns_in_round])
        sets = np.repeat(np.arange(len(turns_in_round)), turns_in_round)
        self._owners = sets[np.argsort(times, kind="stable")]  # the set that gives each sample of a round
        self._turns = [np.flatnonzero(self._owners == number) for number in range(len(sizes))]

    def _drawn(self, number: int, position: int) -> int:
        """Return how many samples a set has given before this position."""
        rounds, rest = divmod(position, len(self._owners))
        return rounds * self._shares[number] + int(np.searchsorted(self._turns[number], rest))

    def part(self, number: int, start: int, stop: int) -> np.ndarray:
        if self._whole:
            return self._whole.part(number, start, stop)
        positions = number * self._size + np.arange(start, stop)
        owners = self._owners[positions % len(self._owners)]
        samples = np.empty(len(positions), np.int64)
        for owner in np.unique(owners).tolist():
            first = self._drawn(owner, int(positions[0]))
            count = int((owners == owner).sum())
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
        self._give = give
        self._samples = samples
        self._seed = seed
        self._number = 0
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
            self.table = self._read(number)
            self._number = number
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

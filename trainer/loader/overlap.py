"""Whether several readers of a stream get the same samples, judged in a fixed amount of memory."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

_KEPT = 256
_LEAST_SHARED = 4
_LEAST_SHARE = 0.2


@dataclass
class Sketch:
    """Counts only the lowest sample digests, so readers that have the same samples keep the same ones."""

    counts: Counter[int] = field(default_factory=Counter)
    below: float = math.inf

    def add(self, digest: int) -> None:
        if digest < self.below:
            self.counts[digest] += 1
        if len(self.counts) > 2 * _KEPT:
            self.below = sorted(self.counts)[_KEPT]
            self.counts = Counter({value: count for value, count in self.counts.items() if value < self.below})


def overlap(sketches: Sequence[Sketch]) -> bool:
    """Whether the readers share samples. Those that repeat within one reader, such as blank lines, do not count."""
    below = min((sketch.below for sketch in sketches), default=0)
    readers = Counter(value for sketch in sketches for value in sketch.counts if value < below)
    repeated = {value for sketch in sketches for value, count in sketch.counts.items() if count > 1 and value < below}
    shared = sum(count > 1 for value, count in readers.items() if value not in repeated)
    return shared >= max(_LEAST_SHARED, _LEAST_SHARE * len(readers), 2 * len(repeated))

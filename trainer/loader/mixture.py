"""Several training sets as one dataset."""

import bisect
import itertools
import math
from fractions import Fraction
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from trainer.errors import UserError, some
from trainer.interfaces.split import BuiltInSplit, are_one_function, built_in_members, owners

_LONGEST_ROUND = 100_000


def whole_shares(mix: Any, names: list[str]) -> list[int] | None:
    """Return the smallest whole numbers in the proportions of data.mix."""
    if mix is None:
        return None
    given = {str(name): share for name, share in mix.items()} if isinstance(mix, dict) else {}
    if given.keys() != set(names) or not all(type(s) in (int, float) and 0 < s < math.inf for s in given.values()):
        raise UserError(f"data.mix must give a number above 0 to each set of data.train: {some(names, 8)}.")
    exact = [Fraction(str(given[name])) for name in names]
    shares = [share / sum(exact) for share in exact]
    length = min(math.lcm(*(share.denominator for share in shares)), _LONGEST_ROUND)
    return [max(round(share * length), 1) for share in shares]


class Mixture(BuiltInSplit):
    """The sets' samples follow each other. The sampler draws from them in the `shares`."""

    def __init__(self, sets: dict[str, Any], shares: list[int] | None) -> None:
        for name, part in sets.items():
            _refuse_unmixable(name, part)
        self.parts = list(sets.values())
        self.sizes = {name: len(part) for name, part in sets.items()}
        self.shares = shares
        self._firsts = [0, *itertools.accumulate(self.sizes.values())]  # the index at which each set begins
        self.widths = [built_in_members(part).interleave for part in self.parts]
        for name in ("collate_samples", "finish_on_device", "decode_on_device"):
            members = [getattr(part, name, None) for part in self.parts]
            if not are_one_function(members):
                raise UserError(f"the sets of data.train share batches, and so must have the same {name}.")
            if members[0]:
                setattr(self, name, members[0])
        self.media_bytes = max(built_in_members(part).media_bytes for part in self.parts)
        lengths: list[Any] = [built_in_members(part).sample_lengths for part in self.parts]
        if all(each is not None for each in lengths):
            self.sample_lengths = np.concatenate(lengths)
        if self._owners("set_epoch"):
            self.set_epoch = self._set_epoch

    def _owners(self, member: str) -> list[Any]:
        return [owner for part in self.parts for owner in owners(part, member)]

    def _set_epoch(self, epoch: int) -> None:
        for owner in self._owners("set_epoch"):
            owner.set_epoch(epoch)

    def without_augmentation(self) -> None:
        for owner in self._owners("without_augmentation"):
            owner.without_augmentation()

    def __len__(self) -> int:
        return self._firsts[-1]

    def _find(self, index: int) -> tuple[int, int]:
        number = bisect.bisect_right(self._firsts, index) - 1
        return number, index - self._firsts[number]

    def __getitem__(self, index: int) -> Any:
        number, row = self._find(index)
        return self.parts[number][row]

    def sample_name(self, index: int) -> str:
        number, row = self._find(index)
        return f"{list(self.sizes)[number]}: {getattr(self.parts[number], 'sample_name', str)(row)}"

    def origin(self, index: int) -> dict[str, Any]:
        number, row = self._find(index)
        return built_in_members(self.parts[number]).origin(row)


def _refuse_unmixable(name: str, part: Any) -> None:
    is_indexed = getattr(type(part), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__
    if isinstance(part, IterableDataset) or not is_indexed or not hasattr(part, "__len__") or not len(part):
        raise UserError(f"data.train.{name} is empty or a stream, and a mixture needs samples with indices.")
    for member in ("stream_count", "sample_weights", "epoch_order"):
        if getattr(part, member, None) is not None:
            raise UserError(f"data.train.{name} has {member}, and a mixture decides the order itself. Remove it.")

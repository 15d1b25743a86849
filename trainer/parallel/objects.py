"""Collectives of Python objects. torch's own would unpickle whatever arrives, so these send sealed bytes."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.parallel.sealing import seal, unseal


@dataclass(frozen=True)
class ObjectGroup:
    """Sends objects within a gloo group. Each exchange is two collectives: the sizes, and then the bytes."""

    group: Any
    key: bytes

    def all_gather(self, mine: Any) -> list[Any]:
        sealed = seal(mine, self.key)
        sizes = self._all_sizes(sealed)
        rows = [_room(max(sizes)) for _ in sizes]
        dist.all_gather(rows, _padded(sealed, max(sizes)), self.group)
        return [self._opened(row, size) for row, size in zip(rows, sizes, strict=True)]

    def gather_on_first(self, mine: Any) -> list[Any]:
        sealed = seal(mine, self.key)
        sizes = self._all_sizes(sealed)
        rows = [_room(max(sizes)) for _ in sizes] if self.group.rank() == 0 else []
        dist.gather(_padded(sealed, max(sizes)), rows or None, 0, self.group)
        return [self._opened(row, size) for row, size in zip(rows, sizes, strict=False)]

    def scatter(self, parcels: list[Any], source: int) -> Any:
        is_source = self.group.rank() == source
        sealed = [seal(parcel, self.key) for parcel in parcels] if is_source else [b""] * self.group.size()
        sizes = self._sizes_of(source, sealed)
        rows = [_padded(each, max(sizes)) for each in sealed] if is_source else None
        mine = _room(max(sizes))
        dist.scatter(mine, rows, source, self.group)
        return self._opened(mine, sizes[self.group.rank()])

    def broadcast_from_first(self, value: Any) -> Any:
        is_first = self.group.rank() == 0
        sealed = seal(value, self.key) if is_first else b""
        (size,) = self._sizes_of(0, [sealed])
        row = _padded(sealed, size)
        dist.broadcast(row, 0, self.group)
        return value if is_first else self._opened(row, size)

    def _all_sizes(self, sealed: bytes) -> list[int]:
        sizes = [torch.tensor([0], device="cpu") for _ in range(self.group.size())]
        dist.all_gather(sizes, torch.tensor([len(sealed)], device="cpu"), self.group)
        return [int(size) for size in sizes]

    def _sizes_of(self, source: int, sealed: list[bytes]) -> list[int]:
        sizes = torch.tensor([len(each) for each in sealed], device="cpu")
        dist.broadcast(sizes, source, self.group)
        return sizes.tolist()

    def _opened(self, row: Tensor, size: int) -> Any:
        return unseal(row[:size].numpy().tobytes(), self.key)


def _room(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _padded(sealed: bytes, size: int) -> Tensor:
    return torch.frombuffer(bytearray(sealed.ljust(size, b"\0")), dtype=torch.uint8)

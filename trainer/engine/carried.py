"""Recurrent state that a task carries from one batch of a stream to the next."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from trainer.distributed.world import World
from trainer.engine.plan import Slot


class Carried:
    """Kept per slot while running, and stored per stream, so that it can be cut anew for another N."""

    def __init__(self, split: Any) -> None:
        self._streams = getattr(split, "stream_count", None)
        self._by_start: dict[int, Any] = {}

    def before(self, slot: Slot) -> Any:
        if not self._streams or slot.samples[0] < self._streams:
            return None
        return self._by_start.get(slot.start)

    def after(self, slot: Slot, state: Any) -> None:
        if self._streams and state is not None:
            self._by_start[slot.start] = tree_map_only(Tensor, _clean, state)

    def state(self, world: World) -> Any:
        """All streams' state on rank 0. A collective."""
        if not self._streams:
            return None
        mine = tree_map_only(Tensor, Tensor.cpu, self._by_start)
        parts = {start: state for part in world.collect(mine) for start, state in part.items()}
        ordered = [parts[start] for start in sorted(parts)]
        return tree_map(lambda *tensors: torch.cat(tensors), *ordered) if ordered else None

    def load(self, saved: Any, slots: list[Slot], device: torch.device) -> None:
        for slot in slots if saved is not None else []:
            rows = slice(slot.start, slot.start + len(slot.samples))
            self._by_start[slot.start] = tree_map_only(Tensor, lambda t, rows=rows: t[rows].to(device), saved)  # type: ignore[misc]


def _clean(tensor: Tensor) -> Tensor:
    # NaN from a skipped step would otherwise poison its stream for the rest of the epoch.
    return tensor.detach().nan_to_num(0.0, 0.0, 0.0)

"""Recurrent state that a task carries from one batch of a stream to the next."""

from typing import Any

import torch
from torch import Tensor

from trainer.compat import tree_map, tree_map_only
from trainer.loader.sampler import MicroBatch
from trainer.parallel.world import World


class RecurrentState:
    """The state is kept per micro-batch, but saved per stream, so that a run can resume on any number of ranks."""

    def __init__(self, stream_count: int | None, world: World) -> None:
        self.stream_count = stream_count
        self._world = world
        self._by_start: dict[int, Any] = {}
        self._loaded: Any = None

    def before(self, micro_batch: MicroBatch) -> Any:
        if not self.stream_count or micro_batch.samples[0] < self.stream_count:
            return None
        if micro_batch.start in self._by_start or self._loaded is None:
            return self._by_start.get(micro_batch.start)
        rows = slice(micro_batch.start, micro_batch.start + len(micro_batch.samples))
        return tree_map_only(Tensor, lambda tensor: tensor[rows].to(self._world.device), self._loaded)

    def cleaned(self, state: Any) -> Any:
        """Detach the state and zero its NaNs, which would otherwise spoil a stream for the rest of the epoch."""
        if not self.stream_count:
            return None
        return tree_map_only(Tensor, lambda tensor: tensor.detach().nan_to_num(0.0, 0.0, 0.0), state)

    def after(self, micro_batch: MicroBatch, cleaned: Any) -> None:
        if cleaned is not None:
            self._by_start[micro_batch.start] = cleaned

    def state_dict(self) -> Any:
        """Gather the state of all streams on rank 0. All ranks must call it."""
        if not self.stream_count:
            return None
        mine = tree_map_only(Tensor, Tensor.cpu, self._by_start)
        parts = {start: state for part in self._world.gather_object(mine) for start, state in part.items()}
        ordered = [parts[start] for start in sorted(parts)]
        return tree_map(lambda *tensors: torch.cat(tensors), *ordered) if ordered else self._loaded

    def load_state_dict(self, saved: Any) -> None:
        self._loaded = saved

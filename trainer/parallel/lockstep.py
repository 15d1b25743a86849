"""Checks that all ranks call the same blocks. Blocks of one size would otherwise exchange each other's weights."""

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from trainer.errors import JobError
from trainer.parallel.rendezvous import NO_TIMEOUT
from trainer.watch.verdict import spans


class Lockstep:
    def __init__(self, places: list[str]) -> None:
        # In a group of its own, a rank that calls the model alone waits, and the watchdog names its line.
        self.group: Any = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        self._places = places

    def reach(self, place: int) -> None:
        """Only the hosts communicate, so the GPUs keep running."""
        extremes = torch.tensor([place, -place], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if extremes.tolist() == [place, -place]:
            return
        reached = [0] * dist.get_world_size(self.group)
        dist.all_gather_object(reached, place, self.group)
        (usual, agreeing), (other, _), *_ = Counter(reached).most_common()
        first, second = (spans([rank for rank, at in enumerate(reached) if at == one]) for one in (other, usual))
        odd = [rank for rank, at in enumerate(reached) if at != usual]
        raise JobError(
            "different_branches",
            f"the ranks take different branches: rank {first} reached {self._places[other]} "
            f"when rank {second} reached {self._places[usual]}",
            "Each block of a sharded model is gathered by all ranks, so all must call the same blocks in the same "
            "order. Remove the condition on the data or on chance, or name a class that holds the whole choice in "
            "distributed.blocks and set distributed.find_unused_parameters=true.",
            odd[0] if len(odd) == 1 and agreeing > 1 else None,
        )

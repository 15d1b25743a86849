"""Checks that all ranks call the same blocks. Blocks of one size would otherwise exchange each other's weights."""

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from trainer.errors import JobError
from trainer.parallel.objects import ObjectGroup
from trainer.parallel.rendezvous import NO_TIMEOUT
from trainer.parallel.world import World
from trainer.watch.verdict import spans

# On GPUs, each call of a block is checked at once in the passes that begin within this many calls.
CHECKED_AT_ONCE = 512


class Lockstep:
    """Compares the ranks' paths through a model. Only the hosts communicate, so the GPUs keep running.

    A check holds each host to the slowest. So on GPUs the later passes have only one, at their end, which still comes
    before any weight changes. gloo aborts when blocks of unlike sizes meet, so on CPUs each block has its check.
    """

    def __init__(self, places: list[str], world: World) -> None:
        # In a group of its own, a rank that calls the model alone waits, and the watchdog names its line.
        self.group: Any = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        self.calls = 0
        self._places = [*places, "the end of a pass"]
        self._world = world
        self._path: list[int] = []
        self._checks_each = True

    def begin_pass(self) -> None:
        self._path.clear()
        self._checks_each = not self._world.on_gpu or self.calls < CHECKED_AT_ONCE

    def reach(self, place: int) -> None:
        self.calls += 1
        self._path.append(place)
        if self._checks_each:
            self._compare()

    def end_pass(self) -> None:
        self._path.append(len(self._places) - 1)
        self._compare()

    def _compare(self) -> None:
        path = self._path
        self._path = []
        digest = hash(tuple(path)) >> 1  # whole numbers hash alike in every process
        extremes = torch.tensor([digest, -digest], device="cpu")
        with self._world.exchanging():
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if extremes.tolist() == [digest, -digest]:
            return
        paths = ObjectGroup(self.group, self._world.key).all_gather(path)
        reached = next(places for places in zip(*paths, strict=False) if len(set(places)) > 1)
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

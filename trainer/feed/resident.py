"""A split that lies whole on the device: the host sends a slot's indices, and the device gathers the batch."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainer.distributed.world import World
from trainer.feed.loaded import Loaded, indices_and_seeds, load
from trainer.feed.plan import Plan, Slot
from trainer.feed.split import OpenSplit

_CHECKED_AT_ONCE = 1024


def fits(split: OpenSplit, share: float, world: World) -> bool:
    """Whether it takes at most `share` of the free memory of every rank's GPU. A collective."""
    if not (split.resident and share):
        return False
    size = sum(tensor.nbytes for tensor in split.resident.tensors)
    return not world.on_gpu or world.all_agree(size <= share * world.free_memory_bytes())


class ResidentFeed:
    regular = True

    def __init__(self, split: OpenSplit, world: World, check: Callable[[Any], object] | None = None) -> None:
        assert split.resident
        self.split, self._world, self._check, self._resident = split, world, check, split.resident
        self.unreadable: dict[str, None] = {}
        self._tensors = [tensor.to(world.device) for tensor in split.resident.tensors]
        self._has_begun = False

    def peek(self, slot: Slot) -> Tensor:
        sent = indices_and_seeds(slot)
        if self._resident.draw:
            return torch.cat([sent[:1], torch.from_numpy(self._resident.draw(*sent.numpy()))])
        return sent

    def _on_host(self, slot: Slot) -> Any:
        return self._resident.checked(slot.samples) if self._resident.checked else load(self.split, slot).batch

    def read(self, slots: Iterable[Slot]) -> Iterator[Loaded]:
        for slot in slots:
            if self._check and self._has_begun:
                self._check_all(self._check)
            elif self._check:
                self._check(self._on_host(slot))
            self._has_begun = True
            yield Loaded(slot, self.peek(slot), {})

    def _check_all(self, check: Callable[[Any], object]) -> None:
        """Once, and after the first batch, from which the task learns what the model accepts."""
        plan = Plan(len(self.split), _CHECKED_AT_ONCE, _CHECKED_AT_ONCE)
        for step in range(plan.steps_per_epoch):
            check(self._on_host(*plan.slots(step)))
            self._world.beacon.tick()
        self._check = None

    def finish(self, batch: Tensor) -> Any:
        return self.split.finish(
            self._resident.take(self._tensors, batch[0], batch[1:] if self._resident.draw else batch[1])
        )

"""A split that lies whole on the device: the host sends a micro-batch's indices, and the device gathers the batch."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.compat import tree_leaves
from trainer.errors import headline
from trainer.loader.base import Loaded, Loader, indices_and_seeds, load
from trainer.loader.sampler import BatchSampler, MicroBatch
from trainer.loader.split import OpenSplit
from trainer.parallel.world import World

log = logging.getLogger(__name__)

_CHECKED_AT_ONCE = 1024
_TRIAL_SAMPLES = 32
_BURST = 16


def fits(split: OpenSplit, share: float, world: World) -> bool:
    """Whether the split takes at most `share` of the free memory of every rank's GPU. A collective."""
    if not (split.resident and share) or split.epoch_listeners:
        return False
    size = sum(tensor.nbytes for tensor in split.resident.tensors)
    return not world.on_gpu or world.all_agree(size <= share * world.free_memory_bytes())


def trial_micro_batch(split: OpenSplit) -> MicroBatch:
    """Samples from all over the split, on which a fast path is compared with the plain one."""
    return MicroBatch(0, 0, np.unique(np.linspace(0, len(split) - 1, _TRIAL_SAMPLES, dtype=np.int64)), 0)


def proven_loader(name: str, split: OpenSplit, world: World, check: Callable[[Any], object] | None) -> Loader | None:
    """Return a ResidentLoader, or None if any rank's GPU gathers another batch than its host. A collective."""
    assert split.resident
    if not world.on_gpu or split.resident.draw:  # crops are compared when the decoding is settled
        return ResidentLoader(split, world, check)
    loader = None
    problem = None
    micro_batch = trial_micro_batch(split)
    expected = load(split, micro_batch).batch
    with world.slow_start(), world.heartbeat.inside("resident"):
        try:
            loader = ResidentLoader(split, world, check)
            if not _are_alike(loader.gather(world.upload(loader.peek(micro_batch))), expected):
                problem = "the GPU gathers another batch than the host does"
        except Exception as error:
            problem = f"gathering a batch there failed ({headline(error)})"
    if problem := world.first_problem(problem):
        log.warning("the %s data is not kept on the GPU, since %s", name, problem)
    return None if problem else loader


def _are_alike(on_device: Any, on_host: Any) -> bool:
    found = [leaf for leaf in tree_leaves(on_device) if torch.is_tensor(leaf)]
    expected = [leaf for leaf in tree_leaves(on_host) if torch.is_tensor(leaf)]
    return len(found) == len(expected) and all(
        first.shape == second.shape and _are_close(first.cpu(), second.cpu())
        for first, second in zip(found, expected, strict=True)
    )


def _are_close(first: Tensor, second: Tensor) -> bool:
    """Compare floats with a tolerance, since a dataset's `take` may compute, and a GPU rounds differently."""
    if not first.is_floating_point():
        return torch.equal(first, second)
    return torch.allclose(first.float(), second.float(), rtol=1e-2, atol=1e-3, equal_nan=True)


class ResidentLoader:
    """Keeps the split's tensors on the device. What it reads is only indices, and `finish` makes the batch."""

    regular = True

    def __init__(self, split: OpenSplit, world: World, check: Callable[[Any], object] | None = None) -> None:
        assert split.resident
        self.split = split
        self._world = world
        self._check = check
        self._resident = split.resident
        self.unreadable: dict[str, None] = {}
        self._tensors = [tensor.to(world.device) for tensor in split.resident.tensors]
        self._has_begun = False
        self._burst = 1 if split.resident.draw else _BURST

    def peek(self, micro_batch: MicroBatch) -> Tensor:
        sent = indices_and_seeds(micro_batch)
        if self._resident.draw:
            return torch.cat([sent[:1], torch.from_numpy(self._resident.draw(*sent.numpy()))])
        return sent

    def _on_host(self, micro_batch: MicroBatch) -> Any:
        checked = self._resident.checked
        return checked(micro_batch.samples) if checked else load(self.split, micro_batch).batch

    def read(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        # Indices are worked out in bursts, as this code runs several times slower after a step has emptied the caches.
        ahead = (Loaded(micro_batch, self.peek(micro_batch), {}) for micro_batch in micro_batches)
        while burst := list(itertools.islice(ahead, self._burst)):
            for loaded in burst:
                if self._check and self._has_begun:
                    self._check_all(self._check)
                elif self._check:
                    self._check(self._on_host(loaded.micro_batch))
                self._has_begun = True
                yield loaded

    def _check_all(self, check: Callable[[Any], object]) -> None:
        """Check the whole split once. This follows the first batch, from which the task learns what the model takes."""
        sampler = BatchSampler(len(self.split), _CHECKED_AT_ONCE, _CHECKED_AT_ONCE)
        for step in range(sampler.steps_per_epoch):
            check(self._on_host(*sampler.micro_batches(step)))
            self._world.heartbeat.tick()
        self._check = None

    def gather(self, sent: Tensor) -> Any:
        return self._resident.take(self._tensors, sent[0], sent[1:] if self._resident.draw else sent[1])

    def finish(self, batch: Tensor) -> Any:
        if not self._world.on_gpu:
            return self.split.finish(self.gather(batch))
        with self._world.heartbeat.inside("resident"):
            gathered = self.gather(batch)
        return self.split.finish(gathered)

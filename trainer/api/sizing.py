"""train.micro_batch_size=auto: the largest that fits on every rank, found by trying."""

import copy
import gc
import logging
from dataclasses import replace

import numpy as np
import torch

from trainer.api.parts import Parts
from trainer.config import Config
from trainer.distributed.devices import autocast
from trainer.distributed.world import World
from trainer.engine.buffers import Buffers
from trainer.engine.step import seed_slot
from trainer.engine.task import BoundTask
from trainer.errors import UserError
from trainer.feed.loaded import Feed
from trainer.feed.plan import ceil_div, training_plan

log = logging.getLogger(__name__)

_HEADROOM = 0.1  # of the GPU's free memory: for fragments, evaluation, and batches that need more than the first


def largest_micro_batch(parts: Parts, feed: Feed, config: Config, precision: str, world: World) -> int:
    """The trials call no collective, so a rank that runs out leaves none waiting. The ranks agree after each."""
    whole = replace(config.train, micro_batch_size=None)
    share = training_plan(feed.split, whole, config.seed, world.size).slot_size
    buffers, task = Buffers(parts.model), BoundTask.of(copy.deepcopy(parts.task.source))
    before = buffers.snapshot()

    def fits(size: int) -> bool:
        plan = training_plan(feed.split, replace(whole, micro_batch_size=size, even_shares=False), config.seed, 1)
        slot = plan.slots(0)[-1]
        if plan.lengths is not None:
            slot = replace(slot, samples=np.full(size, plan.lengths.argmax()))
        try:
            ballast = _ballast(parts, config, world)
            if (batch := feed.peek(slot)) is not None:
                seed_slot(slot, world)
                with autocast(precision, world.device):
                    loss = task(parts.model, feed.finish(copy.deepcopy(world.upload(batch))), None).loss
                loss.backward()
            del ballast
        except torch.OutOfMemoryError:
            return False
        return True

    # Only the sizes that cut a rank's share evenly make a difference.
    sizes, found = sorted({ceil_div(share, count) for count in range(1, share + 1)}), 0
    size = share
    while sizes:
        with world.slow_start():
            agreed = world.all_agree(fits(size))
        buffers.restore(before)
        for parameter in parts.trained().values():
            parameter.grad = None
        gc.collect()
        world.release_memory()
        found = size if agreed else found
        sizes = [other for other in sizes if (other > size if agreed else other < size)]
        size = sizes[len(sizes) // 2] if sizes else size
    if not found:
        raise UserError(
            "not even one sample fits beside the optimizer's state. Try train.precision=auto or a smaller model."
        )
    log.info("train.micro_batch_size=auto found %d", found)
    return found


def _ballast(parts: Parts, config: Config, world: World) -> torch.Tensor | None:
    """As much memory as training will hold besides. A graph that finds no room gives way to eager steps by itself."""
    if not world.on_gpu:
        return None
    moments = {"sgd": int(bool(config.optimizer.momentum))}.get(config.optimizer.name, 2)
    copies = moments + 1 + 2 * bool(config.train.ema_decay) + 2 * config.train.invariant  # 1: DDP's buckets
    size = (
        copies * sum(parameter.nbytes for parameter in parts.trained().values()) + _HEADROOM * world.free_memory_bytes()
    )
    return torch.empty(int(size), dtype=torch.uint8, device=world.device)

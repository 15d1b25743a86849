"""train.micro_batch_size=auto finds the largest micro-batch that fits on every rank, by trying sizes."""

import copy
import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import numpy as np
import torch

from trainer.assembly.modes import evaluation_mode
from trainer.assembly.parts import Parts
from trainer.config.schema import Config
from trainer.device.choice import autocast
from trainer.errors import UserError, headline, is_out_of_memory
from trainer.loader.base import Loader, seed_micro_batch
from trainer.loader.sampler import ceil_div, training_sampler
from trainer.parallel.buffers import Buffers
from trainer.parallel.sync_batchnorm import sync_norms
from trainer.parallel.world import World

log = logging.getLogger(__name__)

_HEADROOM = 0.1  # the share of free GPU memory left for fragmentation, evaluation, and batches larger than the first


def largest_micro_batch(parts: Parts, loader: Loader, config: Config, precision: str, world: World) -> int | None:
    """Return the size, or None if no search is possible. Each rank then takes its whole share at once."""
    found: int | str = "train.fast_paths is false"
    if parts.sharding and not world.on_gpu:
        found = "a sharded model's search goes by the memory of a GPU"
    elif parts.equal_passes and not parts.sharding and world.size > 1:
        found = "the model or the task calls collectives, which would hang if one rank ran out of memory"
    elif config.train.fast_paths:
        with world.heartbeat.inside("search"), ExitStack() as undo:
            for norm in sync_norms(parts.modules):  # in eval mode it calls no collective
                undo.enter_context(evaluation_mode(norm))
            found = _search(parts, loader, config, precision, world)
        world.forget_peak_memory()
    if isinstance(found, str):
        log.warning("each rank takes its whole share at once, since %s. Give train.micro_batch_size a number.", found)
        return None
    if not found:
        raise UserError(
            "not even one sample fits beside the optimizer's state. Try train.precision=auto or a smaller model."
        )
    log.info("train.micro_batch_size=auto found %d", found)
    return found


def _search(parts: Parts, loader: Loader, config: Config, precision: str, world: World) -> int | str:
    """Return the size, or why the search failed. Trials call no collective, so running out of memory blocks no rank."""
    whole = replace(config.train, micro_batch_size=None)
    share = training_sampler(loader.split, whole, config.seed, world.size).micro_batch_size
    buffers = Buffers(parts.modules)
    before = buffers.snapshot()

    def take_pass(size: int) -> None:
        sampler = training_sampler(
            loader.split, replace(whole, micro_batch_size=size, even_shares=False), config.seed, 1
        )
        micro_batch = sampler.micro_batches(0)[-1]
        if sampler.lengths is not None:
            micro_batch = replace(micro_batch, samples=np.full(size, sampler.lengths.argmax()))
        ballast = None if parts.sharding else _ballast(parts, config, world, accumulates=size < share)
        if (batch := loader.peek(micro_batch)) is not None:
            seed_micro_batch(micro_batch, world)
            task = parts.task.copied()
            batch = copy.deepcopy(world.upload(parts.arranger()(batch)))
            with parts.sharding.training_pass() if parts.sharding else nullcontext():
                with autocast(precision, world.device):
                    loss = task(parts.model, loader.finish(batch), None).loss
                loss.backward()
        del ballast

    # Only the sizes that cut a rank's share evenly make a difference.
    sizes = sorted({ceil_div(share, count) for count in range(1, share + 1)})
    found = 0
    if parts.sharding:
        found = _grow(take_pass, sizes, parts, config, world)
        buffers.restore(before)
        return found
    size = share
    while sizes:
        with world.slow_start():
            fits, problem = _attempt(functools.partial(take_pass, size))
            agreed = world.all_agree(fits)
            problem = world.first_problem(problem)
        for parameter in parts.trained().values():
            parameter.grad = None
        world.release_memory()
        buffers.restore(before)
        if problem:
            return problem
        found = size if agreed else found
        sizes = [other for other in sizes if (other > size if agreed else other < size)]
        size = sizes[len(sizes) // 2] if sizes else size
    return found


def _grow(take_pass: Callable[[int], None], sizes: list[int], parts: Parts, config: Config, world: World) -> int:
    """Try ever larger sizes, each only if the smaller ones predict that it fits. Running out would block the others."""
    assert parts.sharding
    world.release_memory()
    gradients = max(world.all_gather_object(sum(parts.sharding.own(p).nbytes for p in parts.trained().values())))
    room = (1 - _HEADROOM) * world.free_memory_bytes() - _state_copies(config) * gradients
    measured = [(0, gradients)]  # each size, and the memory that its pass has taken
    refuses_one = any(isinstance(module, torch.nn.BatchNorm1d) for module in parts.model.modules())
    size: int | None = sizes[min(refuses_one, len(sizes) - 1)]
    while size:
        world.forget_peak_memory()
        before = world.peak_memory_bytes()
        with world.slow_start():
            take_pass(size)
        measured.append((size, max(world.all_gather_object(world.peak_memory_bytes() - before))))
        for parameter in parts.trained().values():
            parameter.grad = None
        (small, less), (large, more), least_room = *measured[-2:], min(world.all_gather_object(room))
        fitting = [n for n in sizes if n > large and more + (more - less) / (large - small) * (n - large) <= least_room]
        size = max((n for n in fitting if n <= 2 * large), default=min(fitting, default=None))
    world.release_memory()
    return measured[-1][0]


def _state_copies(config: Config) -> int:
    """How many copies of the trained parameters the optimizer and the EMA hold."""
    return config.optimizer.moments + 2 * bool(config.train.ema_decay)


def _attempt(work: Callable[[], None]) -> tuple[bool, str | None]:
    """Return whether the work fits, and any other error. A bug in the model shows again in the first step."""
    try:
        work()
    except UserError:
        raise
    except Exception as error:
        return False, None if is_out_of_memory(error) else f"the search for a size failed ({headline(error)})"
    return True, None


def _ballast(parts: Parts, config: Config, world: World, accumulates: bool) -> torch.Tensor | None:
    """Allocate the extra memory that training will hold. A CUDA graph is left out: it can fall back to eager steps."""
    if not world.on_gpu:
        return None
    copies: float = _state_copies(config) + 2 * config.train.invariant
    copies += 1 + (config.distributed.compress != "none") / 2  # DDP's buckets, and their compressed copy
    # Until the last micro-batch, gradients add up outside the buckets, and so are there beside the next activations.
    copies += accumulates and world.size > 1 and not config.train.invariant
    size = (
        copies * sum(parameter.nbytes for parameter in parts.trained().values()) + _HEADROOM * world.free_memory_bytes()
    )
    return torch.empty(int(size), dtype=torch.uint8, device=world.device)

"""Prepares one batch of training images on the GPU and on the CPU, to compare their pixels and their speeds."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from trainer.errors import headline
from trainer.interfaces.split import EncodedSplit
from trainer.loader.base import load
from trainer.loader.resident import ResidentLoader, trial_micro_batch
from trainer.loader.sampler import MicroBatch
from trainer.loader.split import OpenSplit
from trainer.parallel.world import World

# The limit on a crop's mean difference, out of 255. Workers decode large photos at a reduced size, so details differ.
_MOST_DIFFERENCE = 10.0


class ImageTrial(NamedTuple):
    """How the GPU's images compare with the CPU's."""

    problem: str | None
    gpu_rate: float = 0.0  # images a second, on the rank's own thread
    cpu_rate: float = 0.0  # images a second, by all the workers that the rank would have
    difference: float = 0.0  # the largest mean difference of any crop

    def rates(self) -> str:
        return f"the GPU prepares {self.gpu_rate:,.0f} images a second and the CPU {self.cpu_rate:,.0f}"


def try_images(plain: OpenSplit, on_device: OpenSplit, workers: int, world: World) -> ImageTrial:
    """`on_device` is the same split, decoded on the GPU or cropped there from its cache. No other rank takes part."""
    with world.slow_start(), world.heartbeat.inside("resident" if on_device.resident else "decoding"):
        try:
            return _compare(plain, on_device, workers, world)
        except Exception as error:
            return ImageTrial(f"the trial on the GPU failed ({headline(error)})")


def _compare(plain: OpenSplit, on_device: OpenSplit, workers: int, world: World) -> ImageTrial:
    dataset = on_device.dataset
    if isinstance(dataset, EncodedSplit) and (problem := dataset.difference_from_pillow(world.device)):
        return ImageTrial(problem)
    micro_batch = trial_micro_batch(plain)
    prepare = _preparation(on_device, micro_batch, world)
    prepare()  # the first call loads kernels
    found, gpu_seconds = _timed(prepare, world)
    expected, cpu_seconds = _timed(lambda: load(plain, micro_batch).batch, world)
    if found[0].shape != expected[0].shape or not torch.equal(found[1].cpu(), expected[1]):
        return ImageTrial("the GPU and the CPU read different samples")
    difference = float((found[0].cpu().float() - expected[0]).abs().flatten(1).mean(1).max())
    problem = f"a crop differs from the CPU's by {difference:.1f} of 255" if difference > _MOST_DIFFERENCE else None
    count = len(micro_batch.samples)
    return ImageTrial(problem, count / gpu_seconds, workers * count / cpu_seconds, difference)


def _preparation(split: OpenSplit, micro_batch: MicroBatch, world: World) -> Callable[[], Any]:
    """Return a function that does the rank's own part of preparing the batch, without the workers' part."""
    if decode := split.decode_on_device:
        encoded = load(split, micro_batch).batch
        return lambda: world.on_side_stream(lambda: decode(encoded, world.device))[0]
    loader = ResidentLoader(split, world)
    return lambda: loader.gather(world.upload(loader.peek(micro_batch)))


def _timed(work: Callable[[], Any], world: World) -> tuple[Any, float]:
    torch.cuda.synchronize(world.device)
    started = time.perf_counter()
    result = work()
    torch.cuda.synchronize(world.device)
    return result, time.perf_counter() - started

"""Chooses where a job's training images are decoded, and how many loader workers it gets."""

import logging
import math
from dataclasses import replace

from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.interfaces.split import ImageSplit
from trainer.loader.image_trial import try_images
from trainer.loader.resident import fits
from trainer.loader.split import OpenSplit
from trainer.parallel.world import World

log = logging.getLogger(__name__)

_MOST_WORKERS = 16
_MOST_READERS = 3  # workers that only read files, which the GPU decodes
_UNKNOWN_SAMPLE_BYTES = 1 << 20


def settle_decoding(split: OpenSplit, wanted: str, config: Config, world: World, cores: float) -> tuple[OpenSplit, str]:
    """Return the training split to read, and the value of data.decode that the run keeps. Every rank must call it."""
    images = split.dataset
    if not isinstance(images, ImageSplit) or not images.is_augmented or wanted == "cpu":
        return split, wanted
    if wanted == "auto" and not world.on_gpu:
        return split, "cpu"
    if not config.train.fast_paths:
        return _on_the_cpu(split, wanted, "train.fast_paths is false")
    if problem := images.why_only_on_cpu():
        if wanted == "gpu":
            raise UserError(f"{problem}. Set data.decode=cpu.")
        return _on_the_cpu(split, wanted, problem)
    goes_by_speed = wanted == "auto" and not images.is_cached
    if goes_by_speed and (config.train.deterministic or config.train.invariant):
        return _on_the_cpu(split, wanted, "choosing by speed is not reproducible; set data.decode=gpu to use the GPU")
    if images.is_cached:
        on_device = replace(split, resident=images.cache_as_tensors())
        if not (world.all_agree(bool(on_device.resident)) and fits(on_device, config.loader.resident_share, world)):
            problem = "the cache has unreadable images, or takes more than loader.resident_share of the GPU's memory"
            return _on_the_cpu(split, wanted, problem)
    else:
        on_device = OpenSplit.of(images.encoded())
    if world.on_gpu:
        trial = try_images(split, on_device, decoding_workers(config, cores), world)
        problem = trial.problem
        if not problem and goes_by_speed and trial.gpu_rate <= trial.cpu_rate:
            problem = trial.rates()
        if found := world.first_problem(problem):
            world.heartbeat.give_up("decoding")
            return _on_the_cpu(split, wanted, found)
        world.release_memory()
    log.info("training images are %s on the device", "kept and cropped" if images.is_cached else "decoded and cropped")
    return on_device, "gpu"


def _on_the_cpu(split: OpenSplit, wanted: str, reason: str) -> tuple[OpenSplit, str]:
    level = logging.WARNING if wanted == "gpu" else logging.INFO
    log.log(level, "training images are prepared on the CPU and not on the device: %s", reason)
    return split, "cpu"


def decoding_workers(config: Config, cores: float) -> int:
    """Return how many workers could decode images at once for a rank that trains on a GPU."""
    wanted = config.data.get("workers", "auto")
    spare = max(math.floor(cores - 1), 1)
    return min(_MOST_WORKERS if wanted == "auto" else max(wanted, 1), spare)


def count_workers(
    config: Config, training: OpenSplit, batch_values: int | None, cores: float, shared_bytes: float, on_gpu: bool
) -> int:
    """Return the number of workers for this rank, which has `cores` cores and `shared_bytes` of /dev/shm to itself.

    `batch_values` is the number of input values in a micro-batch, if that is known.
    """
    wanted = config.data.get("workers", 0)
    size = config.train.micro_batch_size if isinstance(config.train.micro_batch_size, int) else config.train.batch_size
    # A worker holds its prefetched batches and the one it is making. Half of /dev/shm is left to NCCL and others.
    batch_bytes = batch_values or size * _UNKNOWN_SAMPLE_BYTES
    room = math.floor(shared_bytes / 2 / (config.loader.prefetch + 1) / batch_bytes)
    if wanted != "auto":
        if batch_values and wanted > 2 * room:
            log.warning("/dev/shm has room for about %d workers a rank. Enlarge it (docker --shm-size).", 2 * room)
        return wanted
    is_text = training.sample_lengths is not None and not (
        training.media_bytes and on_gpu
    )  # a CPU has no core to spare
    if training.resident or is_text or training.is_quick_to_read:
        return 0
    # On a GPU the rank itself keeps one core busy, and on a CPU most of them.
    by_cores = max(math.floor(cores - 1 if on_gpu else cores / 4), 1)
    by_cores = min(by_cores, _MOST_READERS if training.decode_on_device else _MOST_WORKERS)
    if room < by_cores:
        log.warning(
            "/dev/shm has room for only %d of %d workers a rank. Enlarge it (docker --shm-size).", room, by_cores
        )
    return min(by_cores, room)

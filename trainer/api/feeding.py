"""Settling how a job's data reaches the device: where images are decoded, and how many workers there are."""

import logging
import math
from dataclasses import replace

from trainer.config import Config
from trainer.data.device_decoding import EncodedImages
from trainer.data.images import Images
from trainer.data.samples import Packed
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.feed.resident import fits
from trainer.feed.split import OpenSplit

log = logging.getLogger(__name__)

_MOST_WORKERS, _MOST_READERS = 16, 3
_UNKNOWN_SAMPLE_BYTES = 1 << 20


def settle_decoding(split: OpenSplit, wanted: str, config: Config, world: World) -> tuple[OpenSplit, str]:
    """The training split as it is to be read, and the choice that the run keeps. A collective."""
    images = split.dataset
    if not isinstance(images, Images) or images.augmentation is None or wanted in ("cpu", "pillow"):
        return split, wanted
    if wanted == "auto" and not world.on_gpu:
        return split, "cpu"
    problem, on_device = None, split
    if images.augmentation.trivial_augment or images.shape[2] != 3:
        problem = "data.trivial_augment and grey inputs work only on the CPU"
        if wanted == "gpu":
            raise UserError(f"{problem}. Set data.decode=cpu.")
    elif images.is_cached:
        on_device = replace(split, resident=images.cache_as_tensors())
        if not (world.all_agree(bool(on_device.resident)) and fits(on_device, config.loader.resident_share, world)):
            problem = "the cache has unreadable images, or takes more than loader.resident_share of the GPU's memory"
    else:
        on_device = OpenSplit.of(encoded := EncodedImages(images))
        if wanted == "auto":
            with world.slow_start():
                problem = next(
                    filter(None, world.all_gather_object(encoded.difference_from_pillow(world.device))), None
                )
    if problem:
        log.info("training images are prepared on the CPU and not on the device: %s", problem)
        return split, "cpu"
    log.info("training images are %s on the device", "kept and cropped" if images.is_cached else "decoded and cropped")
    return on_device, "gpu"


def count_workers(
    config: Config, training: OpenSplit, batch_values: int | None, cores: float, shared_bytes: float, on_gpu: bool
) -> int:
    """`cores` and `shared_bytes` are this rank's share of the node's. `batch_values` are a micro-batch's, if known."""
    wanted = config.data.get("workers", 0)
    size = config.train.micro_batch_size if isinstance(config.train.micro_batch_size, int) else config.train.batch_size
    # One batch more than it loads ahead is in the making, and half the room is left to NCCL and other programs.
    room = math.floor(shared_bytes / 2 / (config.loader.prefetch + 1) / (batch_values or size * _UNKNOWN_SAMPLE_BYTES))
    if wanted != "auto":
        if batch_values and wanted > 2 * room:
            log.warning("/dev/shm has room for about %d workers a rank. Enlarge it (docker --shm-size).", 2 * room)
        return wanted
    if training.resident or training.sample_lengths is not None or isinstance(training.dataset, Packed):
        return 0
    # On a GPU the rank itself keeps one core busy, and on a CPU most of them.
    by_cores = max(math.floor(cores - 1 if on_gpu else cores / 4), 1)
    by_cores = min(by_cores, _MOST_READERS if training.decode_on_device else _MOST_WORKERS)
    if room < by_cores:
        log.warning(
            "/dev/shm has room for only %d of %d workers a rank. Enlarge it (docker --shm-size).", room, by_cores
        )
    return min(by_cores, room)

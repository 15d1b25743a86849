"""The doctor compares each fast path with the plain path, on this machine's GPUs.

The trials train a small job of their own, so they take seconds and cover every path, whatever the user's job uses.
"""

import copy
import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainer.assembly.data import build_source, open_split
from trainer.config.job import Job
from trainer.config.schema import Config, OptimizerConfig, TrainConfig
from trainer.data.image_folder import ImageFolder
from trainer.doctor.language_paths import language_trials
from trainer.errors import UserError, headline
from trainer.images.dataset import Images
from trainer.images.device_decoder import EncodedImages
from trainer.loader.choice import decoding_workers
from trainer.loader.image_trial import try_images
from trainer.loader.resident import ResidentLoader
from trainer.loader.split import OpenSplit
from trainer.models.convnet import ConvNet
from trainer.report.checks import Check
from trainer.runtime.session import Session
from trainer.training.trainer import Trainer

_SHARE = 16  # samples of a step for each rank
_FITTING = 6  # how many of them the cramped model takes at once
_WARM_UP_STEPS = 14  # a graph is replayed from the 13th step on
_TIMED_STEPS = 24
_PHOTOS = 32
_ALIKE = 1.15  # speeds within this ratio count as equal, since the timings are short
_REMEDY = "Set train.fast_paths=false, or turn off this one alone with {}."


class CrampedNet(ConvNet):
    """A model that really runs out of memory on more than a few samples, and takes none from other GPU users."""

    def forward(self, images: Tensor) -> Tensor:
        if self.training and len(images) > _FITTING:
            images.new_empty(1 << 42)
        return super().forward(images)


class _Run(NamedTuple):
    weights: list[Tensor]
    seconds: float  # for a step
    gave_way: dict[str, str | None]  # why each fast path was not taken
    micro_batch_size: int | None


def check_fast_paths(job: Job, session: Session, checks: list[Check]) -> None:
    if not (session.world.on_gpu and job.config.train.fast_paths):
        why = "train.fast_paths is false" if session.world.on_gpu else "they are for GPUs"
        checks.append(Check("fast paths", "pass", f"not tried, since {why}"))
        return
    with _trying("plain path", checks):
        plain = _train(job, session, lambda _: None)
    trials: dict[str, Callable[[str], Check]] = {
        "CUDA graph": lambda name: _verdict(
            name, plain, _train(job, session, _with_graph), path="graph", key="train.graph=false"
        ),
        "data on the GPU": lambda name: _verdict(
            name, plain, _train(job, session, _with_resident_data), path="resident", key="loader.resident_share=0"
        ),
        "marks": lambda name: _verdict(
            name, plain, _train(job, session, _with_marks), path="marks", key="watch.gpu_marks=false"
        ),
        "micro-batch search": lambda name: _search(name, job, session),
        "decoding on the GPU": lambda name: _decoding(name, job, session),
    }
    with _trying("plain language model", checks):
        trials |= language_trials(session)
    for name, trial in trials.items():
        with _trying(name, checks):
            everyones = session.world.all_gather_object(trial(name))
        checks.append(max(everyones, key=lambda check: ("pass", "warn", "fail").index(check.status)))
    session.world.forget_peak_memory()


@contextmanager
def _trying(name: str, checks: list[Check]) -> Iterator[None]:
    """Silence the trial's own messages, which the table repeats, and record an exception as a failed check."""
    logging.disable(logging.WARNING)
    try:
        yield
    except Exception as error:
        checks.append(Check(name, "fail", headline(error), "See the verdict below."))
        raise
    finally:
        logging.disable(logging.NOTSET)


def _with_graph(config: Config) -> None:
    config.train.graph = "auto"


def _with_resident_data(config: Config) -> None:
    config.loader.resident_share = 0.5


def _with_marks(config: Config) -> None:
    config.watch.gpu_marks = True


def _train(job: Job, session: Session, change: Callable[[Config], None]) -> _Run:
    """Train the small job with deterministic kernels, so that only a fast path can make the weights differ."""
    world = session.world
    steps = _WARM_UP_STEPS + _TIMED_STEPS
    config = Config(
        model={"_target_": "trainer.models.convnet.ConvNet"},
        data={"_target_": "trainer.data.mnist.MnistSample"},
        task={"_target_": "trainer.tasks.classification.Classification"},
        optimizer=OptimizerConfig("adamw", lr=1e-3),
        train=TrainConfig(_SHARE * world.size, steps_per_epoch=steps, graph=False, deterministic=True),
        watch=copy.copy(job.config.watch),
    )
    config.loader.resident_share = 0.0
    config.watch.gpu_marks = False
    config.distributed.pin_cores = job.config.distributed.pin_cores
    change(config)
    training = Trainer(Job("doctor", config, {}, None, {}, []), session)
    loader = training.loaders["train"]
    pending = []
    started = 0.0
    batches = loader.read(
        micro_batch
        for step in range(steps)
        for micro_batch in training.sampler.micro_batches(step, world.rank, world.size)
    )
    with world.slow_start():
        for step in range(steps):
            pending.append(training.step(step, batches))
            while len(pending) > (0 if step + 1 in (_WARM_UP_STEPS, steps) else world.steps_ahead):
                pending.pop(0).result()
            started = time.perf_counter() if step + 1 == _WARM_UP_STEPS else started
    seconds = (time.perf_counter() - started) / _TIMED_STEPS
    is_timed = bool(world.marks.seconds())
    gave_way = {
        "graph": training.step.graphed.summary().get("reason"),
        "resident": None if isinstance(loader, ResidentLoader) else "the GPU could not hold or gather the data",
        "marks": world.marks.problem or (None if is_timed else "they timed no step"),
    }
    weights = [parameter.detach().cpu() for parameter in training.state.trained.values()]
    session.cleanup.close()
    return _Run(weights, seconds, gave_way, training.config.train.micro_batch_size)


def _verdict(name: str, plain: _Run, fast: _Run, path: str, key: str, remark: str = "") -> Check:
    if not all(map(torch.equal, plain.weights, fast.weights)):
        return Check(name, "fail", "the weights DIFFER from the plain path's", _REMEDY.format(key))
    if reason := fast.gave_way.get(path):
        return Check(name, "warn", f"it gave way to the plain path, since {reason}", "Runs will do the same.")
    times = f"{1000 * fast.seconds:.2f} against {1000 * plain.seconds:.2f} ms a step"
    return Check(
        name, "pass", f"{remark}the same weights as the plain path; {_speed(plain.seconds / fast.seconds)}: {times}"
    )


def _speed(ratio: float) -> str:
    if abs(math.log(ratio)) < math.log(_ALIKE):
        return "about as fast"
    return f"{ratio:.1f} times as fast" if ratio > 1 else f"the plain path is {1 / ratio:.1f} times as fast"


def _search(name: str, job: Job, session: Session) -> Check:
    def run_with(size: int | str) -> _Run:
        def change(config: Config) -> None:
            config.model["_target_"] = f"{__name__}.CrampedNet"
            config.train.micro_batch_size = size

        return _train(job, session, change)

    given = run_with(_FITTING)
    found = run_with("auto")
    key = "a number for train.micro_batch_size"
    if found.micro_batch_size != _FITTING:
        return Check(
            name, "fail", f"it found {found.micro_batch_size}, and {_FITTING} samples fit", _REMEDY.format(key)
        )
    return _verdict(name, given, found, path="search", key=key, remark="it found the size that fits, and gives ")


def _decoding(name: str, job: Job, session: Session) -> Check:
    with tempfile.TemporaryDirectory(prefix="ddp-trainer-") as scratch:
        own = _own_photos(job)
        plain = own or _made_photos(Path(scratch))
        workers = decoding_workers(job.config if own else Config(), session.own_cores())
        trial = try_images(plain, OpenSplit.of(EncodedImages(plain.dataset)), workers, session.world)
    if trial.problem:
        return Check(name, "warn", f"it gave way to the plain path, since {trial.problem}", "Runs will do the same.")
    agreement = (
        f"crops of {'your' if own else 'generated'} photos are within {trial.difference:.1f} of 255 of the CPU's"
    )
    speeds = f"{trial.gpu_rate:,.0f} against {trial.cpu_rate:,.0f} images a second from {workers} worker(s)"
    return Check(name, "pass", f"{agreement}; {_speed(trial.gpu_rate / trial.cpu_rate)}: {speeds}")


def _own_photos(job: Job) -> OpenSplit | None:
    """The job's training images, if the GPU could decode them. Faults of the data have a check of their own."""
    config = job.config
    if "decode" not in config.data or config.data.get("cache") or config.data.get("trivial_augment"):
        return None
    with suppress(UserError):
        source = build_source(job)
        split = open_split(source, "train", source.describe({}))
        if split and isinstance(split.dataset, Images) and split.dataset.shape[2] == 3:
            return split
    return None


def _made_photos(folder: Path) -> OpenSplit:
    """Generate smooth pictures of the size that is usual in ImageNet."""
    random = np.random.default_rng(0)
    for number in range(_PHOTOS):
        path = folder / "photos" / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        blobs = Image.fromarray(random.integers(256, size=(30, 40, 3), dtype=np.uint8))
        blobs.resize((500, 375)).save(path, quality=90)
    source = ImageFolder(str(folder / "photos"), val_fraction=0, cache_dir=str(folder / "cache"))
    return OpenSplit.of(source.open("train", source.describe({})))

"""Chooses between DDP and sharding by the job's memory, and refuses a job that cannot fit."""

import logging
import math
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from torch import nn

from trainer.assembly.frozen import needs_reference
from trainer.assembly.memory.needs import GB, Need, in_gb, needs, table, useful_tokens
from trainer.assembly.memory.workload import Hardware, Workload, expected_style, frozen_companions, texts_in_a_sample
from trainer.assembly.model import build_model, build_outline, defers_weights, with_base_dtype
from trainer.checkpoint.weights import Weights
from trainer.config.job import Job
from trainer.config.options import is_hub_model
from trainer.config.schema import LEAST_AUTO_BATCH, Config
from trainer.errors import UserError, some
from trainer.optim.groups import freeze
from trainer.parallel.world import World
from trainer.protocols import DataInfo
from trainer.storage.files import PARTIAL

log = logging.getLogger(__name__)

_SHARING_SECONDS = 10  # a network file system may take a while to show a new file
_WORTH_MEASURING = 0.1  # the share of the memory from which a model's activations could change its strategy


def build_to_fit(
    job: Job, info: DataInfo, weights: Weights | None, whole: bool, precision: str, world: World
) -> tuple[nn.Module, Workload]:
    """Build the model. A hub model is measured before its weights are fetched, and gets them when it is placed."""
    hardware = Hardware.of(world)
    is_training = job.config.command in ("train", "doctor")
    config = job.config.with_settled({"batch_size": LEAST_AUTO_BATCH})
    style = expected_style(config, precision, world.on_gpu)
    if not is_hub_model(config.model):
        model = build_model(job, info, weights, whole)
        return model, Workload(model, config, style, hardware, is_training=is_training)
    job = with_base_dtype(job, weights, precision)
    outline = build_outline(job, info, is_known=bool(weights and whole), weights=weights)
    workload = Workload(outline, config, style, hardware, is_training=is_training)
    workload.frozen = frozen_companions(outline, is_training and needs_reference(job), [])
    with as_trained(outline, config):
        _refuse_if_too_large(job, workload, best_of(workload))
    return build_model(job, info, weights, whole, deferring=defers_weights(world), ranks=world), workload


def choose(job: Job, workload: Workload, world: World) -> Need:
    """Choose the strategy, or refuse the job. All ranks must call it."""
    with as_trained(workload.model, job.config):
        workload.guess_activations()
        if workload.is_training and not _has_room_to_spare(workload):
            workload.measure_activations()
        need = best_of(workload)
        _refuse_if_too_large(job, workload, need)
        _announce(job.config.distributed.strategy, need, needs(workload)[0], workload.hardware.room)
    if need.shard_ranks > 1 and job.config.command == "train":
        _require_shared_folder(job, world)
    return need


def _has_room_to_spare(workload: Workload) -> bool:
    """Whether even a generous guess changes nothing, so that the seconds of a measurement can be spared."""
    ddp = needs(workload)[0]
    room = workload.hardware.room
    if not workload.longest:
        return ddp.total < _WORTH_MEASURING * room and workload.config.train.activation_checkpointing != "auto"
    is_limited = workload.config.train.micro_batch_tokens == "auto" and ddp.passes.tokens != useful_tokens(workload)
    return ddp.fits(room) and not is_limited and ddp.passes.largest <= (ddp.passes.recompute_above or math.inf)


def best_of(workload: Workload) -> Need:
    """Return the need of the strategy that distributed.strategy names or would choose."""
    config = workload.config
    hardware = workload.hardware
    asked = config.distributed.strategy
    found = needs(workload)
    obstacles = _obstacles(config) if workload.is_training else []
    if config.model.get("quantize"):
        obstacles.append("model.quantize")
    if asked in ("fsdp", "hsdp") and obstacles:
        raise UserError(f"distributed.strategy={asked} cannot work with {some(obstacles)}. Leave one of them out.")
    shard_ranks = config.distributed.shard_ranks or hardware.node_ranks
    if asked == "hsdp" and hardware.ranks > 1 and hardware.ranks % shard_ranks:
        raise UserError(f"distributed.shard_ranks={shard_ranks} does not divide the {hardware.ranks} ranks.")
    if asked != "auto":  # hsdp on one node is fsdp
        return next((need for need in found if need.strategy == asked), found[-1 if shard_ranks > 1 else 0])
    allowed = found[:1] if obstacles else found
    fitting = [need for need in allowed if need.fits(hardware.room)]
    # Sharding costs less time than recomputing in every pass does.
    preferred = [need for need in fitting if need.passes.recompute_above]
    return next(iter(preferred or fitting), min(allowed, key=lambda need: need.total))


def _refuse_if_too_large(job: Job, workload: Workload, need: Need) -> None:
    hardware = workload.hardware
    # A pass of several samples may never come, or can be made smaller. The longest sample is sure to come.
    is_unavoidable = workload.has_lengths and need.passes.largest == workload.longest
    is_sure = is_unavoidable and hardware.on_gpu and workload.activations and workload.activations.is_measured
    size = need.total if is_sure else need.state
    what = "the job" if is_sure else "the model's state"
    # A host can swap, and its free memory varies, so there only what is far too large is refused.
    if size > hardware.room * (1 if hardware.on_gpu else 2):
        raise UserError(
            f"{what} takes {in_gb(size)} GB a rank under {need.strategy}, and a rank has "
            f"{in_gb(hardware.room)} GB. {advice(job, workload)}\n{table(needs(workload), hardware.room)}"
        )


@contextmanager
def as_trained(model: nn.Module, config: Config) -> Iterator[None]:
    """Apply optimizer.freeze within the block. Freezing for good comes later, after the modes are set."""
    before = {parameter: parameter.requires_grad for parameter in model.parameters()}
    with suppress(UserError):  # a pattern may be for the task, and a wrong one is refused later
        freeze(model, config.optimizer)
    try:
        yield
    finally:
        for parameter, trained in before.items():
            parameter.requires_grad = trained


def _obstacles(config: Config) -> list[str]:
    """Name the settings in use that a sharded run cannot have."""
    present = {
        "train.invariant": config.train.invariant,
        "distributed.zero": config.distributed.zero,
        "distributed.compress": config.distributed.compress != "none",
        "log.histograms": config.log.histograms,
        f"train.compile_mode={config.train.compile_mode}": config.train.compiles_graphs,
    }
    return [key for key, is_set in present.items() if is_set]


def _announce(asked: str, need: Need, ddp: Need, room: float) -> None:
    if need.shard_ranks > 1:
        why = f", since DDP would take {in_gb(ddp.total)} of a rank's {in_gb(room)} GB" if asked == "auto" else ""
        log.info(
            "%s shards the model over %d ranks%s; a rank's share of its state is %.3g GB",
            need.strategy,
            need.shard_ranks,
            why,
            need.state / GB,
        )
    elif asked in ("fsdp", "hsdp"):
        log.info("distributed.strategy=%s has only one rank to shard over, so each holds the whole model", asked)


def advice(job: Job, workload: Workload) -> str:
    """Name the keys, or the number of ranks, with which the job would fit."""
    config = workload.config
    hardware = workload.hardware

    def fits(changed: Workload) -> bool:
        options = needs(changed)[: 1 if changed.config.model.get("quantize") else None]
        return any(need.fits(hardware.room) for need in options)

    def on(ranks: int) -> Workload:
        return replace(workload, hardware=replace(hardware, ranks=ranks))

    ways = []
    blocking = _obstacles(config)
    if config.distributed.strategy == "ddp":
        blocking.append("distributed.strategy=ddp")
    if blocking and fits(workload):
        ways.append(f"without {' and '.join(blocking)}")
    for options in (_with_smaller_passes(workload), _with_a_smaller_model(job, workload)):
        ways += [f"with {keys}" for keys, changed in options if fits(changed)][:1]
    counts = (2**power for power in range(1, 14) if 2**power > hardware.ranks)
    if enough := next((count for count in counts if fits(on(count))), None):
        ways.append(f"on {enough} ranks")
    if not ways:
        return "It needs devices with more memory, or smaller blocks in distributed.blocks."
    return f"It would fit {', or '.join(ways)}."


def _with_smaller_passes(workload: Workload) -> Iterator[tuple[str, Workload]]:
    if not (workload.longest and workload.activations):
        return
    train = workload.config.train
    keys = [
        key for key in ("activation_checkpointing", "micro_batch_tokens") if getattr(train, key) not in ("auto", True)
    ]
    automatic: dict[str, Any] = dict.fromkeys(keys, "auto")
    changed = replace(workload, config=replace(workload.config, train=replace(train, **automatic)))
    words = [f"train.{key}=auto" for key in keys]
    if words:
        yield " ".join(words), changed
    texts = texts_in_a_sample(workload.config)
    for length in (length for length in (16384, 8192, 4096, 2048, 1024, 512) if length * texts < workload.longest):
        yield " ".join([*words, f"data.max_length={length}"]), replace(changed, longest=length * texts)


def _with_a_smaller_model(job: Job, workload: Workload) -> Iterator[tuple[str, Workload]]:
    config = workload.config
    settings: dict[str, Any] = {}
    if not (is_hub_model(config.model) and config.model.get("pretrained") and workload.is_training):
        return
    is_narrowed = config.model.get("dtype") == "auto" and workload.style.precision == "bf16"
    for key, value in (("lora_rank", 16), ("dtype", "bfloat16"), ("quantize", "nf4")):
        if config.model.get(key) in (None, "auto", "float32") and not (key == "dtype" and is_narrowed):
            settings[key] = value
            changed = replace(job, config=replace(config, model={**config.model, **settings}))
            outline = build_outline(
                with_base_dtype(changed, None, workload.style.precision), DataInfo(), is_known=False
            )
            teachers = [module for module in workload.frozen if module is not workload.model]
            words = " ".join(f"model.{key}={value}" for key, value in settings.items())
            yield words, replace(workload, model=outline, config=changed.config, frozen=teachers)


def _require_shared_folder(job: Job, world: World) -> None:
    """Every rank writes a part of each checkpoint, so all must see one run.dir."""
    assert job.folder
    token = job.folder.path / world.on_first(lambda: f".{secrets.token_hex(8)}{PARTIAL}")
    world.on_first(token.touch)
    deadline = time.monotonic() + _SHARING_SECONDS
    while not token.exists() and time.monotonic() < deadline:
        world.heartbeat.tick()
        time.sleep(0.1)
    blind = [rank for rank, sees in enumerate(world.all_gather_object(token.exists())) if not sees]
    world.on_first(token.unlink)
    if blind:
        raise UserError(
            f"rank {some(blind)} does not see rank 0's run.dir={job.folder.path}, and a sharded run needs one file "
            "system for all. Name a folder that every node has mounted."
        )

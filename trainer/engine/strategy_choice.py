"""Chooses between DDP and sharding by the model's size, and refuses a job that cannot fit."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from torch import nn

from trainer.checkpoint.weights import Weights
from trainer.config.job import Job
from trainer.config.schema import Config, is_hub_model
from trainer.engine.memory import GB, Need, needs, table
from trainer.engine.parts import build_model, build_outline
from trainer.errors import UserError, some
from trainer.optim.groups import freeze
from trainer.parallel.world import World
from trainer.protocols import DataInfo
from trainer.storage.files import PARTIAL

log = logging.getLogger(__name__)

USABLE = 0.75  # the share of a device's memory that the state may take; the rest is for activations
_SHARING_SECONDS = 10  # a network file system may take a while to show a new file


def build_to_fit(
    job: Job, info: DataInfo, weights: Weights | None, whole: bool, world: World
) -> tuple[nn.Module, Need]:
    """Build the model and choose its strategy. A hub model is measured before its weights are loaded."""
    if not is_hub_model(job.config.model):
        model = build_model(job, info, weights, whole)
        return model, choose(job, model, world)
    need = choose(job, build_outline(job, info, is_known=bool(weights and whole)), world)
    return build_model(job, info, weights, whole, deferring=need.shard_ranks > 1), need


def choose(job: Job, model: nn.Module, world: World) -> Need:
    with as_trained(model, job.config):
        return _choose(job, model, world)


def _choose(job: Job, model: nn.Module, world: World) -> Need:
    config, asked = job.config, job.config.distributed.strategy
    is_training, room = config.command == "train", min(world.all_gather_object(world.memory_bytes()))
    found = needs(model, config, world.size, world.local_size, is_training)
    by_name, obstacles = {need.strategy: need for need in found}, _obstacles(config) if is_training else []
    obstacles += ["model.quantize"] * bool(config.model.get("quantize"))
    if asked in ("fsdp", "hsdp") and obstacles:
        raise UserError(f"distributed.strategy={asked} cannot work with {some(obstacles)}. Leave one of them out.")
    shard_ranks = config.distributed.shard_ranks or world.local_size
    if asked == "hsdp" and world.size > 1 and world.size % shard_ranks:
        raise UserError(f"distributed.shard_ranks={shard_ranks} does not divide the {world.size} ranks.")
    if asked == "auto":
        allowed = found[:1] if obstacles else found
        need = next((need for need in allowed if need.total <= USABLE * room), min(allowed, key=lambda n: n.total))
    else:
        need = by_name.get(asked) or found[-1 if shard_ranks > 1 else 0]  # hsdp on one node is fsdp
    # A host can swap, and its free memory varies, so there only what is far too large is refused.
    if need.state > room * (1 if world.on_gpu else 2):
        raise UserError(
            f"the model's state takes {need.state / GB:.3g} GB a rank under {need.strategy}, and a rank has "
            f"{room / GB:.3g} GB. {advice(job, model, world.size, world.local_size, room)}\n"
            + table(found, USABLE * room)
        )
    _announce(asked, need, found[0], room, world)
    if need.shard_ranks > 1 and is_training:
        _require_shared_folder(job, world)
    return need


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
    present = {
        "train.invariant": config.train.invariant,
        "distributed.zero": config.distributed.zero,
        "distributed.compress": config.distributed.compress != "none",
        "log.histograms": config.log.histograms,
        f"train.compile_mode={config.train.compile_mode}": config.train.compiles_graphs,
    }
    return [key for key, is_set in present.items() if is_set]


def _announce(asked: str, need: Need, ddp: Need, room: float, world: World) -> None:
    if need.shard_ranks > 1:
        why = f", since DDP would take {ddp.total / GB:.3g} of a rank's {room / GB:.3g} GB" * (asked == "auto")
        log.info(
            "%s shards the model over %d ranks%s; a rank's share of its state is %.3g GB",
            need.strategy,
            need.shard_ranks,
            why,
            need.state / GB,
        )
    elif asked in ("fsdp", "hsdp"):
        log.info("distributed.strategy=%s has only one rank to shard over, so each holds the whole model", asked)


def advice(job: Job, model: nn.Module, ranks: int, node_ranks: int, room: float) -> str:
    """Name the keys, or the number of ranks, with which the state would fit."""
    config, is_training = job.config, job.config.command in ("train", "estimate")

    def fits(model: nn.Module, config: Config, ranks: int) -> bool:
        options = needs(model, config, ranks, min(node_ranks, ranks), is_training)
        return any(need.total <= USABLE * room for need in (options[:1] if config.model.get("quantize") else options))

    def ways() -> Iterator[str]:
        blocking = [*_obstacles(config), *["distributed.strategy=ddp"] * (config.distributed.strategy == "ddp")]
        if blocking and fits(model, config, ranks):
            yield f"without {' and '.join(blocking)}"
        if enough := next((ranks << more for more in range(1, 11) if fits(model, config, ranks << more)), None):
            yield f"on {enough} ranks"
        settings = {}
        for key, value in (
            (("lora_rank", 16), ("dtype", "bfloat16"), ("quantize", "nf4")) if is_hub_model(config.model) else ()
        ):
            if config.model.get(key) in (None, "float32") and config.model.get("pretrained") and is_training:
                settings[key] = value
                changed = replace(config, model={**config.model, **settings})
                if fits(build_outline(replace(job, config=changed), DataInfo(), is_known=False), changed, ranks):
                    yield "with " + " ".join(f"model.{key}={value}" for key, value in settings.items())
                    return

    found = list(ways())
    return f"It would fit {', or '.join(found)}." if found else "Name smaller blocks in distributed.blocks."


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

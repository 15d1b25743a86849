"""command=estimate: the memory that each strategy needs, from the model's config alone."""

import logging

from torch import nn

from trainer.config.job import Job
from trainer.config.schema import is_hub_model
from trainer.engine.memory import GB, needs, table
from trainer.engine.parts import build_outline, build_source
from trainer.engine.strategy_choice import USABLE, advice, as_trained
from trainer.parallel.world import World
from trainer.protocols import DataInfo
from trainer.runtime.session import Session

log = logging.getLogger(__name__)

_NODE_RANKS = 8


def run(job: Job, session: Session) -> int:
    session.world.on_first(lambda: _report(job, session))
    return 0


def _report(job: Job, session: Session) -> None:
    info = DataInfo() if is_hub_model(job.config.model) else build_source(job).describe({})
    with as_trained(model := build_outline(job, info, is_known=job.saved is not None), job.config):
        _show(job, model, session.world)


def _show(job: Job, model: nn.Module, world: World) -> None:
    config = job.config
    ranks = config.estimate.ranks or world.size
    node_ranks = min(ranks, _NODE_RANKS) if config.estimate.ranks else world.local_size
    room = config.estimate.gpu_gb * GB if config.estimate.gpu_gb else world.memory_bytes()
    found = needs(model, config, ranks, node_ranks)[: 1 if config.model.get("quantize") else None]
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in model.parameters()]
    log.info(
        f"{sum(size for size, _ in sizes):,} parameters ({sum(size for size, trained in sizes if trained):,} trained) "
        f"on {ranks} rank{'s' * (ranks > 1)} with {room / GB:.3g} GB each"
    )
    log.info("%s", table(found, USABLE * room))
    log.info(f"Activations come on top, so the state fits if it takes at most {USABLE:.0%} of a rank's memory.")
    if fitting := next((need for need in found if need.total <= USABLE * room), None):
        log.info("distributed.strategy=auto would choose %s.", fitting.strategy)
    else:
        log.info("%s", advice(job, model, ranks, node_ranks, room))

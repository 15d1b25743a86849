"""command=estimate: the memory and the disk that a job needs, without reading any weights."""

import logging
from dataclasses import replace

from torch import nn

from trainer.assembly.companions import companion_outlines
from trainer.assembly.data import build_source, open_split
from trainer.assembly.frozen import needs_reference
from trainer.assembly.memory.needs import GB, USABLE, Need, checkpoint_bytes, describe, host_bytes, in_gb, needs, table
from trainer.assembly.memory.workload import (
    Hardware,
    Workload,
    expected_style,
    frozen_companions,
    longest_allowed,
    longest_sample,
)
from trainer.assembly.model import build_outline, with_base_dtype
from trainer.assembly.parts import build_task
from trainer.assembly.strategy import advice, as_trained, best_of
from trainer.assembly.task import configured_needs
from trainer.config.job import Job
from trainer.config.options import is_hub_model, is_option
from trainer.config.schema import LEAST_AUTO_BATCH
from trainer.interfaces.model import give_tokenizer
from trainer.loader.sampler import batch_size_for
from trainer.protocols import DataInfo
from trainer.runtime.session import Session

log = logging.getLogger(__name__)

_NODE_RANKS = 8


def run(job: Job, session: Session) -> int:
    hardware = Hardware.of(session.world)
    precision = session.precision(job.config)
    asked = job.config.estimate
    if asked.ranks:
        hardware = replace(hardware, ranks=asked.ranks, node_ranks=min(asked.ranks, _NODE_RANKS))
    if asked.gpu_gb:
        precision = "bf16" if job.config.train.precision == "auto" and not hardware.on_gpu else precision
        hardware = replace(hardware, room=asked.gpu_gb * GB, on_gpu=True)
    session.world.on_first(lambda: _report(job, precision, hardware))
    return 0


def workload_of(job: Job, precision: str, hardware: Hardware) -> Workload:
    """Without training data, assume the longest sample that the settings allow, and the smallest automatic batch."""
    job = with_base_dtype(job, None, precision)
    config = job.config
    is_hub = is_hub_model(job.config.model)
    has_data = not is_hub or config.data.get("train") is not None
    source = build_source(job) if has_data else None
    info = source.describe({}) if source else DataInfo()
    model = build_outline(job, info, is_known=job.saved is not None, with_tokenizer=has_data)
    give_tokenizer(info, model)
    split = open_split(source, "train", info) if source and info.tokenizer is not None else None
    return Workload(
        model,
        config.with_settled({"batch_size": batch_size_for(len(split)) if split else LEAST_AUTO_BATCH}),
        expected_style(config, precision, hardware.on_gpu),
        hardware,
        frozen=frozen_companions(model, needs_reference(job), _teachers(job, info, precision)),
        longest=longest_sample(config, model, split) if split else longest_allowed(config, model),
        has_lengths=split is not None and split.sample_lengths is not None,
        input_shape=info.input_shape,
    )


def _teachers(job: Job, info: DataInfo, precision: str) -> list[nn.Module]:
    needs = configured_needs(job.config)
    if is_option("task", job.config.task) and not (needs and needs.scoring):  # others may need the data to be built
        return []
    task = build_task(job, info)
    return [*task.frozen.values(), *companion_outlines(task.built_in, job, precision)]


def _report(job: Job, precision: str, hardware: Hardware) -> None:
    workload = workload_of(job, precision, hardware)
    with as_trained(workload.model, job.config):
        workload.measure_activations()
        total = sum(parameter.numel() for parameter in workload.model.parameters())
        trained = sum(parameter.numel() for parameter in workload.model.parameters() if parameter.requires_grad)
        ranks = f"{hardware.ranks} ranks" if hardware.ranks > 1 else "1 rank"
        log.info(
            f"{total:,} parameters ({trained:,} trained) in {precision}, on {ranks} with "
            f"{in_gb(hardware.room)} GB each, in batches of {workload.config.train.batch_size}"
        )
        log.info("%s", table(needs(workload)[: 1 if job.config.model.get("quantize") else None], hardware.room))
        _conclude(job, workload, best_of(workload))


def _conclude(job: Job, workload: Workload, need: Need) -> None:
    if workload.activations is None:
        log.info("Activations come on top: they are known only for texts, and for models that take one tensor.")
    elif not workload.activations.is_measured:
        log.info("The activations are a generous guess, since this model does not run on fake tensors.")
    if need.total > workload.hardware.room:
        log.info("It does not fit. %s", advice(job, workload))
        return
    if not need.fits(workload.hardware.room):
        log.info(f"It takes more than {USABLE:.0%} of the memory, and so may run out. {advice(job, workload)}")
    passes = f": {describe(need.passes)}" if workload.longest else ""
    log.info("distributed.strategy=%s would choose %s%s.", job.config.distributed.strategy, need.strategy, passes)
    if need.sampling.tokens:
        cache = f"up to {need.sampling.tokens:,} tokens at once, and takes {in_gb(need.sampling.memory)} GB"
        log.info("Sampling holds %s of the memory that the passes use afterwards.", cache)
    at_start, saving = host_bytes(workload, need)
    log.info(f"A node's host needs {in_gb(at_start)} GB more at the start, and {in_gb(saving)} GB while it saves.")
    size = checkpoint_bytes(workload)
    keep = job.config.checkpoint.keep
    log.info(  # best.pt may be an older one, and one more is being written
        f"A checkpoint takes {in_gb(size)} GB of the disk, and with checkpoint.keep={keep} the run takes up to "
        f"{in_gb((keep + 2) * size)} GB."
    )

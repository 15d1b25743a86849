"""export.dtype: rounds a model's weights, and says what that costs."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer.assembly.data import build_source, names_of, open_split
from trainer.assembly.for_inference import Trained
from trainer.assembly.task import BoundTask
from trainer.config.job import Job
from trainer.config.schema import require
from trainer.errors import UserError
from trainer.interfaces.task import Setup
from trainer.loader.base import load
from trainer.loader.sampler import MicroBatch
from trainer.protocols import WholeBatch, report_progress
from trainer.tasks.causal_lm import CausalLM
from trainer.tasks.preference import PreferenceTask
from trainer.tasks.seq2seq import Seq2Seq

log = logging.getLogger(__name__)

_TYPES = ("float32", "bfloat16", "float16")
_SAMPLES = 32  # few, since an export runs on the CPU
_AT_ONCE = 4


def dtype_of(job: Job) -> torch.dtype:
    name = job.config.export.dtype
    require(name in _TYPES, "export.dtype", name, "float32, bfloat16 or float16")
    return getattr(torch, name)


@torch.no_grad()
def round_weights(job: Job, parts: Trained, model: nn.Module, parameters: list[nn.Parameter]) -> None:
    """Give the parameters the values that they have in export.dtype. They stay in float32."""
    dtype = dtype_of(job)
    if dtype == torch.float32:
        return
    try:
        batches = _validation_batches(job, parts)
        reason = "the run has no validation data"
    except UserError as error:  # an export needs no data
        batches = []
        reason = str(error)
    before = _loss(parts, model, batches) if batches else None
    for parameter in parameters:
        if not parameter.copy_(parameter.to(dtype)).isfinite().all():
            raise UserError(f"the weights do not fit into export.dtype={job.config.export.dtype}. Leave it out.")
    if before is None:
        log.info("what export.dtype=%s costs in validation loss is not measured: %s", job.config.export.dtype, reason)
    else:
        after = _loss(parts, model, batches)
        log.info(
            "export.dtype=%s changes the validation loss from %.6g to %.6g, on up to %d samples",
            *(job.config.export.dtype, before, after, _SAMPLES),
        )


@contextmanager
def narrowed(parameters: list[nn.Parameter], dtype: torch.dtype) -> Iterator[None]:
    """Hold the parameters in `dtype` while they are saved. Buffers keep their precision."""
    wide = [parameter.data for parameter in parameters]
    for parameter in parameters:
        parameter.data = parameter.data.to(dtype)
    try:
        yield
    finally:
        for parameter, values in zip(parameters, wide, strict=True):
            parameter.data = values


def _validation_batches(job: Job, parts: Trained) -> list[Any]:
    source = build_source(job)
    if record := parts.checkpoint.get("data"):
        source.recall(record, "evaluate")
    name = next(iter(names_of("val", source.split_names)), "val")
    split = open_split(source, name, parts.info)
    if split is None:
        return []
    split.without_augmentation()
    size = _SAMPLES if isinstance(parts.task.source, WholeBatch) else _AT_ONCE
    if split.is_stream:
        samples = list(itertools.islice(split.dataset, _SAMPLES))
        batches = [split.collate_samples(samples[start : start + size]) for start in range(0, len(samples), size)]
    else:
        chosen = np.unique(np.linspace(0, len(split) - 1, _SAMPLES).astype(np.int64))
        groups = (chosen[start : start + size] for start in range(0, len(chosen), size))
        batches = [load(split, MicroBatch(0, 0, group, 0)).batch for group in groups]
    return [split.finish_on_device(batch) for batch in batches if batch is not None]


def _loss(parts: Trained, model: nn.Module, batches: list[Any]) -> float | None:
    task = parts.task
    if isinstance(task.source, PreferenceTask):
        # A reference is no part of the export, so this is the loss of the answers.
        task = BoundTask.of(CausalLM(parts.info))
    elif isinstance(task.source, Seq2Seq) and not task.is_users:
        task = BoundTask.of(Seq2Seq(parts.info, metric=None))
    total = weight = 0.0
    with ExitStack() as undo:
        config = replace(parts.config, command="predict")  # it needs none of the trials of training
        task.built_in.prepare(model, Setup(config, torch.device("cpu"), is_sharded=False, agree=_alone, undo=undo))
        for batch in batches:
            outcome: Any = task(model, batch, None)
            if outcome.loss is None:
                return None
            total += float(outcome.loss)
            weight += float(outcome.weight)
            report_progress()
    return total / weight if weight else None


def _alone(holds: bool) -> bool:
    """One rank makes an export, so what holds for it holds for all."""
    return holds

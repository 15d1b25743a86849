"""What a run says when it starts and when it ends."""

import logging
import shlex
from typing import Any

from torch import nn
from tqdm import tqdm

from trainer.assembly.modes import is_random_or_batchwise
from trainer.compat.transformers import has_extra_loss
from trainer.config.job import Job
from trainer.config.schema import Config
from trainer.interfaces.model import quantized_size
from trainer.loader.order import MixedOrder
from trainer.loader.sampler import BatchSampler, ceil_div
from trainer.parallel.sync_batchnorm import sync_norms
from trainer.report.console import format_metrics, format_speed
from trainer.state.train_state import TrainState
from trainer.step.cuda_graph.graphed_step import OWN_CODE
from trainer.storage.files import read_json
from trainer.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def introduce(job: Job, state: TrainState, sampler: BatchSampler, precision: str, last_step: int) -> None:
    step = state.progress.step
    ranks = state.strategy.world.size
    micro_batches = max(ceil_div(sampler.batch_size, sampler.micro_batch_size), len(sampler.dealt(step, 0, 1)))
    samples = "a stream of" if state.stream else f"{sampler.size:,}"
    noun = "micro-batches" if micro_batches > 1 else "micro-batch"
    log.info("run folder: %s", job.config.run.dir)
    log.info(
        f"{_count_parameters(state)}, {samples} training samples, {sampler.steps_per_epoch:,} steps an epoch; "
        f"batch {sampler.batch_size} in {micro_batches} {noun}, {precision}"
    )
    if ranks > 1 and not job.config.train.invariant:
        _say_what_depends_on_ranks(state.model)
    _name_optimizer(job)
    size = state.facts["settled"].get("micro_batch_size")
    if step and size and job.config.train.micro_batch_size == "auto":
        log.info("train.micro_batch_size=auto keeps the %d that the run found. Lower it if memory is short.", size)
    if state.stream:
        log.info("%s", state.stream.promises())
    if isinstance(sampler.order, MixedOrder):
        log.info("%s", sampler.order.describe(sum(sampler.span(last_step - 1))))
    if micro_batches < ranks:
        remedy = "Raise train.batch_size or lower train.micro_batch_size."
        log.warning("only %d of %d ranks get samples. %s", micro_batches, ranks, remedy)
    _warn_of_lone_sample(state.model, sampler)
    if step >= last_step:
        log.info("the run has taken its %d steps; raise train.epochs or train.max_steps to extend it", step)
    elif step:
        log.info("continuing from step %d", step)


def _count_parameters(state: TrainState) -> str:
    total = sum(parameter.numel() for parameter in state.model.parameters())
    total += quantized_size(state.model)
    is_sharded = state.strategy.shard_count > 1  # the state then has only this rank's rows
    trained_parameters = state.strategy.replica.trained if is_sharded else state.trained.values()
    trained = sum(parameter.numel() for parameter in trained_parameters)
    if trained < total:
        return f"{total:,} parameters ({trained:,} trained)"
    return f"{total:,} parameters"


def _say_what_depends_on_ranks(model: nn.Module) -> None:
    if any(map(is_random_or_batchwise, model.modules())):
        log.info(
            "dropout, BatchNorm and spectral norms work on micro-batches, so this model's results depend on the number "
            "of ranks. With train.invariant=true they do not."
        )
    if has_extra_loss(model):
        log.info(
            "the router's loss is taken over a micro-batch, so this model's results depend on the number of ranks. "
            "With train.invariant=true they do not."
        )


def _warn_of_lone_sample(model: nn.Module, sampler: BatchSampler) -> None:
    smallest = min(len(micro_batch.samples) for micro_batch in sampler.micro_batches(sampler.steps_per_epoch - 1))
    has_flat_norm = any(type(module) is nn.BatchNorm1d for module in model.modules())
    if smallest == 1 and has_flat_norm and not sync_norms(model):
        log.warning(
            "each epoch ends in a micro-batch of one sample, which BatchNorm1d refuses. Set train.drop_last=true."
        )


def _name_optimizer(job: Job) -> None:
    config = job.config
    values = {
        "optimizer": config.targets.get("optimizer", {}).get("_target_", config.optimizer.name),
        "optimizer.lr": config.optimizer.lr,
        "schedule": config.targets.get("schedule", {}).get("_target_", config.schedule.name),
    }
    text = " ".join(f"{key}={value}" for key, value in values.items())
    unset = [key for key in values if key not in job.overrides and key not in job.suited]
    if unset and not job.saved and {"model", "model._target_"} & job.overrides.keys():
        text += f" (a default, and not chosen for this model: {', '.join(unset)})"
    log.info("%s", text)


def summarize(folder: RunFolder, config: Config, ended_early: bool) -> None:
    summary = read_json(folder.summary)
    if not summary:
        return
    best = summary.get("best", {})
    duration = tqdm.format_interval(summary.get("seconds", 0))
    lines = [f"{summary['status']} at step {summary['step']} after {duration}"]
    if speed := summary["samples_per_second"]:
        lines[0] += f", {format_speed(speed)} samples/s"
    if ended_early:
        lines[0] += ", stopped early by train.patience or a hook"
    splits = ("val", "val_averaged", "test", "test_averaged")
    for split in filter(summary.get, splits):
        sets = {f"{split}/{name}": each for name, each in summary[split].items() if isinstance(each, dict)}
        lines += [f"  {name}: {format_metrics(each)}" for name, each in (sets or {split: summary[split]}).items()]
    if best.get("value") is not None:
        lines.append(f"  best.pt: step {best['step']}, with the {best['of']}, {best['value']:.5g}")
        if summary.get("test") and best["step"] != summary["step"]:
            lines.append(f"  the test scores are those of best.pt, and the val scores those of step {summary['step']}")
    if summary.get("skipped_steps"):
        lines.append(f"  skipped steps: {summary['skipped_steps']}")
    if bound := summary.get("bound_by"):
        remedies = " or ".join(_remedies(bound, config, summary))
        lines.append(f"  bound by {bound}" + (f": try {remedies}" if remedies else ""))
    if summary["status"] == "interrupted":
        lines.append(f"  to continue: {shlex.quote(f'run.dir={folder.path}')}")
    lines.append(f"  tensorboard --logdir {shlex.quote(str(folder.tensorboard))}")
    log.info("%s", "\n".join(lines))


def _remedies(bound: str, config: Config, summary: dict[str, Any]) -> list[str]:
    """Return what may help with this bound, and is not in use yet."""
    larger_batch = {"a larger train.batch_size": True}
    is_chosen = "precision" in summary["settled"] or config.train.precision != "fp32"
    helps = {
        "loading": {"more data.workers": True, "data.cache=true": config.data.get("cache") is False},
        "launching": {"train.graph=true": summary["graph"].get("reason") == OWN_CODE, **larger_batch},
        "computing": {"train.precision=auto": not is_chosen, "train.compile=true": not config.train.compile},
        "sampling": {"a lower task.max_new_tokens": True, **larger_batch},
        "reward": {"an async reward function": True},
        "communication": {
            "distributed.compress=bf16": config.distributed.compress == "none" and not config.train.invariant,
            **larger_batch,
        },
    }
    return [remedy for remedy, applies in helps[bound].items() if applies]

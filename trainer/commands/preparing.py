"""From a config, and a checkpoint if there is one, to a run that is ready for its next step."""

import logging
from typing import Any

from torch import nn

from trainer.cli.jobs import Job
from trainer.commands.context import Context
from trainer.commands.continuing import review_config, review_data
from trainer.commands.parts import Parts, build_model, build_source, build_task, open_split, place, trial_pass
from trainer.config import Config
from trainer.engine.average import Average
from trainer.engine.evaluation import Evaluator
from trainer.engine.loader import Loader
from trainer.engine.optimizer import freeze
from trainer.engine.plan import training_plan
from trainer.engine.progress import Progress
from trainer.engine.state import TrainingState
from trainer.engine.step import Stepper
from trainer.errors import UserError
from trainer.protocols import DataInfo
from trainer.storage.weights import RUN_WEIGHTS, Weights, load_weights, read_weights

log = logging.getLogger(__name__)


def prepare(
    job: Job, context: Context, checkpoint: dict[str, Any] | None = None
) -> tuple[TrainingState, Evaluator, dict[str, Loader]]:
    config, world = job.config, context.world
    weights: Weights | None
    if checkpoint:
        review_config(job, checkpoint)
        weights = Weights("the run's checkpoint", checkpoint["model"], DataInfo(**checkpoint["info"]))
    else:
        weights = world.on_first(lambda: _starting_weights(config))
    source = build_source(config)
    known = weights.info.preprocessing if weights and weights.info else None
    info = source.describe(known or {})
    model = build_model(config, info, has_weights=checkpoint is not None)
    if not known and getattr(model, "preprocessing", None):
        info = source.describe(model.preprocessing)  # type: ignore[arg-type]
    splits = {name: open_split(source, name, info) for name in ("train", "val", "test")}
    training = splits.pop("train")
    _check_splits(config, training, splits["val"])
    if checkpoint:
        review_data(info, len(training), checkpoint)
    if weights:
        load_weights(model, weights, whole=checkpoint is not None)
        if weights.info and weights.info.vocabulary and weights.info.vocabulary != info.vocabulary:
            log.warning("%s was trained with another vocabulary: its embeddings mean other words here", weights.source)
    if config.distributed.sync_batchnorm:
        model = _with_sync_batchnorm(model, config, context, len(training))
    parts = Parts(info, model, build_task(config, info))
    context.tune(config)
    place(parts, config, world, trial_pass(parts, training, world))
    freeze(model, config.optimizer)
    _check_same_everywhere(context, {"train": training, **splits})
    world.copy_from_first([*model.parameters(), *model.buffers()])
    plan, precision = (
        training_plan(training, config.train, config.seed, world.size),
        context.precision(config),
    )
    stepper = Stepper(model, parts.task, plan, context.loader(training, config), config, precision, world)
    average = Average(model, config.train.ema_decay) if config.train.ema_decay else None
    facts = {"info": info.as_plain_values(), "train_size": len(training), "config": job.tree}
    state = TrainingState(stepper, average, Progress(), facts, world)
    if checkpoint:
        state.restore(checkpoint)
    held_out = {name: context.loader(split, config) for name, split in splits.items() if split is not None}
    return state, Evaluator(model, parts.task, config, precision, world), held_out


def _starting_weights(config: Config) -> Weights | None:
    if config.weights in RUN_WEIGHTS:
        raise UserError(f"weights={config.weights} names no file. To start from a run, name its checkpoints/best.pt.")
    return read_weights(config.weights, None) if config.weights else None


def _check_splits(config: Config, training: Any, validation: Any) -> None:
    if training is None:
        raise UserError("the data has no training split. Check data.root.")
    if validation is None and (config.train.patience or config.schedule.name == "plateau"):
        raise UserError("train.patience and schedule=plateau need a validation split. Add one, or do without them.")


def _check_same_everywhere(context: Context, splits: dict[str, Any]) -> None:
    sizes = context.world.gather({name: None if split is None else len(split) for name, split in splits.items()})
    if odd := [rank for rank, size in enumerate(sizes) if size != sizes[0]]:
        raise UserError(
            f"rank {odd[0]} sees {sizes[odd[0]]} samples and rank 0 sees {sizes[0]}. "
            "Give every rank the whole data: the trainer deals it out."
        )


def _with_sync_batchnorm(model: nn.Module, config: Config, context: Context, size: int) -> nn.Module:
    world = context.world
    if not world.on_gpu:
        raise UserError("distributed.sync_batchnorm needs GPUs. Turn it off to run on the CPU.")
    # Its forward pass is a collective, so every rank needs as many slots as the others in every step.
    plan = training_plan(range(size), config.train, config.seed, world.size)
    if any(len(plan.dealt(step, 0, 1)) % world.size for step in (0, plan.steps_per_epoch - 1)):
        raise UserError(
            "distributed.sync_batchnorm needs equally many micro-batches on every rank. Set train.drop_last=true, "
            "and a train.batch_size that is a multiple of the ranks times train.micro_batch_size."
        )
    return nn.SyncBatchNorm.convert_sync_batchnorm(model)

"""From a config, and a checkpoint if there is one, to a run that is ready for its next step."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.utils.data import Subset

from trainer.checkpoint.progress import Progress, direction
from trainer.checkpoint.resume import review_config, review_data
from trainer.checkpoint.state import TrainState
from trainer.checkpoint.weights import RUN_WEIGHTS, Weights, base_of, load_weights, read_weights
from trainer.config.job import Job
from trainer.config.schema import SPLITS, Config, is_built_in
from trainer.engine.batch_size_finder import largest_micro_batch
from trainer.engine.cuda_graph.graphed_step import GraphedStep
from trainer.engine.device_half import DeviceHalf
from trainer.engine.evaluator import Evaluator
from trainer.engine.hooks import Hooks
from trainer.engine.modes import enter_training_mode
from trainer.engine.optimizer_setup import build_optimizer, build_scheduler, dense_gradients
from trainer.engine.parts import Parts, build_model, build_named, build_source, build_task, open_split, tokenizer_of
from trainer.engine.placement import place, with_sync_batchnorm
from trainer.engine.step import TrainStep
from trainer.errors import UserError
from trainer.loader.base import Loader
from trainer.loader.choice import settle_decoding
from trainer.loader.recurrent_state import RecurrentState
from trainer.loader.sampler import BatchSampler, MicroBatch, ceil_div, training_sampler
from trainer.loader.split import OpenSplit
from trainer.loader.stream import StreamLoader
from trainer.optim.ema import EMA
from trainer.optim.groups import freeze
from trainer.optim.loss_scale import LossScale
from trainer.optim.schedule import Schedule
from trainer.parallel.world import World
from trainer.runtime.session import Session
from trainer.storage.torch_files import refuse_unloadable

log = logging.getLogger(__name__)


@dataclass
class Training:
    state: TrainState
    sampler: BatchSampler
    loaders: dict[str, Loader]
    device_half: DeviceHalf
    graphed: GraphedStep
    step: TrainStep
    evaluator: Evaluator
    hooks: Hooks


def prepare(job: Job, session: Session, checkpoint: dict[str, Any] | None = None) -> Training:
    config, world = job.config, session.world
    parts, splits, data_record = _open_parts(job, session, checkpoint)
    session.tune(config)
    # What `auto` came to when the run began holds for all of it.
    settled = dict(checkpoint.get("settled", {})) if checkpoint else {}
    if (decode := config.data.get("decode")) and is_built_in(config.data):
        decode = settled.get("decode", decode) if decode == "auto" else decode
        splits["train"], settled["decode"] = settle_decoding(
            splits["train"], decode, config, world, session.own_cores()
        )
    if config.train.micro_batch_size == "auto":
        config.train.micro_batch_size = settled.get("micro_batch_size", "auto")
    loaders, precision = session.loaders(splits, config, parts.info, parts.task.check), session.precision(config)
    with world.slow_start():
        place(
            parts, list(loaders.values()), _first_micro_batch(splits["train"], config, checkpoint, world), config, world
        )
        freeze(parts.model, config.optimizer, parts.task.source)
        refuse_unloadable(parts.model.state_dict(), "the model")
        for module in (module for module in (parts.model, parts.task.saved) if module is not None):
            world.broadcast([*module.parameters(), *module.buffers()])
    sparse = session.cleanup.enter_context(dense_gradients(parts.model))
    if config.train.micro_batch_size == "auto":
        config.train.micro_batch_size = largest_micro_batch(parts, loaders["train"], config, precision, world)
        if config.train.micro_batch_size:
            settled["micro_batch_size"] = config.train.micro_batch_size
    with world.slow_start():
        training = assemble(parts, loaders, config, precision, world, sparse)
    session.cleanup.callback(training.device_half.close)
    session.cleanup.callback(training.graphed.release)
    training.state.facts.update(config=job.tree, data=data_record, settled=settled)
    if base := base_of(parts.model):
        training.state.facts["base"] = base
    if checkpoint:
        training.state.load_state_dict(checkpoint)
    return training


def _first_micro_batch(split: OpenSplit, config: Config, checkpoint: dict[str, Any] | None, world: World) -> MicroBatch:
    train = replace(config.train, micro_batch_size=2) if config.train.micro_batch_size == "auto" else config.train
    sampler, step = training_sampler(split, train, config.seed, world.size), checkpoint["step"] if checkpoint else 0
    return (sampler.micro_batches(step, world.rank, world.size) or sampler.micro_batches(step))[0]


def assemble(
    parts: Parts,
    loaders: dict[str, Loader],
    config: Config,
    precision: str,
    world: World,
    sparse: set[nn.Parameter] | None = None,
) -> Training:
    model, split = parts.model, loaders["train"].split
    sampler = training_sampler(split, config.train, config.seed, world.size)
    optimizer, progress = build_optimizer(parts, config, world, sparse or set()), Progress()
    hooks = Hooks(build_named("hooks", config.hooks), model, progress, sampler.steps_per_epoch, world)
    state = TrainState(
        model,
        optimizer,
        EMA(model, config.train.ema_decay) if config.train.ema_decay else None,
        LossScale(world.device) if precision == "fp16" else None,
        RecurrentState(split.stream_count, world),
        progress,
        sampler.steps_per_epoch,
        {"info": parts.info.as_plain_values(), "train_size": len(split)},
        parts.trained(),
        parts.task.saved,
        build_scheduler(config, optimizer, sampler.steps_per_epoch),
        hooks,
        loaders["train"] if isinstance(loaders["train"], StreamLoader) else None,
    )
    if state.scheduler and state.scheduler.needs_scores and "val" not in loaders:
        raise UserError("this scheduler needs a validation split. Add one, or choose another schedule.")
    refuse_unloadable(hooks.state_dict() or {}, "the hooks")
    refuse_unloadable({"its state_dict": state.scheduler.state_dict()} if state.scheduler else {}, "the scheduler")
    most_micro_batches = ceil_div(sampler.batch_size, sampler.micro_batch_size)
    device_half = DeviceHalf(state, parts.task, loaders["train"].finish, most_micro_batches, config, precision, world)
    graphed = GraphedStep(device_half, state, parts.task, sampler, loaders["train"], config, world)
    step = TrainStep(
        state,
        device_half,
        graphed,
        sampler,
        Schedule(config.schedule, sampler.steps_per_epoch, config.train.total_steps(sampler.steps_per_epoch)),
        world,
    )
    evaluator = Evaluator(
        model, parts.task, build_named("metrics", config.metrics), parts.info, config, precision, world
    )
    return Training(state, sampler, loaders, device_half, graphed, step, evaluator, hooks)


def _open_parts(
    job: Job, session: Session, checkpoint: dict[str, Any] | None
) -> tuple[Parts, dict[str, OpenSplit], dict[str, Any] | None]:
    config, world = job.config, session.world
    weights: Weights | None
    if checkpoint:
        review_config(job, checkpoint)
        weights = Weights.of_checkpoint("the run's checkpoint", checkpoint)
    else:
        weights = world.on_first(lambda: _starting_weights(config))
    if (name := config.train.monitor) != "auto":  # asks for the direction now, and not after an epoch
        direction(
            config, name if "/" in name else f"val/{name}", checkpoint["progress"]["monitored"] if checkpoint else None
        )
    source = build_source(config)
    if weights and weights.data_record:
        source.recall(weights.data_record, "continue" if checkpoint else "start")
    known = weights.info.preprocessing if weights and weights.info else None
    info = source.describe(known or {})
    model = build_model(config, info, has_weights=checkpoint is not None)
    if not known and getattr(model, "preprocessing", None):
        info = source.describe(model.preprocessing)  # type: ignore[arg-type]
    info.tokenizer = tokenizer_of(model)
    splits = {name: split for name in SPLITS if (split := open_split(source, name, info))}
    _check_splits(config, splits)
    training = splits["train"]
    if checkpoint:
        review_data(info, len(training), checkpoint)
    if weights:
        load_weights(model, weights, whole=checkpoint is not None)
        if weights.info and weights.info.vocabulary and weights.info.vocabulary != info.vocabulary:
            log.warning("%s was trained with another vocabulary: its embeddings mean other words here", weights.source)
    if config.distributed.sync_batchnorm:
        model = _with_sync_batchnorm(model, config, session, training)
    enter_training_mode(model)
    _check_same_everywhere(session, splits)
    return Parts(info, model, build_task(config, info)), splits, source.remember()


def _starting_weights(config: Config) -> Weights | None:
    if config.weights in RUN_WEIGHTS:
        raise UserError(f"weights={config.weights} names no file. To start from a run, name its checkpoints/best.pt.")
    return read_weights(config.weights, None) if config.weights else None


def _check_splits(config: Config, splits: dict[str, OpenSplit]) -> None:
    if "train" not in splits:
        raise UserError("the data has no training split. Check data.root or data.train.")
    if "val" not in splits and (config.train.patience or config.schedule.name == "plateau"):
        raise UserError("train.patience and schedule=plateau need a validation split. Add one, or do without them.")


def _check_same_everywhere(session: Session, splits: dict[str, OpenSplit]) -> None:
    subsets = [split.dataset for split in splits.values() if isinstance(split.dataset, Subset)]
    if (
        len(set(session.world.all_gather_object(tuple(hash(tuple(map(int, part.indices[:1000]))) for part in subsets))))
        > 1
    ):
        raise UserError("the ranks have drawn different subsets of the data. Seed the split, or use data.val_fraction.")
    sizes = session.world.all_gather_object({name: len(split) for name, split in splits.items()})
    if odd := [rank for rank, size in enumerate(sizes) if size != sizes[0]]:
        raise UserError(
            f"rank {odd[0]} sees {sizes[odd[0]]} samples and rank 0 sees {sizes[0]}. "
            "Give every rank the whole data: the trainer deals it out."
        )


def _with_sync_batchnorm(model: nn.Module, config: Config, session: Session, training: OpenSplit) -> nn.Module:
    world = session.world
    if not world.on_gpu:
        raise UserError("distributed.sync_batchnorm needs GPUs. Turn it off to run on the CPU.")
    # Its forward pass is a collective, so every rank needs as many micro-batches as the others in every step.
    sampler = training_sampler(training, config.train, config.seed, world.size)
    if any(len(sampler.dealt(step, 0, 1)) % world.size for step in (0, sampler.steps_per_epoch - 1)):
        raise UserError(
            "distributed.sync_batchnorm needs equally many micro-batches on every rank. Set train.drop_last=true, "
            "and a train.batch_size that is a multiple of the ranks times train.micro_batch_size."
        )
    return with_sync_batchnorm(model)

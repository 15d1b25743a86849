"""The stages of the Trainer's constructor, in their order. All ranks go through each."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from trainer.assembly.data import names_of, target_kind
from trainer.assembly.for_training import Opened, open_parts
from trainer.assembly.frozen import review_frozen
from trainer.assembly.loaders import build_loaders
from trainer.assembly.memory.pass_limits import PassLimits, last_failure, limit_passes
from trainer.assembly.memory.workload import Workload
from trainer.assembly.optimizer import dense_gradients
from trainer.assembly.parts import Parts, build_named
from trainer.assembly.placement import place, prepare_blocks, prepare_task, shard
from trainer.assembly.same_data import review_samples
from trainer.assembly.task_state import SavedState
from trainer.compat.transformers import text_config
from trainer.config.job import Job
from trainer.config.options import is_built_in
from trainer.config.schema import Config
from trainer.inference.evaluator import Evaluator
from trainer.interfaces.model import info_of
from trainer.interfaces.phases import Phases
from trainer.loader.base import Loader
from trainer.loader.choice import settle_decoding
from trainer.loader.preview import first_batch, preview
from trainer.loader.sampler import BatchSampler, MicroBatch, training_sampler
from trainer.loader.split import OpenSplit
from trainer.loader.stream import StreamLoader
from trainer.optim.ema import EMA
from trainer.optim.groups import Thawing, freeze
from trainer.optim.loss_scale import LossScale
from trainer.parallel.buffers import Buffers
from trainer.parallel.sync_batchnorm import synchronize_norms
from trainer.parallel.world import World
from trainer.report.recorder import Recorder
from trainer.runtime.session import Session
from trainer.state.attributes import Attributes, numbers_kept
from trainer.state.freezing import Freezing
from trainer.state.progress import Progress
from trainer.state.recurrent import RecurrentState
from trainer.state.train_state import Facts, TrainState
from trainer.step.builder import StepBuilder, StepInputs, own_parameters
from trainer.step.observer import StepObserver
from trainer.step.phases import PhasedStepBuilder
from trainer.storage.torch_files import refuse_unloadable
from trainer.training.batch_size_finder import largest_micro_batch
from trainer.training.hooks import Hooks
from trainer.training.resume import Resumption
from trainer.training.validation import Validator

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TrainingParts(Parts):
    """The parts of a run on their device, with their data."""

    config: Config  # with the monitor, the batch size and sync_batchnorm settled
    precision: str
    loaders: dict[str, Loader]  # by split, such as train or val/news
    first: MicroBatch  # samples of the next step, for trials and as padding
    workload: Workload
    thawing: Thawing
    freezing: Freezing
    facts: Facts
    scores_are_stale: bool  # the run's scores are those of other code, or of other settings for it


def assemble(job: Job, session: Session, resumption: Resumption) -> TrainingParts:
    """Build the data, the model and the task, check them against the run, and move them to the device."""
    world = session.world
    checkpoint = resumption.checkpoint
    opened = open_parts(job, resumption.weights, resumption.precision, world)
    parts = opened.parts
    config = opened.workload.config.with_settled({"monitor": parts.task.built_in.monitor})
    if job.config.train.batch_size == "auto":
        resumption.settled["batch_size"] = config.train.batch_size
    scores_are_stale = resumption.review_code(parts, world)
    train_fingerprint = world.on_first(partial(review_samples, opened.splits["train"], checkpoint))
    frozen_fingerprints = review_frozen(parts, checkpoint, world)

    session.tune(config, parts.info, parts.shard_ranks > 1)
    loaders = _build_loaders(opened, config, session, resumption.settled)
    first = _first_micro_batch(loaders["train"].split, opened.workload, resumption.step, world)
    _note_sample_parts(parts, config, loaders["train"], first, world)

    with world.slow_start(), numbers_kept(parts.model):  # trial passes must not advance a model's own counters
        shard(parts, job, session)
        place(parts, list(loaders.values()), first, config, world)
        shown = loaders[next(iter(names_of("val", loaders)), "train")]
        prepare_task(parts, config, session, partial(first_batch, shown), opened.workload.longest)
        loaders["train"].split.is_packed = parts.task.built_in.packs
        thawing = Thawing(parts.model, config.optimizer, parts.task.trainable)
        freezing = _freeze(parts, config, checkpoint, world)
        _load_and_share(parts, checkpoint, world)

    facts = Facts(
        info=parts.info.as_plain_values(),
        train_size=len(loaders["train"].split),
        config=job.tree,
        train_fingerprint=train_fingerprint,
        data=opened.data_record,
        settled=resumption.settled,
    )
    if base := info_of(parts.model).base_weights:
        facts["base"] = base
    if frozen_fingerprints:
        facts["frozen"] = frozen_fingerprints
    if opened.companions:
        facts["companions"] = opened.companions
    return TrainingParts(
        **vars(parts),
        config=_with_norms_synchronized(parts.model, config, session),
        precision=resumption.precision,
        loaders=loaders,
        first=first,
        workload=opened.workload,
        thawing=thawing,
        freezing=freezing,
        facts=facts,
        scores_are_stale=scores_are_stale,
    )


def _build_loaders(opened: Opened, config: Config, session: Session, settled: dict[str, Any]) -> dict[str, Loader]:
    splits = dict(opened.splits)
    decode = config.data.get("decode")
    if decode and is_built_in(config.data):
        if decode == "auto":
            decode = settled.get("decode", decode)
        cores = session.own_cores()
        splits["train"], settled["decode"] = settle_decoding(splits["train"], decode, config, session.world, cores)
    return build_loaders(splits, config, opened.parts.info, session, opened.parts.task.check)


def _first_micro_batch(split: OpenSplit, workload: Workload, step: int, world: World) -> MicroBatch:
    """Return a micro-batch of the next step. A text goes alone, as the budget of tokens is not known yet."""
    config = workload.config.with_settled({"micro_batch_size": 2})
    is_text = workload.longest and text_config(workload.model)
    train = replace(config.train, micro_batch_size=1) if is_text else config.train
    trial = training_sampler(split, train, config.seed, world.size)
    own = trial.micro_batches(step, world.rank, world.size) or trial.micro_batches(step)
    if is_text and trial.lengths is not None:
        return own[-1]  # the shortest
    return own[0]


def _note_sample_parts(parts: Parts, config: Config, loader: Loader, first: MicroBatch, world: World) -> None:
    """From this, `predict` can tell whether a user's samples come with their targets."""
    if is_built_in(config.data):
        return
    world.heartbeat.enter("data")  # a verdict must blame the dataset if this fails
    example = loader.peek(first)
    world.heartbeat.enter("start-up")
    if isinstance(example, list | tuple):
        parts.info.sample_parts = len(example)


def _freeze(parts: Parts, config: Config, checkpoint: dict[str, Any], world: World) -> Freezing:
    """Apply optimizer.freeze, and then what users' code has changed in the run so far."""
    freeze(parts.model, config.optimizer, parts.task.trainable)
    freezing = Freezing(parts.model, parts.parameters(), world)
    if checkpoint.get("freezing"):
        freezing.load_state_dict(checkpoint["freezing"])
    return freezing


def _load_and_share(parts: Parts, checkpoint: dict[str, Any], world: World) -> None:
    """Load the task's state, and give all ranks rank 0's values of whatever is not sharded."""
    sharded = parts.sharding.names if parts.sharding else {}
    unsharded = {name: value for name, value in parts.model.state_dict().items() if name not in sharded}
    refuse_unloadable(unsharded, "the model")
    refuse_unloadable(SavedState(parts.task.module).state_dict(), "the task")
    parts.task.load(checkpoint)
    modules = nn.ModuleList([parts.modules, *parts.task.frozen.values()])
    whole = [parameter for parameter in modules.parameters() if not isinstance(parameter, DTensor)]
    world.broadcast([*whole, *modules.buffers()])


def _with_norms_synchronized(model: nn.Module, config: Config, session: Session) -> Config:
    is_synchronized = synchronize_norms(model, config, session.world.size, session.cleanup)
    if is_synchronized and config.distributed.sync_batchnorm == "auto":
        log.info("a rank has few samples, so BatchNorm takes its statistics over all ranks")
    return replace(config, distributed=replace(config.distributed, sync_batchnorm=is_synchronized))


@dataclass(kw_only=True)
class BatchPlan:
    """Which samples each step has, and how they are cut into passes that fit in memory."""

    config: Config  # with the limits of a pass settled too
    limits: PassLimits
    sampler: BatchSampler  # as the job starts; a pass that runs out of memory gets the step another
    last_step: int
    sparse: set[nn.Parameter]  # the weights of embeddings that asked for sparse gradients, and get dense ones


def plan_batches(parts: TrainingParts, job: Job, session: Session, resumption: Resumption) -> BatchPlan:
    world = session.world
    config = parts.config
    loader = parts.loaders["train"]
    limits = limit_passes(parts, parts.workload, resumption.settled)
    # The search below must see the passes as training will take them.
    prepare_blocks(parts, config, limits.recomputing, world, session.cleanup)
    sparse = session.cleanup.enter_context(dense_gradients(parts.model))
    if config.train.micro_batch_size == "auto":
        size = None
        if not limits.tokens:
            with numbers_kept(parts.modules):
                size = largest_micro_batch(parts, loader, config, parts.precision, world)
        config = config.with_settled({"micro_batch_size": size})
        if size:
            resumption.settled["micro_batch_size"] = size
    if limits.tokens and job.folder and not config.train.invariant:
        limits.shrink_after(world.on_first(partial(last_failure, job.folder)), loader.split, config)
    config = limits.applied_to(config)
    sampler = limits.sampler(loader.split, config)
    total_steps = config.train.total_steps(sampler.steps_per_epoch)
    parts.thawing.refuse_if_too_late(total_steps, sampler.steps_per_epoch)
    last_step = min(total_steps, config.train.max_steps or total_steps)
    return BatchPlan(config=config, limits=limits, sampler=sampler, last_step=last_step, sparse=sparse)


def step_builder(
    parts: TrainingParts,
    plan: BatchPlan,
    recorder: Recorder,
    world: World,
    *,
    gives_up: Callable[[], bool],
    observer: StepObserver | None,
) -> StepBuilder:
    loader = parts.loaders["train"]
    inputs = StepInputs(
        parts=parts,
        config=plan.config,
        precision=parts.precision,
        world=world,
        loader=loader,
        sampler=plan.sampler,
        limits=plan.limits,
        first=parts.first,
        finish_batch=lambda batch: recorder.inputs(loader.finish(batch)),  # TensorBoard shows the first batch
        sparse=plan.sparse,
        gives_up=gives_up,
        observer=observer,
    )
    if isinstance(parts.task.source, Phases):
        return PhasedStepBuilder(inputs)
    return StepBuilder(inputs)


def build_state(
    builder: StepBuilder, parts: TrainingParts, job: Job, resumption: Resumption, recorder: Recorder
) -> tuple[TrainState, Hooks]:
    """Build all that changes in training. Only the weights and the task's state have been loaded so far."""
    world = builder.inputs.world
    config = builder.inputs.config
    loader = parts.loaders["train"]
    steps_per_epoch = builder.inputs.sampler.steps_per_epoch
    progress = Progress()
    with world.slow_start():
        # It comes first, as the optimizer and the EMA work on the part of the model that this rank holds.
        strategy = builder.strategy()
    users_hooks = build_named(job, "hooks")
    with world.slow_start():
        optimizer = builder.optimizer(parts.freezing.optimized())
        scheduler = builder.scheduler(has_val=bool(names_of("val", parts.loaders)))
        ema = EMA(parts.model, config.train.ema_decay, strategy.own) if config.train.ema_decay else None
        hooks = Hooks(
            users_hooks,
            parts.model,
            ema=ema,
            progress=progress,
            epoch_steps=steps_per_epoch,
            recorder=recorder,
            world=world,
        )
        state = TrainState(
            model=parts.model,
            task=parts.task.saved,
            trained=own_parameters(parts, strategy),
            buffers=Buffers(parts.modules),
            strategy=strategy,
            optimizer=optimizer,
            scheduler=scheduler,
            ema=ema,
            loss_scale=LossScale(world.device) if parts.precision == "fp16" else None,
            recurrent=RecurrentState(loader.split.stream_count, world),
            stream=loader if isinstance(loader, StreamLoader) else None,
            hooks=hooks,
            freezing=parts.freezing,
            attributes=Attributes(parts.model, parts.task.source, warns=True, world=world),
            identity=resumption.identity,
            progress=progress,
            steps_per_epoch=steps_per_epoch,
            facts=parts.facts,
        )
    return state, hooks


def build_validator(parts: TrainingParts, state: TrainState, job: Job, config: Config) -> Validator:
    evaluator = Evaluator(
        parts,
        build_named(job, "metrics"),
        config=config,
        precision=parts.precision,
        world=state.strategy.world,
        pads=state.strategy.equal_passes,
    )
    return Validator(evaluator, parts.loaders, state)


def preview_of(parts: TrainingParts, config: Config) -> str | None:
    """Return the first training samples with their scored tokens marked, if the trainer has tokenised them."""
    if parts.info.tokenizer is None or not is_built_in(config.data):
        return None
    return preview(first_batch(parts.loaders["train"], config.preview.samples), parts.info, target_kind(config))

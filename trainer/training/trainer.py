"""The Trainer: all that a run needs, set up in reading order."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from trainer.assembly.data import names_of, target_kind
from trainer.assembly.for_training import open_parts
from trainer.assembly.frozen import FrozenGuard, needs_reference, review_frozen
from trainer.assembly.loaders import build_loaders
from trainer.assembly.memory.activations import text_config
from trainer.assembly.memory.pass_limits import last_failure, limit_passes
from trainer.assembly.memory.workload import Workload
from trainer.assembly.optimizer import build_scheduler, dense_gradients
from trainer.assembly.parts import build_named
from trainer.assembly.placement import place, prepare_blocks, prepare_task, shard
from trainer.assembly.resume import is_finished, review_config, review_samples
from trainer.assembly.task_state import SavedState
from trainer.checkpoint.weights import Weights, base_of, read_on_all_ranks
from trainer.config.job import Job
from trainer.config.options import is_built_in
from trainer.errors import some
from trainer.inference.evaluator import Evaluator
from trainer.interfaces.phases import Phases
from trainer.loader.choice import settle_decoding
from trainer.loader.sampler import MicroBatch, training_sampler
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
from trainer.state.identity import Identity
from trainer.state.progress import Progress
from trainer.state.recurrent import RecurrentState
from trainer.state.train_state import TrainState
from trainer.step.builder import StepBuilder
from trainer.step.mean_check import MeanCheck
from trainer.step.phases import PhasedStepBuilder
from trainer.storage.torch_files import refuse_unloadable
from trainer.text.preview import first_batch, preview
from trainer.training import run_start
from trainer.training.batch_size_finder import largest_micro_batch
from trainer.training.hooks import Hooks
from trainer.training.loop import Loop
from trainer.training.tokens import tokens_at_peak
from trainer.training.validation import Validation

log = logging.getLogger(__name__)


def train(job: Job, session: Session, fetch_base: Callable[[Job], None] | None = None) -> str:
    """Start a run, or continue the one that run.dir holds. Return its status.

    Rank 0 calls `fetch_base` once the folder is locked.
    """
    world, folder = session.world, job.folder
    assert folder
    with run_start.claiming(job, folder, session):
        if fetch_base:
            world.on_first(partial(fetch_base, job))
        pickles = job.given.pickles() if world.rank == 0 else {}
        resumed = read_on_all_ranks(partial(run_start.read_resume_point, folder), world, folder)
        trainer = Trainer(job, session, resumed)
        if trainer.progress.step >= trainer.last_step and not trainer.scores_are_stale:
            pickles = {name: content for name, content in pickles.items() if not (folder.path / name).exists()}
        checkpoint_file = resumed.files[0] if resumed else None
        begin = partial(run_start.begin, job, trainer.config, folder, checkpoint_file, trainer.state, pickles)
        trainer.progress.load_state_dict(world.on_first(begin))
    del resumed, begin, pickles  # the checkpoint's file would stay mapped, and keep its room on the disk
    return Loop(trainer).train(folder)


class Trainer:
    def __init__(self, job: Job, session: Session, resumed: Weights | None = None) -> None:
        self.job, self.session, self.world, world = job, session, session.world, session.world
        checkpoint = resumed.checkpoint if resumed else {}
        settled = dict(checkpoint.get("settled", {}))  # what `auto` chose at the run's start is kept for the whole run
        config, precision = job.config, _settle_precision(job, session, settled)

        identity, known = Identity(job.given.objects), checkpoint.get("identity") or {}
        if known:
            world.on_first(lambda: identity.review(known, str(config.run.dir), is_finished(config, checkpoint)))
        changed_keys = review_config(job, checkpoint) if checkpoint else []

        # 1. The data, and the model and task that fit it.
        parts, splits, data_record, workload = open_parts(job, resumed, precision, world)
        config = workload.config.with_settled({"monitor": parts.task.built_in.monitor})
        identity.add_code(parts.model, parts.task.source)
        changed_code = world.on_first(partial(identity.changes, known))
        if changed_code:
            log.info("changed: %s", some(changed_code))
        # The run's scores are then those of other code, or of other settings for it.
        self.scores_are_stale = any(key.startswith(("model", "task")) for key in (*changed_keys, *changed_code))
        if job.config.train.batch_size == "auto":
            settled["batch_size"] = config.train.batch_size
        train_fingerprint = world.on_first(partial(review_samples, splits["train"], checkpoint))
        fingerprints = review_frozen(parts, checkpoint, world)
        session.tune(config, parts.info, parts.shard_ranks > 1)
        if (decode := config.data.get("decode")) and is_built_in(config.data):
            decode, cores = settled.get("decode", decode) if decode == "auto" else decode, session.own_cores()
            splits["train"], settled["decode"] = settle_decoding(splits["train"], decode, config, world, cores)
        self.loaders = build_loaders(splits, config, parts.info, session, parts.task.check)
        loader = self.loaders["train"]

        # 2. The model on its device, and the size of a micro-batch.
        step = checkpoint.get("step", 0)
        first = _first_micro_batch(loader.split, workload, step, world)
        if not is_built_in(config.data) and isinstance(example := loader.peek(first), list | tuple):
            parts.info.sample_parts = len(example)
        with world.slow_start(), numbers_kept(parts.model):
            shard(parts, job, session)
            place(parts, list(self.loaders.values()), first, config, world)
            shown = self.loaders[[*names_of("val", self.loaders), "train"][0]]
            prepare_task(parts, config, session, partial(first_batch, shown))
            loader.split.is_packed = parts.task.built_in.packs
            self.thawing = Thawing(parts.model, config.optimizer, parts.task.trainable)
            freeze(parts.model, config.optimizer, parts.task.trainable)
            freezing = Freezing(parts.model, parts.parameters(), world)
            if checkpoint.get("freezing"):
                freezing.load_state_dict(checkpoint["freezing"])
            sharded = parts.sharding.names if parts.sharding else {}
            refuse_unloadable({k: v for k, v in parts.model.state_dict().items() if k not in sharded}, "the model")
            refuse_unloadable(SavedState(parts.task.module).state_dict(), "the task")
            parts.task.load(checkpoint)
            shared = nn.ModuleList([parts.modules, *parts.task.frozen.values()])
            world.broadcast([*(p for p in shared.parameters() if not hasattr(p, "to_local")), *shared.buffers()])
        is_synchronized = synchronize_norms(parts.model, config, world.size, session.cleanup)
        if is_synchronized and config.distributed.sync_batchnorm == "auto":
            log.info("a rank has few samples, so BatchNorm takes its statistics over all ranks")
        config = replace(config, distributed=replace(config.distributed, sync_batchnorm=is_synchronized))
        self.limits = limits = limit_passes(parts, workload, settled)
        prepare_blocks(parts, config, limits.recomputing, world, session.cleanup)
        sparse = session.cleanup.enter_context(dense_gradients(parts.model))
        if config.train.micro_batch_size == "auto":
            with numbers_kept(parts.modules):
                size = None if limits.tokens else largest_micro_batch(parts, loader, config, precision, world)
            config = config.with_settled({"micro_batch_size": size})
            settled |= {"micro_batch_size": size} if size else {}
        if limits.tokens and job.folder and not config.train.invariant:
            limits.shrink_after(world.on_first(partial(last_failure, job.folder)), loader.split, config)
        self.config = config = limits.applied_to(config)
        self.sampler = limits.sampler(loader.split, config)
        epoch_steps = self.sampler.steps_per_epoch
        total_steps = config.train.total_steps(epoch_steps)
        self.last_step = min(total_steps, config.train.max_steps or total_steps)
        self.thawing.refuse_if_too_late(total_steps, epoch_steps)

        # 3. The strategy. It comes before the optimizer and the EMA, which work on the part that this rank holds.
        self.progress, self.recorder = Progress(), Recorder()
        checks = [MeanCheck(parts, precision, world.device) for _ in ("training", "evaluation")]
        feed = loader, self.sampler, first, lambda batch: self.recorder.inputs(loader.finish(batch))
        kind = PhasedStepBuilder if isinstance(parts.task.source, Phases) else StepBuilder
        self.builder = builder = kind(parts, *feed, checks[0], sparse, config, precision, world, limits)
        session.cleanup.callback(builder.close)
        with world.slow_start():
            strategy = builder.strategy()

        # 4. The optimizer, and all else that changes in training.
        self.hooks = Hooks(build_named(job, "hooks"), parts.model, self.progress, epoch_steps, self.recorder, world)
        facts = {"info": parts.info.as_plain_values(), "train_size": len(loader.split), "config": job.tree}
        facts |= {"train_fingerprint": train_fingerprint}
        facts |= {"data": data_record, "settled": settled, **({"base": base} if (base := base_of(parts.model)) else {})}
        facts |= {"frozen": fingerprints} if fingerprints else {}
        with world.slow_start():
            optimizer = builder.optimizer(freezing.optimized())
            self.state = state = TrainState(
                model=parts.model,
                task=parts.task.saved,
                trained={name: strategy.own(parameter) for name, parameter in parts.trained().items()},
                buffers=Buffers(parts.modules),
                strategy=strategy,
                optimizer=optimizer,
                scheduler=build_scheduler(config, optimizer, epoch_steps, bool(names_of("val", splits))),
                ema=EMA(parts.model, config.train.ema_decay, strategy.own) if config.train.ema_decay else None,
                loss_scale=LossScale(world.device) if precision == "fp16" else None,
                recurrent=RecurrentState(loader.split.stream_count, world),
                stream=loader if isinstance(loader, StreamLoader) else None,
                hooks=self.hooks,
                freezing=freezing,
                attributes=Attributes(parts.model, parts.task.source, warns=True, world=world),
                identity=identity,
                progress=self.progress,
                steps_per_epoch=epoch_steps,
                facts=facts,
            )

        self.hooks.ema, self.frozen_guard = state.ema, FrozenGuard(parts.task.frozen, world)

        # 5. The step and the evaluator.
        self.step = builder.step(state)
        metrics = build_named(job, "metrics")
        self.evaluator = Evaluator(parts, metrics, checks[1], config, precision, world, strategy.equal_passes)
        self.validation = Validation(self.evaluator, self.loaders, state)

        is_new_text = not step and parts.info.tokenizer is not None and is_built_in(config.data)
        self.preview = is_new_text and preview(
            first_batch(loader, config.preview.samples), parts.info, target_kind(config)
        )
        self.tokens_at_peak = tokens_at_peak(parts.model, needs_reference(job), precision, world.device, world.size)

        # 6. The rest of the checkpoint.
        state.load_state_dict(checkpoint)
        self.tuning = parts.task.built_in.tuning

    def shrink_passes(self, tokens: int) -> None:
        """Go on in smaller passes after one of so many tokens has run out of memory. All ranks must call it."""
        self.limits.shrink(tokens)
        self.sampler = self.builder.sampler = self.limits.sampler(self.loaders["train"].split, self.config)
        self.step = self.builder.rebuild(self.state, self.step)
        self.world.release_memory()


def _settle_precision(job: Job, session: Session, settled: dict[str, Any]) -> str:
    """A run keeps what train.precision=auto chose at its start, or its numbers would depend on where it goes on."""
    if job.config.train.precision == "auto":
        fastest = session.precision(job.config)
        job.config.train.precision = kept = settled.setdefault("precision", fastest)
        if kept != fastest:
            log.info("the run began in %s and keeps it. train.precision=%s may be faster here.", kept, fastest)
    return job.config.train.precision


def _first_micro_batch(split: OpenSplit, workload: Workload, step: int, world: World) -> MicroBatch:
    """Samples of the next step, for trials and as padding. A text goes alone, as its budget is not known yet."""
    config = workload.config.with_settled({"micro_batch_size": 2})
    is_text = workload.longest and text_config(workload.model)
    train = replace(config.train, micro_batch_size=1) if is_text else config.train
    trial = training_sampler(split, train, config.seed, world.size)
    own = trial.micro_batches(step, world.rank, world.size) or trial.micro_batches(step)
    return own[-1 if is_text and trial.lengths is not None else 0]  # the last is the shortest

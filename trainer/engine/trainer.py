"""The Trainer: its setup in reading order, and then its loop.

Every branch of the loop depends only on values that all ranks share.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from torch import nn

from trainer.checkpoint.attributes import Attributes
from trainer.checkpoint.freezing import Freezing
from trainer.checkpoint.identity import Identity
from trainer.checkpoint.progress import Progress
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.state import TrainState
from trainer.checkpoint.weights import Weights, base_of, read_on_all_ranks
from trainer.config.job import Job
from trainer.config.schema import is_built_in
from trainer.engine import run_start
from trainer.engine.announcements import introduce, summarize
from trainer.engine.batch_size_finder import largest_micro_batch
from trainer.engine.evaluator import Evaluator, refuse_too_many_unreadable
from trainer.engine.frozen import needs_reference, review_frozen
from trainer.engine.hooks import Hooks
from trainer.engine.loaders import build_loaders
from trainer.engine.mean_check import MeanCheck
from trainer.engine.metrics_logger import MetricsLogger
from trainer.engine.optimizer_setup import build_scheduler, dense_gradients
from trainer.engine.parts import build_named, names_of, target_kind
from trainer.engine.phased_step import PhasedStepBuilder
from trainer.engine.placement import place, prepare_blocks, prepare_task, shard
from trainer.engine.preview import first_batch, preview
from trainer.engine.step import PendingStep, StepResult
from trainer.engine.step_builder import StepBuilder
from trainer.engine.task_state import SavedState
from trainer.engine.tokens import tokens_at_peak
from trainer.engine.training_parts import open_parts
from trainer.engine.validation import Validation
from trainer.errors import Diverged
from trainer.loader.base import Loaded
from trainer.loader.choice import settle_decoding
from trainer.loader.recurrent_state import RecurrentState
from trainer.loader.sampler import training_sampler
from trainer.loader.stream import StreamLoader
from trainer.optim.ema import EMA
from trainer.optim.groups import Thawing, freeze
from trainer.optim.loss_scale import LossScale
from trainer.parallel.buffers import Buffers
from trainer.report.recorder import Recorder
from trainer.report.trackers import Trackers
from trainer.runtime.session import Session
from trainer.runtime.stop_request import StopRequest
from trainer.storage.run_folder import RunFolder
from trainer.storage.torch_files import refuse_unloadable
from trainer.tasks.phases import Phases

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
        if trainer.progress.step >= trainer.last_step:  # the run's scores stay those of the objects that it has
            pickles = {name: content for name, content in pickles.items() if not (folder.path / name).exists()}
        begin = partial(run_start.begin, job, folder, resumed.files[0] if resumed else None, trainer.state, pickles)
        trainer.progress.load_state_dict(world.on_first(begin))
    del resumed, begin, pickles  # the checkpoint's file would stay mapped, and keep its room on the disk
    return trainer.train(folder)


class Trainer:
    def __init__(self, job: Job, session: Session, resumed: Weights | None = None) -> None:
        self.job, self.session, self.world, world = job, session, session.world, session.world
        checkpoint = resumed.checkpoint if resumed else {}
        settled = dict(checkpoint.get("settled", {}))  # what `auto` chose at the run's start is kept for the whole run
        config = job.config.with_micro_batch_size(settled.get("micro_batch_size", "auto"))

        identity = Identity(job.given.objects)
        if known := checkpoint.get("identity"):
            steps = min(config.train.max_steps or math.inf, config.train.total_steps(checkpoint["steps_per_epoch"]))
            world.on_first(lambda: identity.review(known, str(config.run.dir), checkpoint["step"] >= steps))

        # 1. The data, and the model and task that fit it.
        parts, splits, data_record = open_parts(job, resumed, world)
        fingerprints = review_frozen(parts, checkpoint, world)
        session.tune(config, parts.shard_ranks > 1)
        if (decode := config.data.get("decode")) and is_built_in(config.data):
            decode, cores = settled.get("decode", decode) if decode == "auto" else decode, session.own_cores()
            splits["train"], settled["decode"] = settle_decoding(splits["train"], decode, config, world, cores)
        self.loaders = build_loaders(splits, config, parts.info, session, parts.task.check)
        loader, precision = self.loaders["train"], session.precision(config)

        # 2. The model on its device, and the size of a micro-batch.
        trial = training_sampler(loader.split, config.with_micro_batch_size(2).train, config.seed, world.size)
        step = checkpoint.get("step", 0)
        first = (trial.micro_batches(step, world.rank, world.size) or trial.micro_batches(step))[0]
        with world.slow_start():
            shard(parts, job, session)
            place(parts, list(self.loaders.values()), first, config, world)
            shown = self.loaders[[*names_of("val", self.loaders), "train"][0]]
            prepare_task(parts, config, session, partial(first_batch, shown))
            loader.split.is_packed = bool(parts.task.built_in_member("packs"))
            self._thawing = Thawing(parts.model, config.optimizer, parts.task.trainable)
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
        prepare_blocks(parts, config, world, session.cleanup)
        sparse = session.cleanup.enter_context(dense_gradients(parts.model))
        if config.train.micro_batch_size == "auto":
            size = largest_micro_batch(parts, loader, config, precision, world)
            config, settled = config.with_micro_batch_size(size), settled | ({"micro_batch_size": size} if size else {})
        self.config, self.sampler = config, training_sampler(loader.split, config.train, config.seed, world.size)
        epoch_steps = self.sampler.steps_per_epoch
        total_steps = config.train.total_steps(epoch_steps)
        self.last_step = min(total_steps, config.train.max_steps or total_steps)

        # 3. The strategy. It comes before the optimizer and the EMA, which work on the part that this rank holds.
        self.progress, self.recorder = Progress(), Recorder()
        # A run that has begun goes on as it began, so there a mean is only warned of.
        checks = [MeanCheck(parts, precision, world.device, refuses=not step) for _ in ("training", "evaluation")]
        feed = loader, self.sampler, first, lambda batch: self.recorder.inputs(loader.finish(batch))
        kind = PhasedStepBuilder if isinstance(parts.task.source, Phases) else StepBuilder
        self._builder = builder = kind(parts, *feed, checks[0], sparse, config, precision, world)
        session.cleanup.callback(builder.close)
        with world.slow_start():
            strategy = builder.strategy()

        # 4. The optimizer, and all else that changes in training.
        self.hooks = Hooks(build_named(job, "hooks"), parts.model, self.progress, epoch_steps, self.recorder, world)
        facts = {"info": parts.info.as_plain_values(), "train_size": len(loader.split), "config": job.tree}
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
                attributes=Attributes(parts.model, parts.task.source, warns=not parts.task.saves_itself),
                identity=identity,
                progress=self.progress,
                steps_per_epoch=epoch_steps,
                facts=facts,
            )

        self.hooks.ema = state.ema

        # 5. The step and the evaluator.
        self.step = builder.step(state)
        metrics = build_named(job, "metrics")
        self.evaluator = Evaluator(parts, metrics, checks[1], config, precision, world, strategy.equal_passes)
        self.validation = Validation(self.evaluator, self.loaders, state)

        is_new_text = not step and parts.info.tokenizer is not None and is_built_in(config.data)
        self._preview = is_new_text and preview(
            first_batch(loader, config.preview.samples), parts.info, target_kind(config)
        )
        self._tokens_at_peak = tokens_at_peak(parts.model, needs_reference(job), precision, world.device, world.size)

        # 6. The rest of the checkpoint.
        state.load_state_dict(checkpoint)

    def train(self, folder: RunFolder) -> str:
        """Train to the end or to an agreed stop, with the run's logs open. Return the run's status."""
        config, session, world, progress = self.config, self.session, self.world, self.progress
        introduce(self.job, self.state, self.sampler, self.evaluator.precision, world.size, self.last_step)
        status, started = "failed", time.monotonic()
        self.logger = MetricsLogger(self.job, self.state, self.recorder, self.hooks.metrics, self.last_step, world)
        self.logger.open(folder, "test" in self.loaders)
        self.logger.tokens_at_peak = self._tokens_at_peak
        if self._preview:
            self.recorder.text(1, "train/inputs", self._preview)
        self.saver = Saver(self.state, folder, config.checkpoint, world, self.logger.flush)
        trackers = Trackers(config.log.to if world.rank == 0 else [], folder, self.job.tree)
        restart_after = session.restart_after.get(str(folder.path), math.inf)
        with StopRequest(config.train.max_minutes, world.heartbeat, session.embedded_since) as request:
            self._wants_stop = lambda: request() or restart_after < progress.step < self.last_step
            try:
                status = self._loop()
            except Exception:
                log.info("failed in step %d", progress.step + 1, exc_info=True, extra={"file_only": True})
                raise
            finally:
                self.saver.writer.abandon()
                self.logger.close(status=status, seconds=time.monotonic() - started, graph=self.step.graphed.summary())
                trackers.finish(world.heartbeat.tick)
                session.stop_signal = request.signal_number
        if status == "interrupted" and progress.step > restart_after and world.all_agree(not request()):
            session.wants_restart = True
            log.info("step %d has passed this time, so the job restarts without CUDA_LAUNCH_BLOCKING", restart_after)
        if world.rank == 0:
            summarize(folder, ended_early=status == "finished" and progress.step < self.last_step)
        return status

    def _loop(self) -> str:
        progress, self._is_fresh = self.progress, True
        self.stopping = self.save_wanted = self.has_validated = self.ended_by_hook = self._has_prepared = False
        self.pending: deque[PendingStep] = deque()
        self._call_hooks("on_start")
        if self._thawing.thaw(progress.step, self.sampler.steps_per_epoch, self.state.freezing.changed()):
            self._follow_freezing()
        if self._at_boundary() and progress.scored_step < progress.step:  # it was stopped while scoring
            self._validate_and_save()
        batches = self._batches()
        while not self.stopping and not self._done():
            started, step = time.perf_counter(), progress.step
            if self._is_fresh:
                self._take_first_step(batches)
            else:
                self._take_step(batches)
            if self._thawing.thaw(progress.step, self.sampler.steps_per_epoch):
                self._follow_freezing()
            self._call_hooks("after_step")
            pause = self.stopping or self.save_wanted or self._at_boundary() or self.saver.is_due(progress.step)
            if pause:
                self._absorb_results()
            self.logger.count_step(self.sampler.span(step)[1], time.perf_counter() - started)
            if pause:
                self._validate_and_save()
                batches = self._batches() if self._at_boundary() else batches
        self.saver.wait()
        if self._done() and progress.scored_step == progress.step and self._score_test():
            return "finished"
        return "interrupted"

    def _call_hooks(self, moment: str) -> None:
        if self.hooks.act_at(moment):
            self.hooks.call(moment)
            if moment == "on_start":  # in a continued run, it must not undo what a later step has done
                self.state.attributes.restore()
            self._follow_freezing(keep_saved=moment == "on_start")

    def _follow_freezing(self, keep_saved: bool = False) -> None:
        changes = self.state.freezing.settle(keep_saved)
        if changes and changes["requires_grad"]:
            self._absorb_results()
            self.step, self._is_fresh = self._builder.rebuild(self.state, self.step), True
        elif changes:
            self.step.graphed.review()

    def _take_step(self, batches: Iterator[Loaded]) -> None:
        # A hook's request, or a task that thaws a parameter, makes all ranks pause, and they then agree on what it was.
        pause = self.saver.is_overdue() or self.hooks.wants_stop or self.state.freezing.is_unsettled()
        self.pending.append(self.step(self.progress.step, batches, self._wants_stop(), pause))
        self.progress.step += 1
        self._absorb_results(leave=self.world.steps_ahead)

    def _take_first_step(self, batches: Iterator[Loaded]) -> None:
        with self.world.slow_start():
            self._take_step(batches)
            self._absorb_results()
            self.state.strategy.check_replicas(self.state.trained)
        self._is_fresh = False
        if not self._has_prepared:
            self._has_prepared = True
            self.state.freezing.refuse_new_parameters()
            self.saver.prepare()

    def _batches(self) -> Iterator[Loaded]:
        """Read this rank's training batches, but only up to the next validation, which needs the same workers."""
        step, world = self.progress.step, self.world
        periods = filter(None, (self.sampler.steps_per_epoch, self.config.train.validate_every_steps))
        steps = range(step, min(self.last_step, *(step + period - step % period for period in periods)))
        return self.loaders["train"].read(
            micro_batch for step in steps for micro_batch in self.sampler.micro_batches(step, world.rank, world.size)
        )

    def _done(self) -> bool:
        progress, patience = self.progress, self.config.train.patience
        return (
            progress.step >= self.last_step
            or self.ended_by_hook
            or bool(patience and progress.stale_epochs >= patience)
        )

    def _at_boundary(self) -> bool:
        return self._done() or self._counts_for_patience() or self.progress.step % self.sampler.steps_per_epoch == 0

    def _counts_for_patience(self) -> bool:
        return self.progress.step % (self.config.train.validate_every_steps or self.sampler.steps_per_epoch) == 0

    def _absorb_results(self, leave: int = 0) -> None:
        while len(self.pending) > leave:
            pending = self.pending.popleft()
            self.world.heartbeat.enter("reduce")
            result = pending.result()
            self.stopping |= result.stop
            self.save_wanted |= result.save
            self._count_faults(pending.number, result)
            self.logger.record_step(pending, result, self.sampler.span(pending.number - 1)[1])

    def _count_faults(self, step: int, result: StepResult) -> None:
        progress, limit = self.progress, self.config.loader.max_unreadable
        if (step - 1) % self.sampler.steps_per_epoch == 0:
            progress.unreadable_in_epoch = 0
        progress.unreadable_in_epoch += result.unreadable
        if progress.unreadable_in_epoch > limit:
            parts = self.world.all_gather_object(list(self.loaders["train"].unreadable))
            reasons = [reason for part in parts for reason in part]
            refuse_too_many_unreadable(progress.unreadable_in_epoch, reasons, limit)
        progress.skipped_steps += result.skipped
        if result.non_finite:
            log.warning("step %d was skipped on all ranks: its loss or gradient is not finite", step)
        if result.non_finite or not result.skipped:
            progress.non_finite_in_a_row = progress.non_finite_in_a_row + 1 if result.skipped else 0
        # A run too short to reach the limit must not pass for a success either.
        if progress.non_finite_in_a_row >= min(self.config.train.max_skipped_steps, max(self.last_step, 2)):
            self.saver.wait()
            raise Diverged(f"the loss or gradient was not finite in {progress.non_finite_in_a_row} steps in a row")

    def _validate_and_save(self) -> None:
        self.save_wanted, self.ended_by_hook = False, self.hooks.agree_to_stop()
        self._follow_freezing()
        if self._at_boundary() and not self.stopping:
            is_first, self.has_validated = not self.has_validated, True
            if len(self.loaders) > 1 and is_first:  # save first, since a bug in evaluation shows the first time
                self.saver.save()
            self._validate(is_first)
        self.saver.save()
        self.state.freezing.refuse_new_parameters()

    def _validate(self, is_first: bool) -> None:
        progress, counts = self.progress, self._counts_for_patience()
        scores = self.validation.score("val", self._wants_stop)
        if scores is None:
            self.stopping = True
            return
        progress.scores, progress.scored_step = scores, progress.step
        if scores:
            self.validation.notice_other_data(is_first)
            value = progress.judge(self.config, counts)
            if self.state.scheduler and counts:
                self.state.scheduler.judge(value, str(progress.monitored).startswith("lowest"))
        self.logger.record_validation(self.evaluator.sample_text())
        self._call_hooks("after_validation")
        self.ended_by_hook = self.hooks.agree_to_stop()
        self.step.graphed.review()

    def _score_test(self) -> bool:
        scores = self.validation.score("test", self._wants_stop)
        self.logger.record_scores(scores or {})
        return scores is not None

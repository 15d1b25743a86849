"""The training loop. Each of its branches depends only on values that all ranks share."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from trainer.checkpoint.saver import Saver
from trainer.errors import Diverged
from trainer.inference.evaluator import most_unreadable, refuse_too_many_unreadable
from trainer.loader.base import Loaded
from trainer.loader.sampler import BatchSampler
from trainer.protocols import Phase
from trainer.report.trackers import Trackers
from trainer.runtime.stop_request import StopRequest
from trainer.step.host import PendingStep, StepResult
from trainer.step.memory_guard import PassTooLarge
from trainer.storage.run_folder import RunFolder
from trainer.training.banner import introduce, summarize
from trainer.training.metrics_logger import MetricsLogger

if TYPE_CHECKING:
    from trainer.training.trainer import Trainer

log = logging.getLogger(__name__)

_ALWAYS_TOLERATED = 2  # skipped steps, however short the run
_SHORTEST_SPAN = 1000  # of the steps that a share is taken of, so that early bad luck does not end a long run


class Loop:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.config, self.world, self.state = trainer, trainer.config, trainer.world, trainer.state
        self.progress, self.hooks = trainer.progress, trainer.hooks
        self.last_step = trainer.last_step

    @property
    def sampler(self) -> BatchSampler:
        return self.trainer.sampler

    def train(self, folder: RunFolder) -> str:
        """Train to the end or to an agreed stop, with the run's logs open. Return the run's status."""
        config, session, world, progress = self.config, self.trainer.session, self.world, self.progress
        introduce(
            self.trainer.job, self.state, self.sampler, self.trainer.evaluator.precision, world.size, self.last_step
        )
        if self.trainer.limits.tokens:
            log.info("%s", self.trainer.limits.describe())
        self.folder = folder
        status, started = "failed", time.monotonic()
        self.logger = MetricsLogger(
            self.trainer.job, self.state, self.trainer.recorder, self.hooks.metrics, self.last_step, world
        )
        self.logger.open(folder, "test" in self.trainer.loaders)
        self.logger.tokens_at_peak = self.trainer.tokens_at_peak
        if self.trainer.preview:
            self.trainer.recorder.text(1, "train/inputs", self.trainer.preview)
        self.saver = Saver(self.state, folder, config.checkpoint, world, self.logger.flush)
        trackers = Trackers(config.log.to if world.rank == 0 else [], folder, self.trainer.job.tree)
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
                tuning = {"tuned_step": asdict(self.trainer.tuning)} if self.trainer.tuning else {}
                graph = self.trainer.step.graphed.summary()
                self.logger.close(status=status, seconds=time.monotonic() - started, graph=graph, **tuning)
                trackers.finish(world.heartbeat.tick)
                session.stop_signal = request.signal_number
        if status == "interrupted" and progress.step > restart_after and world.all_agree(not request()):
            session.wants_restart = True
            log.info("step %d has passed this time, so the job restarts without CUDA_LAUNCH_BLOCKING", restart_after)
        if world.rank == 0:
            summarize(folder, config, ended_early=status == "finished" and progress.step < self.last_step)
        return status

    def _loop(self) -> str:
        progress, self._is_fresh = self.progress, True
        self.stopping = self.save_wanted = self.has_validated = self.ended_by_hook = self._has_prepared = False
        self.pending: deque[PendingStep] = deque()
        is_rescored = self.trainer.scores_are_stale and bool(progress.scores)
        if is_rescored:
            self.trainer.validation.score_best_again(self.folder)
        self._call_hooks("on_start")
        if self.trainer.thawing.thaw(progress.step, self.sampler.steps_per_epoch, self.state.freezing.changed()):
            self._follow_freezing()
        if is_rescored and progress.scored_step == progress.step:
            self._validate(is_first=True, counts=False)
            self.saver.save()
        if self._at_boundary() and progress.scored_step < progress.step:  # it was stopped while scoring
            self._validate_and_save()
        batches = self._batches()
        while not self.stopping and not self._done():
            started, step = time.perf_counter(), progress.step
            try:
                if is_fresh := self._is_fresh:
                    self._take_first_step(batches)
                else:
                    self._take_step(batches)
            except PassTooLarge as error:
                self._shrink_passes(error)
                batches = self._batches()
                continue
            if self.trainer.thawing.thaw(progress.step, self.sampler.steps_per_epoch):
                self._follow_freezing()
            self._call_hooks("after_step")
            if is_fresh:
                self.trainer.frozen_guard.refuse_changes()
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

    def _shrink_passes(self, error: PassTooLarge) -> None:
        self._absorb_results()
        self.trainer.shrink_passes(error.tokens)
        self._is_fresh = True
        self.logger.record_settled()
        text = "%s. Nothing is lost: step %d is taken again, and from now on %s"
        log.warning(text, error.message, self.progress.step + 1, self.trainer.limits.describe())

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
            self.trainer.step, self._is_fresh = self.trainer.builder.rebuild(self.state, self.trainer.step), True
            self.trainer.builder.announce_trained(self.state)
        elif changes:
            self.trainer.step.graphed.review()

    def _take_step(self, batches: Iterator[Loaded]) -> None:
        # A hook's request, or a task that thaws a parameter, makes all ranks pause, and they then agree on what it was.
        pause = self.saver.is_overdue() or self.hooks.wants_stop or self.state.freezing.is_unsettled()
        self.pending.append(self.trainer.step(self.progress.step, batches, self._wants_stop(), pause))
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
        return self.trainer.loaders["train"].read(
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
        progress = self.progress
        if (step - 1) % self.sampler.steps_per_epoch == 0:
            progress.unreadable_in_epoch = 0
        progress.unreadable_in_epoch += result.unreadable
        if result.unreadable and progress.unreadable_in_epoch > most_unreadable(self.config.loader, self._epoch_size):
            parts = self.world.all_gather_object(list(self.trainer.loaders["train"].unreadable))
            reasons = [reason for part in parts for reason in part]
            refuse_too_many_unreadable(progress.unreadable_in_epoch, self._epoch_size, reasons, self.config.loader)
        progress.skipped_steps += result.skipped or any(own.skipped for _, own in result.phases)
        if not result.phases:
            progress.non_finite_in_a_row = self._in_a_row(progress.non_finite_in_a_row, step, result)
        for phase, own in result.phases:
            counts = progress.non_finite_by_phase
            counts[phase.name] = self._in_a_row(counts.get(phase.name, 0), step, own, phase)
        self._limit_skipped_share(step, result.non_finite or any(own.non_finite for _, own in result.phases))

    @property
    def _epoch_size(self) -> int:
        return self.sampler.steps_per_epoch * self.sampler.batch_size

    def _limit_skipped_share(self, step: int, is_non_finite: bool) -> None:
        """End a job that skips now and then, as a few rows with NaN make it do. A streak has its own limit."""
        self.progress.non_finite_steps += is_non_finite
        count, share = self.progress.non_finite_steps, self.config.train.max_skipped_share
        if count <= _ALWAYS_TOLERATED or (is_non_finite and step < self.last_step):
            return
        if count > share * max(step, min(self.last_step, _SHORTEST_SPAN)):
            self.saver.wait()
            raise Diverged(
                f"the loss or gradient was not finite in {count} of {step} steps, whose samples were not learned. "
                f"That is more than train.max_skipped_share={share}"
            )

    def _in_a_row(self, so_far: int, step: int, result: StepResult, phase: Phase | None = None) -> int:
        """Return how many updates in a row were not finite, and end the job if they are too many."""
        of_phase, updates = (
            (f" of phase {phase.name}", math.ceil(self.last_step / phase.every)) if phase else ("", self.last_step)
        )
        if result.non_finite:
            log.warning("step %d%s was skipped on all ranks: its loss or gradient is not finite", step, of_phase)
        count = so_far + result.non_finite if result.skipped else 0
        # A run too short to reach the limit must not pass for a success either.
        if count >= min(self.config.train.max_skipped_steps, max(updates, 2)):
            self.saver.wait()
            raise Diverged(f"the loss or gradient{of_phase} was not finite in {count} steps in a row")
        return count

    def _validate_and_save(self) -> None:
        self.save_wanted, self.ended_by_hook = False, self.hooks.agree_to_stop()
        self._follow_freezing()
        is_saved = False
        if self._at_boundary() and not self.stopping:
            is_first, self.has_validated = not self.has_validated, True
            if is_saved := len(self.trainer.loaders) > 1 and is_first:  # a bug in evaluation shows the first time
                self.saver.save()
            self._validate(is_first, self._counts_for_patience())
        self.saver.save(same_weights=is_saved and not self.hooks.act_at("after_validation"))
        self.state.freezing.refuse_new_parameters()
        self.trainer.frozen_guard.refuse_changes()

    def _validate(self, is_first: bool, counts: bool) -> None:
        progress = self.progress
        scores = self.trainer.validation.score_val(self._wants_stop)
        if scores is None:
            self.stopping = True
            return
        progress.scores, progress.scored_step = scores, progress.step
        if scores:
            self.trainer.validation.notice_other_data(is_first)
            value = progress.judge(self.config, counts)
            if self.state.scheduler and counts:
                self.state.scheduler.judge(value, str(progress.monitored).startswith("lowest"))
        self.logger.record_validation(self.trainer.evaluator.sample_text())
        self._call_hooks("after_validation")
        self.ended_by_hook = self.hooks.agree_to_stop()
        self.trainer.step.graphed.review()

    def _score_test(self) -> bool:
        scores = self.trainer.validation.score_test(self.folder, self._wants_stop)
        self.logger.record_scores(scores or {})
        return scores is not None

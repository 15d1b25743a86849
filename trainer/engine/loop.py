"""The training loop. Every branch in it depends only on values that all ranks share."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trainer.checkpoint.saver import Saver
from trainer.checkpoint.state import TrainState
from trainer.config.schema import Config
from trainer.engine.device_half import StepResult
from trainer.engine.evaluator import Evaluator, refuse_too_many_unreadable
from trainer.engine.hooks import Hooks
from trainer.engine.metrics_logger import MetricsLogger
from trainer.engine.step import PendingStep, TrainStep
from trainer.errors import Diverged
from trainer.loader.base import Loaded, Loader
from trainer.loader.sampler import BatchSampler
from trainer.parallel.buffers import Buffers
from trainer.parallel.replicas import compare_replicas
from trainer.parallel.world import World

log = logging.getLogger(__name__)


@dataclass
class Loop:
    state: TrainState
    sampler: BatchSampler
    loaders: dict[str, Loader]  # by split
    train_step: TrainStep
    evaluator: Evaluator
    saver: Saver
    logger: MetricsLogger
    hooks: Hooks
    wants_stop: Callable[[], bool]
    config: Config
    world: World

    def __post_init__(self) -> None:
        self.progress, self.last_step = self.state.progress, self.logger.last_step
        self.stopping = self.save_wanted = self.has_validated = self.ended_by_hook = False
        self.pending: deque[PendingStep] = deque()

    def run(self) -> str:
        """Train to the end or to an agreed stop, and return the run's status."""
        progress, first_step = self.progress, self.progress.step + 1
        self.hooks.call("on_start")
        if self._at_boundary() and progress.scored_step < progress.step:  # it was stopped while scoring
            self._validate_and_save()
        batches = self._batches()
        while not self.stopping and not self._done():
            started, step = time.perf_counter(), progress.step
            if step + 1 == first_step:
                self._first_step(batches)
            else:
                self._step(batches)
            self.hooks.call("after_step")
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

    def _step(self, batches: Iterator[Loaded]) -> None:
        # A hook's request makes all ranks pause, and they then agree on what it was.
        pause = self.saver.is_overdue() or self.hooks.wants_stop
        self.pending.append(self.train_step(self.progress.step, batches, self.wants_stop(), pause))
        self.progress.step += 1
        self._absorb_results(leave=self.world.steps_ahead)

    def _first_step(self, batches: Iterator[Loaded]) -> None:
        with self.world.slow_start():
            self._step(batches)
            self._absorb_results()
            compare_replicas(self.state.trained, self.world)
        self.saver.prepare()

    def _batches(self) -> Iterator[Loaded]:
        """Up to the next validation, which needs the same workers."""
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
            self.logger.record_step(pending, result)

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
        if self._at_boundary() and not self.stopping:
            is_first, self.has_validated = not self.has_validated, True
            if len(self.loaders) > 1 and is_first:  # faults in evaluation show the first time
                self.saver.save()
            self._validate(is_first)
        self.saver.save()

    def _validate(self, is_first: bool) -> None:
        progress, counts = self.progress, self._counts_for_patience()
        scores = self._score("val")
        if scores is None:
            self.stopping = True
            return
        progress.scores, progress.scored_step = scores, progress.step
        if scores:
            progress.notice_other_data(self.evaluator.fingerprint, first_of_job=is_first)
            value = progress.judge(self.config, counts)
            if self.state.scheduler and counts:
                self.state.scheduler.judge(value, str(progress.monitored).startswith("lowest"))
        self.logger.record_validation(None if self.world.rank else self.evaluator.sample_text())
        self.hooks.call("after_validation")
        self.ended_by_hook = self.hooks.agree_to_stop()
        self.train_step.after_other_code()

    def _score_test(self) -> bool:
        scores = self._score("test")
        self.logger.record_scores(scores or {})
        return scores is not None

    def _score(self, split: str) -> dict[str, dict[str, float]] | None:
        """The weights' scores, and the EMA's; None if a stop came first."""
        if split not in self.loaders:
            return {}
        self.world.heartbeat.enter("evaluation")
        ema = self.state.ema
        self.world.broadcast([*Buffers(self.state.model).tensors(), *(ema.tensors if ema else [])])
        scores = {split: self.evaluator.score(self.loaders[split], give_up=self.wants_stop)}
        if ema and scores[split]:
            with ema.applied():
                scores[f"{split}_averaged"] = self.evaluator.score(self.loaders[split], give_up=self.wants_stop)
        return {name: metrics for name, metrics in scores.items() if metrics} if all(scores.values()) else None

"""The training loop. Every branch in it depends only on values that all ranks share."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator

from trainer.config import Config
from trainer.engine.evaluation import Evaluator, refuse_too_many_unreadable
from trainer.engine.journal import Journal
from trainer.engine.loader import Loader
from trainer.engine.plan import Slot
from trainer.engine.replicas import compare_replicas
from trainer.engine.saving import Saver
from trainer.engine.schedule import Schedule
from trainer.engine.state import TrainingState
from trainer.engine.step import PendingResult, StepResult
from trainer.errors import Diverged

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        state: TrainingState,
        evaluator: Evaluator,
        held_out: dict[str, Loader],
        saver: Saver,
        journal: Journal,
        wants_stop: Callable[[], bool],
        config: Config,
    ) -> None:
        self.stepper, self.average = state.stepper, state.average
        self.progress, self.world = state.progress, state.world
        self.evaluator, self.held_out, self.saver, self.journal = evaluator, held_out, saver, journal
        self.wants_stop, self.config, self.plan = wants_stop, config, state.stepper.plan
        self.schedule = Schedule(config.schedule, self.plan.steps_per_epoch, config.train.epochs)
        self.last_step = journal.last_step
        self.stopping = self.save_wanted = self.has_validated = False
        self.pending: deque[tuple[int, float, PendingResult]] = deque()

    def run(self) -> str:
        """Train to the end or to an agreed stop, and return the run's status."""
        progress, first_step = self.progress, self.progress.step + 1
        self.stepper.model.train()
        if self._at_boundary() and progress.scored_step < progress.step:  # it was stopped while scoring
            self._validate_and_save()
        batches = self.stepper.loader.read(self._own_slots())
        while not self.stopping and not self._done():
            started, step = time.perf_counter(), progress.step
            factor = self.schedule.factor(step, progress.plateau_drops)
            rate = self.stepper.optimizer.set_rates(factor, step // self.plan.steps_per_epoch)
            result = self.stepper.run(step, batches, self.wants_stop(), self.saver.is_overdue())
            progress.step += 1
            if self.average:
                self.average.update(step)
            self.pending.append((progress.step, rate, result))
            # A GPU's results are read one step late, so that it always has a step in its queue.
            self._absorb_results(leave=int(self.world.on_gpu))
            if progress.step == first_step:
                compare_replicas(self.stepper.model, self.world)
                self.saver.prepare()
            pause = self.stopping or self.save_wanted or self._at_boundary() or self.saver.is_due(progress.step)
            if pause:
                self._absorb_results()
            self.journal.count_step(step, time.perf_counter() - started)
            if pause:
                self._validate_and_save()
        self.saver.wait()
        if self._done() and progress.scored_step == progress.step and self._score_test():
            return "finished"
        return "interrupted"

    def _own_slots(self) -> Iterator[Slot]:
        steps = range(self.progress.step, self.last_step)
        return (slot for step in steps for slot in self.plan.slots(step, self.world.rank, self.world.size))

    def _done(self) -> bool:
        patience = self.config.train.patience
        return self.progress.step >= self.last_step or bool(patience and self.progress.stale_epochs >= patience)

    def _at_boundary(self) -> bool:
        return self.progress.step >= self.last_step or self.progress.step % self.plan.steps_per_epoch == 0

    def _absorb_results(self, leave: int = 0) -> None:
        while len(self.pending) > leave:
            step, rate, pending = self.pending.popleft()
            self.world.beacon.enter("reduce")
            result = pending.get()
            self.stopping |= result.stop
            self.save_wanted |= result.save
            self._count_faults(step, result)
            self.journal.record_step(step, rate, result)

    def _count_faults(self, step: int, result: StepResult) -> None:
        progress, loader = self.progress, self.stepper.loader
        if (step - 1) % self.plan.steps_per_epoch == 0:
            progress.unreadable_in_epoch = 0
        progress.unreadable_in_epoch += result.unreadable
        if progress.unreadable_in_epoch > loader.max_unreadable:
            reasons = [reason for part in self.world.gather(list(loader.unreadable)) for reason in part]
            refuse_too_many_unreadable(progress.unreadable_in_epoch, reasons, loader.max_unreadable)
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
        self.save_wanted = False
        if self._at_boundary() and not self.stopping:
            if self.held_out and not self.has_validated:  # faults in evaluation show the first time
                self.saver.save()
            self.has_validated = True
            self._validate()
        self.saver.save()

    def _validate(self) -> None:
        progress, epoch_ended = self.progress, self.progress.step % self.plan.steps_per_epoch == 0
        scores = self._score("val")
        if scores is None:
            self.stopping = True
            return
        progress.scores, progress.scored_step = scores, progress.step
        if scores:
            progress.judge(self.config, epoch_ended)
        self.journal.record_validation(self.evaluator.task)

    def _score_test(self) -> bool:
        scores = self._score("test")
        self.journal.record_scores(scores or {})
        return scores is not None

    def _score(self, split: str) -> dict[str, dict[str, float]] | None:
        """The weights' scores, and the average's; None if a stop came first."""
        if split not in self.held_out:
            return {}
        self.world.beacon.enter("evaluation")
        self.world.copy_from_first([*self.stepper.buffers.tensors(), *(self.average.tensors if self.average else [])])
        scores = {split: self.evaluator.score(self.held_out[split], give_up=self.wants_stop)}
        if self.average and scores[split]:
            with self.average.applied():
                scores[f"{split}_averaged"] = self.evaluator.score(self.held_out[split], give_up=self.wants_stop)
        return {name: metrics for name, metrics in scores.items() if metrics} if all(scores.values()) else None

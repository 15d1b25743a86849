"""Reports skipped steps, spikes of the loss and unreadable samples, and ends a run that has too many faults."""

import itertools
import json
import logging
import math
import re
import shlex
from collections import deque

from trainer.config.job import Job
from trainer.errors import Diverged
from trainer.inference.evaluator import most_unreadable, refuse_too_many_unreadable
from trainer.loader.base import Loader
from trainer.protocols import Phase
from trainer.state.train_state import TrainState
from trainer.step.types import StepResult
from trainer.training.setup import BatchPlan

log = logging.getLogger(__name__)


_ALWAYS_TOLERATED = 2  # skipped steps, however short the run
_SHORTEST_SPAN = 1000  # of the steps that a share is taken of, so that early bad luck does not end a long run
_SPIKE_SPAN = 100  # a loss is compared with those of so many steps before it
_ENOUGH_LOSSES = 20
_SPIKE_RATIO = 1.25
_EARLY_SPIKE_RATIO = 10  # a few losses say little about how much they vary


class StepFaults:
    """Keeps its counts in the run's Progress, so that they go on after a restart."""

    def __init__(self, job: Job, state: TrainState, plan: BatchPlan, loader: Loader) -> None:
        self._progress = state.progress
        self._world = state.strategy.world
        self._config = plan.config
        self._last_step = plan.last_step
        self._epoch_steps = state.steps_per_epoch
        self._epoch_size = state.steps_per_epoch * plan.sampler.batch_size
        self._loader = loader
        self._folder = job.config.run.dir
        self._can_inspect = state.stream is None
        self._is_from_python = bool(job.given.objects)
        self._losses: deque[float] = deque(maxlen=_SPIKE_SPAN)

    def count(self, step: int, result: StepResult) -> None:
        """All ranks must call it, for each step in order. `step` is counted from 1."""
        progress = self._progress
        self._count_unreadable(step, result.unreadable)
        progress.skipped_steps += result.skipped or any(own.skipped for _, own in result.phases)
        if not result.phases:
            progress.non_finite_in_a_row = self._in_a_row(progress.non_finite_in_a_row, step, result)
        for phase, own in result.phases:
            so_far = progress.non_finite_by_phase.get(phase.name, 0)
            progress.non_finite_by_phase[phase.name] = self._in_a_row(so_far, step, own, phase)
        if not result.skipped:
            self._notice_spike(step, result.loss_sum / result.weight)
        self._limit_skipped_share(step, result.non_finite or any(own.non_finite for _, own in result.phases))

    def _notice_spike(self, step: int, loss: float) -> None:
        """A spike lies far outside all recent losses. It is then one of them, and so is not reported again at once."""
        losses = self._losses
        ratio = _SPIKE_RATIO if len(losses) >= _ENOUGH_LOSSES else _EARLY_SPIKE_RATIO
        if losses and loss > ratio * losses[-1]:  # most steps end at this test
            highest = max(losses)
            lowest = min(losses)
            if lowest > 0 and loss > max(ratio * highest, highest + 2 * (highest - lowest)):
                text = "the loss of step %d is %.4g, and in the steps before it was at most %.4g.%s"
                log.warning(text, step, loss, highest, self._how_to_inspect(step))
        losses.append(loss)

    def _how_to_inspect(self, step: int) -> str:
        words = ["command=inspect", f"inspect.step={step}", f"run.dir={_as_value(str(self._folder))}"]
        if not self._can_inspect:
            return ""
        if self._is_from_python:
            return f" To see its samples, call fit again with the further overrides {words}"
        return f" To see its samples: python -m trainer {shlex.join(words)}"

    def _count_unreadable(self, step: int, count: int) -> None:
        progress = self._progress
        limits = self._config.loader
        if (step - 1) % self._epoch_steps == 0:
            progress.unreadable_in_epoch = 0
        progress.unreadable_in_epoch += count
        if count and progress.unreadable_in_epoch > most_unreadable(limits, self._epoch_size):
            of_ranks = self._world.all_gather_object(list(self._loader.unreadable))
            reasons = list(itertools.chain.from_iterable(of_ranks))
            refuse_too_many_unreadable(progress.unreadable_in_epoch, self._epoch_size, reasons, limits)

    def _in_a_row(self, so_far: int, step: int, result: StepResult, phase: Phase | None = None) -> int:
        """Return how many updates in a row were not finite, and end the job if they are too many."""
        if not result.skipped:
            return 0
        of_phase = f" of phase {phase.name}" if phase else ""
        if result.non_finite:
            text = "step %d%s was skipped on all ranks: its loss or gradient is not finite.%s"
            log.warning(text, step, of_phase, self._how_to_inspect(step))
        count = so_far + result.non_finite
        updates = math.ceil(self._last_step / phase.every) if phase else self._last_step
        # A run too short to reach the limit must not pass for a success either.
        if count >= min(self._config.train.max_skipped_steps, max(updates, 2)):
            raise Diverged(f"the loss or gradient{of_phase} was not finite in {count} steps in a row")
        return count

    def _limit_skipped_share(self, step: int, is_non_finite: bool) -> None:
        """End a job that skips now and then, as a few rows with NaN make it do. A streak has its own limit."""
        self._progress.non_finite_steps += is_non_finite
        count = self._progress.non_finite_steps
        share = self._config.train.max_skipped_share
        if count <= _ALWAYS_TOLERATED or (is_non_finite and step < self._last_step):
            return
        if count > share * max(step, min(self._last_step, _SHORTEST_SPAN)):
            raise Diverged(
                f"the loss or gradient was not finite in {count} of {step} steps, whose samples were not learned. "
                f"That is more than train.max_skipped_share={share}"
            )


def _as_value(path: str) -> str:
    """Hydra gives a meaning to commas, brackets and more, except within quotes."""
    return path if re.fullmatch(r"[\w/.+-]+", path) else json.dumps(path, ensure_ascii=False)

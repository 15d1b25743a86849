"""What gets recorded, and when. All ranks make the same calls, and rank 0 hands the figures to the report."""

from typing import Any

import torch

from trainer.config import Config
from trainer.engine.progress import Scores, tags_of
from trainer.engine.state import TrainingState
from trainer.engine.step import StepResult
from trainer.engine.timing import Breakdown, Throughput
from trainer.report.profiling import StepProfiler
from trainer.report.recorder import Recorder


class Journal:
    def __init__(
        self, state: TrainingState, recorder: Recorder, profiler: StepProfiler, config: Config, last_step: int
    ) -> None:
        self.last_step = last_step
        self.throughput = Throughput()
        self._stepper, self._progress, self._world = state.stepper, state.progress, state.world
        self._recorder, self._profiler, self._config = recorder, profiler, config.log
        self._epoch_steps = state.stepper.plan.steps_per_epoch
        self._breakdown = Breakdown(state.world, state.progress.step)
        self._profiler.before_step(state.progress.step + 1)

    def count_step(self, step: int, seconds: float) -> None:
        self.throughput.add(self._stepper.plan.span(step)[1], seconds)
        self._recorder.advance(step + 1)
        self._profiler.before_step(step + 2)
        if step == 0:
            self._recorder.inputs(self._stepper.latest_batch)
        self._stepper.latest_batch = None

    def record_step(self, step: int, rate: float, result: StepResult) -> None:
        progress, every = self._progress, self._config.every_steps
        if not result.skipped:
            progress.unlogged_loss += result.loss_sum
            progress.unlogged_weight += result.weight
        # Early steps are logged more often, so that a short run still has curves.
        at_boundary = step % self._epoch_steps == 0 or step == self.last_step
        timed = step % every == 0 or (step <= 100 and step % 10 == 0) or step == self.last_step
        if not (timed or at_boundary or step < 10):
            return
        tags: dict[str, Any] = {"train/lr": rate, "train/samples_per_second": self.throughput.recent()}
        if progress.unlogged_weight:
            tags["train/loss"] = progress.unlogged_loss / progress.unlogged_weight
        progress.unlogged_loss = progress.unlogged_weight = 0.0
        tags["train/grad_norm"] = None if result.skipped else result.gradient_norm
        tags["train/skipped_steps"] = progress.skipped_steps or None
        tags["train/unreadable_samples"] = progress.unreadable_in_epoch or None
        tags["train/peak_memory_mb"] = self._world.peak_memory_bytes() / 2**20
        if timed:
            tags.update(self._breakdown.measure(step, self._stepper.samples_seen))
        self._recorder.scalars(step, {tag: value for tag, value in tags.items() if value is not None})
        self._recorder.summary(self._standing(), throttled=True)

    def record_scores(self, scores: Scores) -> None:
        self._recorder.scalars(self._progress.step, tags_of(scores))
        self._recorder.scores(self._progress.step, scores)
        self._recorder.summary({**self._standing(), **scores})

    def record_validation(self, task: Any) -> None:
        self.record_scores(self._progress.scores)
        model, step = self._stepper.model, self._progress.step
        if self._config.histograms:
            self._recorder.histograms(step, model)
        if hasattr(task, "show") and self._world.rank == 0:
            model.eval()
            with torch.no_grad():
                self._recorder.text(step, "sample", task.show(model))
            model.train()

    def close(self, status: str) -> None:
        self._profiler.close()
        self._recorder.summary({**self._standing(), "status": status})

    def _standing(self) -> dict[str, Any]:
        progress, speed = self._progress, self.throughput.steady()
        return {
            "step": progress.step,
            "epoch": progress.step // self._epoch_steps,
            "skipped_steps": progress.skipped_steps,
            "best": {"of": progress.monitored, "value": progress.best, "step": progress.best_step},
            **({"samples_per_second": speed} if speed else {}),
        }

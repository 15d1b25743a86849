"""What gets recorded, and when. All ranks make the same calls, and rank 0 hands the figures to the report."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from trainer.assembly.frozen import needs_reference
from trainer.config.job import Job
from trainer.config.schema import flatten
from trainer.report.profiler import StepProfiler
from trainer.report.recorder import Recorder, RunDescription
from trainer.state.progress import Scores, nested, tags_of
from trainer.state.train_state import TrainState
from trainer.step.types import PendingStep, StepResult
from trainer.storage.run_folder import RunFolder
from trainer.training.setup import TrainingParts
from trainer.training.throughput import Breakdown, Throughput
from trainer.training.tokens import tokens_at_peak

_ALWAYS_COMPARED = ("seed", "optimizer.name", "optimizer.lr", "schedule.name", "train.batch_size", "train.epochs")
_TOKENS = "_tokens"


class MetricsLogger:
    """Turns the results of steps and validations into the figures of the log, TensorBoard and summary.json."""

    # `open` sets these, once the run has begun.
    _latest: dict[str, float]
    _breakdown: Breakdown
    _profiler: StepProfiler

    def __init__(self, job: Job, parts: TrainingParts, state: TrainState, recorder: Recorder, last_step: int) -> None:
        world = state.strategy.world
        self._job = job
        self._config = job.config.log
        self._parts = parts
        self._state = state
        self._progress = state.progress
        self._recorder = recorder
        self._last_step = last_step
        self._world = world
        self._epoch_steps = state.steps_per_epoch
        self._throughput = Throughput()
        self._peak_rate = tokens_at_peak(parts.model, needs_reference(job), parts.precision, world.device, world.size)
        self._own_work = 0
        self._own_metrics: dict[str, list[float]] = {}

    def open(self, folder: RunFolder, latest: dict[str, float]) -> None:
        """`latest` is kept up to date with the newest figure of each tag, which is the same on every rank."""
        self._latest = latest
        latest.update(tags_of(self._progress.scores))
        self._breakdown = Breakdown(self._world, self._progress.step)
        if self._world.rank == 0:
            self._open_recorder(folder)
        trace = folder.path / "profile" / f"rank-{self._world.rank}.json"
        self._profiler = StepProfiler(self._config.profile_steps, trace)
        self._profiler.before_step(self._progress.step + 1)

    def _open_recorder(self, folder: RunFolder) -> None:
        facts = self._state.facts
        step = self._progress.step
        run = RunDescription(
            self._job.config_text,
            _compared_keys(self._job),
            facts["info"]["preprocessing"],
            step,
            self._last_step,
            self._epoch_steps,
            "test" in self._parts.loaders,
        )
        self._recorder.open(
            folder,
            run,
            status="running",
            world_size=self._world.size,
            settled=facts["settled"],
            step=step,
            epoch=step // self._epoch_steps,
            **nested(self._progress.scores),
            strategy=self._state.strategy.name,
        )

    def count_step(self, samples: int, seconds: float) -> None:
        self._throughput.add(samples, seconds)
        self._recorder.advance(self._progress.step)
        self._profiler.before_step(self._progress.step + 1)

    def record_step(self, pending: PendingStep, result: StepResult, samples: int) -> None:
        step = pending.number
        self._latest["train/lr"] = pending.lr
        self._own_work += pending.own_work
        if pending.own_tokens:  # the count is the samples of the whole step, and so is added once
            _add_to(self._own_metrics, {_TOKENS: (pending.own_tokens, 0 if self._world.rank else samples)})
        if pending.figures:
            _add_to(self._own_metrics, pending.figures)
        if not result.skipped:
            self._progress.unlogged_loss += result.loss_sum
            self._progress.unlogged_weight += result.weight
            self._latest["train/loss"] = result.loss_sum / result.weight
            _add_to(self._own_metrics, result.own_metrics)
        # Early steps are logged more often, so that a short run still has curves.
        is_timed = step % self._config.every_steps == 0 or (step <= 100 and step % 10 == 0) or step == self._last_step
        if is_timed or step % self._epoch_steps == 0 or step < 10:
            self._log_step(pending, result, is_timed)

    def _log_step(self, pending: PendingStep, result: StepResult, is_timed: bool) -> None:
        """Log the means since the last logged step."""
        progress = self._progress
        self._pool_metrics()
        tags: dict[str, Any] = {
            f"train/{name}": total / count for name, (total, count) in progress.unlogged_metrics.items() if count
        }
        tokens_per_sample = tags.pop(f"train/{_TOKENS}", None)
        self._latest.update(tags)
        speed = self._throughput.recent()
        tags["train/lr"] = pending.lr
        tags["train/samples_per_second"] = speed
        if tokens_per_sample and speed:
            rate = speed * tokens_per_sample
            tags["train/tokens_per_second"] = rate
            tags["train/share_of_peak"] = self._peak_rate and rate / self._peak_rate
        if progress.unlogged_weight:
            tags["train/loss"] = progress.unlogged_loss / progress.unlogged_weight
        progress.unlogged_metrics = {}
        progress.unlogged_loss = progress.unlogged_weight = 0.0
        tags["train/grad_norm"] = None if result.skipped else result.gradient_norm
        tags["train/skipped_steps"] = progress.skipped_steps or None
        tags["train/unreadable_samples"] = progress.unreadable_in_epoch or None
        tags["train/peak_memory_mb"] = self._world.peak_memory_bytes() / 2**20
        if is_timed:
            tags.update(self._breakdown.measure(pending.number, self._own_work))
        self._recorder.scalars(pending.number, {tag: value for tag, value in tags.items() if value is not None})
        if pending.answers:
            self._recorder.text(pending.number, "train/answers", pending.answers)
        self._recorder.summary(self._standing(), throttled=True)

    def _pool_metrics(self) -> None:
        """Add up the task's metrics over the ranks, on the hosts. Only a log line or a checkpoint needs that."""
        if not self._world.all_agree(not self._own_metrics):
            for part in self._world.all_gather_object(self._own_metrics):
                _add_to(self._progress.unlogged_metrics, part)
            self._own_metrics = {}

    def flush(self) -> None:
        """Write the logs out before a checkpoint, so that they reach as far as it does. All ranks must call it."""
        self._pool_metrics()
        self._recorder.flush()

    def record_settled(self) -> None:
        self._recorder.summary({"settled": self._state.facts["settled"]})

    def record_scores(self, scores: Scores) -> None:
        self._latest.update(tags_of(scores))
        self._recorder.scalars(self._progress.step, tags_of(scores))
        self._recorder.scores(self._progress.step, scores)
        self._recorder.summary({**self._standing(), **nested(scores)})

    def record_validation(self, sample_text: str | None) -> None:
        self.record_scores(self._progress.scores)
        if self._config.histograms:
            self._recorder.histograms(self._progress.step, self._state.model)
        if sample_text is not None:
            self._recorder.text(self._progress.step, "sample", sample_text)

    def close(self, status: str, seconds: float, graph: dict[str, Any]) -> None:
        self._profiler.close()
        ending = {"bound_by": self._breakdown.bound_by(), "status": status, "seconds": seconds, "graph": graph}
        if tuning := self._parts.task.built_in.tuning:
            ending["tuned_step"] = asdict(tuning)
        self._recorder.summary({**self._standing(), **ending})
        self._recorder.close()

    def _standing(self) -> dict[str, Any]:
        progress = self._progress
        speed = self._throughput.steady()
        return {
            "step": progress.step,
            "epoch": progress.step // self._epoch_steps,
            "skipped_steps": progress.skipped_steps,
            "best": {"of": progress.monitored, "value": progress.best, "step": progress.best_step},
            **({"samples_per_second": speed} if speed else {}),
        }


def _compared_keys(job: Job) -> dict[str, Any]:
    """The settings that TensorBoard shows beside the scores. All of them would push the scores off the screen."""
    flat = flatten(job.tree)
    named = job.swept or [*_ALWAYS_COMPARED, *job.overrides]
    keys = [key if key in flat else f"choices.{key}" for key in named]
    return {key.removeprefix("choices."): flat[key] for key in keys if key in flat and key != "run.dir"}


def _add_to(totals: dict[str, list[float]], more: Mapping[str, Sequence[float]]) -> None:
    for name, pair in more.items():
        totals[name] = [old + new for old, new in zip(totals.get(name, (0.0, 0.0)), pair, strict=True)]

"""What gets recorded, and when. All ranks make the same calls, and rank 0 hands the figures to the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.config.job import Job
from trainer.config.schema import flatten
from trainer.parallel.world import World
from trainer.report.profiler import StepProfiler
from trainer.report.recorder import Recorder, RunDescription
from trainer.state.progress import Scores, nested, tags_of
from trainer.state.train_state import TrainState
from trainer.step.host import PendingStep, StepResult
from trainer.storage.run_folder import RunFolder
from trainer.training.throughput import Breakdown, Throughput

_ALWAYS_COMPARED = ("seed", "optimizer.name", "optimizer.lr", "schedule.name", "train.batch_size", "train.epochs")
_TOKENS = "_tokens"


class MetricsLogger:
    tokens_at_peak: float | None = None

    def __init__(
        self, job: Job, state: TrainState, recorder: Recorder, latest: dict[str, float], last_step: int, world: World
    ) -> None:
        self._job, self._config, self._state, self._progress = job, job.config.log, state, state.progress
        self._recorder, self._last_step, self._world = recorder, last_step, world
        self.latest, self.throughput = latest, Throughput()  # the latest figures by tag, the same on every rank
        self.latest.update(tags_of(state.progress.scores))
        self._epoch_steps, self._own_work = state.steps_per_epoch, 0
        self._own_metrics: dict[str, list[float]] = {}
        self._breakdown = Breakdown(world, state.progress.step)

    def open(self, folder: RunFolder, has_test: bool) -> None:
        job, facts, step, world = self._job, self._state.facts, self._progress.step, self._world
        if world.rank == 0:
            # A sweep compares only what varies, or the metrics' columns would be pushed off the screen.
            flat, named = flatten(job.tree), job.swept or [*_ALWAYS_COMPARED, *job.overrides]
            keys = [key if key in flat else f"choices.{key}" for key in named]
            compared = {key.removeprefix("choices."): flat[key] for key in keys if key in flat and key != "run.dir"}
            lengths = step, self._last_step, self._epoch_steps
            run = RunDescription(job.config_text, compared, facts["info"]["preprocessing"], *lengths, has_test)
            standing = {"step": step, "epoch": step // self._epoch_steps, **nested(self._progress.scores)}
            count = self._state.strategy.shard_count
            standing["strategy"] = "ddp" if count == 1 else "fsdp" if count == world.size else "hsdp"
            self._recorder.open(
                folder, run, status="running", world_size=world.size, settled=facts["settled"], **standing
            )
        self._profiler = StepProfiler(self._config.profile_steps, folder.path / "profile" / f"rank-{world.rank}.json")
        self._profiler.before_step(step + 1)

    def count_step(self, samples: int, seconds: float) -> None:
        self.throughput.add(samples, seconds)
        self._recorder.advance(self._progress.step)
        self._profiler.before_step(self._progress.step + 1)

    def record_step(self, pending: PendingStep, result: StepResult, samples: int) -> None:
        step = pending.number
        self.latest["train/lr"] = pending.lr
        self._own_work += pending.own_work
        progress, every = self._progress, self._config.every_steps
        if pending.own_tokens:  # the count is the samples of the whole step, and so is added once
            _add_to(self._own_metrics, {_TOKENS: (pending.own_tokens, 0 if self._world.rank else samples)})
        if not result.skipped:
            progress.unlogged_loss += result.loss_sum
            progress.unlogged_weight += result.weight
            self.latest["train/loss"] = result.loss_sum / result.weight
            _add_to(self._own_metrics, result.own_metrics)
        # Early steps are logged more often, so that a short run still has curves.
        at_boundary = step % self._epoch_steps == 0 or step == self._last_step
        timed = step % every == 0 or (step <= 100 and step % 10 == 0) or step == self._last_step
        if not (timed or at_boundary or step < 10):
            return
        self._pool_metrics()
        tags: dict[str, Any] = {
            f"train/{name}": total / count for name, (total, count) in progress.unlogged_metrics.items() if count
        }
        tokens_per_sample, speed = tags.pop(f"train/{_TOKENS}", None), self.throughput.recent()
        self.latest.update(tags)
        tags.update({"train/lr": pending.lr, "train/samples_per_second": speed})
        if tokens_per_sample and speed:
            tags["train/tokens_per_second"] = rate = speed * tokens_per_sample
            tags["train/share_of_peak"] = self.tokens_at_peak and rate / self.tokens_at_peak
        progress.unlogged_metrics = {}
        if progress.unlogged_weight:
            tags["train/loss"] = progress.unlogged_loss / progress.unlogged_weight
        progress.unlogged_loss = progress.unlogged_weight = 0.0
        tags["train/grad_norm"] = None if result.skipped else result.gradient_norm
        tags["train/skipped_steps"] = progress.skipped_steps or None
        tags["train/unreadable_samples"] = progress.unreadable_in_epoch or None
        tags["train/peak_memory_mb"] = self._world.peak_memory_bytes() / 2**20
        if timed:
            tags.update(self._breakdown.measure(step, self._own_work))
        self._recorder.scalars(step, {tag: value for tag, value in tags.items() if value is not None})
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
        self.latest.update(tags_of(scores))
        self._recorder.scalars(self._progress.step, tags_of(scores))
        self._recorder.scores(self._progress.step, scores)
        self._recorder.summary({**self._standing(), **nested(scores)})

    def record_validation(self, sample_text: str | None) -> None:
        self.record_scores(self._progress.scores)
        if self._config.histograms:
            self._recorder.histograms(self._progress.step, self._state.model)
        if sample_text is not None:
            self._recorder.text(self._progress.step, "sample", sample_text)

    def close(self, **facts: Any) -> None:
        self._profiler.close()
        self._recorder.summary({**self._standing(), "bound_by": self._breakdown.bound_by(), **facts})
        self._recorder.close()

    def _standing(self) -> dict[str, Any]:
        progress, speed = self._progress, self.throughput.steady()
        return {
            "step": progress.step,
            "epoch": progress.step // self._epoch_steps,
            "skipped_steps": progress.skipped_steps,
            "best": {"of": progress.monitored, "value": progress.best, "step": progress.best_step},
            **({"samples_per_second": speed} if speed else {}),
        }


def _add_to(totals: dict[str, list[float]], more: Mapping[str, Sequence[float]]) -> None:
    for name, pair in more.items():
        totals[name] = [old + new for old, new in zip(totals.get(name, (0.0, 0.0)), pair, strict=True)]

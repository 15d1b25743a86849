"""Trains the job for a few steps, and again with no CUDA graph and across a stop. Neither may change a bit."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from trainer.checkpoint.saver import Saver
from trainer.config.job import Job
from trainer.report.checks import Check
from trainer.training.trainer import Trainer, set_up
from trainer.trials.against_plain import does_not_repeat
from trainer.trials.bench import Bench, Changes
from trainer.trials.comparison import Comparison
from trainer.trials.recording import Recording, StepRecord

_BEFORE_REPLAY = 12  # steps, until a graph has been captured and checked
_NOISE_FACTOR = 10
_GRAPH = "train.graph"
_STOP = "a stop"
_ADVICE = {
    _GRAPH: "A graph runs no Python, so what the step changes there stands still. Set train.graph=false.",
    _STOP: "Some state is not saved. Keep it in a persistent buffer, or give its hook a state_dict.",
}


class AgainstItself:
    """All ranks make each call, and get the same results."""

    def __init__(self, job: Job, bench: Bench, steps: int) -> None:
        self._bench = bench
        self._steps = steps
        train = job.config.train
        self._must_repeat = not bench.session.world.on_gpu or train.deterministic or train.invariant
        self._noise: Comparison | None = None
        self._common: dict[str, object] = {}

    def checks(self) -> list[Check]:
        with _kernels_that_repeat(is_wanted=not self._must_repeat):
            self._unbroken, graph = self._take_unbroken()
            checks = []
            if graph["replayed_steps"]:
                checks += self._judge("graph", _GRAPH, self._take({_GRAPH: False}, len(self._unbroken)), self._unbroken)
            elif self._bench.session.world.on_gpu:
                checks.append(Check("graph", "pass", f"no step was replayed, since {graph['reason']}"))
            if any(check.status == "fail" for check in checks):  # after a stop, the first steps are not replayed
                return checks
            if len(self._unbroken) < 2:
                return [*checks, Check("stop", "warn", "the run has only one step")]
            return checks + self._judge("stop", _STOP, self._unbroken, self._take_across_a_stop())

    def _take_unbroken(self) -> tuple[list[StepRecord], dict[str, object]]:
        with self._bench.trial() as session:
            recording = Recording(holds_weights=False)
            trainer = Trainer(self._bench.job({}), session, observer=recording)
            if decode := trainer.state.facts["settled"].get("decode"):  # `auto` may go by a timing
                self._common["data.decode"] = decode
            wanted = 2 * self._steps
            if not trainer.step.graphed.given_up:
                wanted = max(wanted, _BEFORE_REPLAY + self._steps + 1)  # an epoch's short last batch is not replayed
            records = recording.record(trainer, min(wanted, trainer.plan.last_step))
            graph = trainer.step.graphed.summary()
            del trainer, recording
        return records, graph

    def _take(self, changes: Changes, last_step: int) -> list[StepRecord]:
        with self._bench.trial() as session:
            recording = Recording(holds_weights=False)
            job = self._bench.job({**self._common, **changes})
            records = recording.record(Trainer(job, session, observer=recording), last_step)
            del recording
        return records

    def _take_across_a_stop(self) -> list[StepRecord]:
        """Save as a run does, build everything anew, and go on from the files."""
        folder = self._bench.folder
        stop = min(self._steps, len(self._unbroken) // 2)
        with self._bench.trial() as session:
            job = self._bench.job(self._common)
            trainer = set_up(job, folder, session)
            for _ in trainer.rehearse(stop):
                pass
            saver = Saver(trainer.state, folder, trainer.config.checkpoint, flush_logs=lambda: None)
            saver.save()
            saver.wait()
            saved = job.tree
            del job, trainer, saver
        with self._bench.trial() as session:
            recording = Recording(holds_weights=False)
            job = replace(self._bench.job(self._common), saved=saved, tree=saved)
            job.config.choices.pop("lr", None)
            for key in ("lr", "head_lr"):  # a run keeps the rates that were suited to its model
                setattr(job.config.optimizer, key, saved["optimizer"].get(key))
            records = recording.record(set_up(job, folder, session, recording), min(2 * stop, len(self._unbroken)))
            del job, recording
        self._bench.forget_checkpoints()
        return records

    def _judge(self, name: str, cause: str, expected: list[StepRecord], found: list[StepRecord]) -> list[Check]:
        comparison = Comparison(expected, found)
        if not comparison.steps:
            return [Check(name, "warn", "every step was skipped, as its loss or gradient was not finite")]
        tolerance = 0.0
        if comparison.largest:
            self._noise = self._noise or Comparison(self._unbroken, self._take({}, len(self._unbroken)))
            if self._noise.largest and self._must_repeat:
                return [does_not_repeat(name, self._noise.first_difference(0.0))]
            tolerance = _NOISE_FACTOR * self._noise.largest
        checks = comparison.as_checks(name, tolerance, self._steps)
        if not comparison.largest <= tolerance:
            detail = f"{cause} changes the result: {comparison.first_difference(tolerance)}"
            return [*checks, Check(name, "fail", detail, _ADVICE[cause])]
        if noise := tolerance / _NOISE_FACTOR:
            detail = f"the GPU's kernels do not repeat their bits, and two equal runs differ by {noise:.1g}"
            return [*checks, Check(name, "warn", detail, "For an exact comparison, set train.deterministic=true.")]
        return checks


@contextmanager
def _kernels_that_repeat(is_wanted: bool) -> Iterator[None]:
    """Take such kernels where torch has them. train.deterministic would refuse a model that needs any other."""
    if not is_wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*eterministic")
            yield
    finally:
        torch.use_deterministic_algorithms(False)

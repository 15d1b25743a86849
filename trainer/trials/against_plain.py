"""Compares the job's gradients with those of the plainest way to compute them, and finds the setting at fault.

The weights are held, so a difference cannot grow from step to step, and means a fault in that very step.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainer.config.job import Job
from trainer.errors import JobError, UserError, first_line, headline
from trainer.loader.sampler import BatchSampler
from trainer.report.checks import Check
from trainer.training.trainer import Trainer
from trainer.trials.bench import Bench
from trainer.trials.calm import without_functional_dropout
from trainer.trials.comparison import Comparison
from trainer.trials.recording import Recording, StepRecord
from trainer.trials.settings import CUTS, RANKS, TOLERANCES, Profile, Setting, comparable

_SETTLING_STEPS = 12  # fp16's loss scale may skip so many
_NOISE_FACTOR = 3
_IN_FP32 = {"train.precision": "fp32", "train.tf32": False, "distributed.compress": "none"}


@dataclass
class _Trial:
    steps: list[StepRecord]
    has_drawn: bool
    problem: str | None = None  # it has raised this


class AgainstPlain:
    """All ranks make each call, and get the same results."""

    def __init__(self, job: Job, bench: Bench, steps: int) -> None:
        self._bench = bench
        self._world = bench.session.world
        self._shown_steps = steps
        self._common = comparable(job.config)
        self._name = "plain"

    def checks(self) -> list[Check]:
        with without_functional_dropout():
            configured, self._profile = self._take_configured()
            return self._judge(configured, self._profile)

    def checks_in_fp32(self) -> list[Check]:
        """Call this after `checks`. A small fault, such as a leak between samples, is lost in coarse rounding."""
        if self._profile.rounding == "fp32":
            return []
        self._name = "in fp32"
        self._common |= _IN_FP32
        obstacle = self._profile.against_fp32
        if not obstacle:
            try:
                return self.checks()
            except UserError as error:
                obstacle = first_line(error)
        return [Check(self._name, "warn", f"not compared, so a fault within the tolerance would go unseen: {obstacle}")]

    def _judge(self, configured: _Trial, profile: Profile) -> list[Check]:
        settings = profile.settings
        remarks = list(profile.remarks)
        status = "pass"
        plain = self._take(settings)
        comparison = self._compare(plain, configured)
        tolerance = TOLERANCES[profile.rounding]
        if not comparison.largest <= tolerance and (reason := _why_cuts_matter(plain, configured, profile)):
            status = "warn"
            remarks.append(f"in the job's own micro-batches, since {reason}, so a loss that depends on them is missed")
            settings = settings[1:]
            plain = self._take(settings)
            comparison = self._compare(plain, configured)
        if not comparison.largest <= tolerance and profile.precision != "fp32":
            tolerance = max(tolerance, _NOISE_FACTOR * self._noise(settings, plain))
        checks = comparison.as_checks(self._name, tolerance, self._shown_steps)
        if not comparison.steps:
            return [
                Check(self._name, "fail", comparison.first_difference(tolerance), "Look at them with command=inspect.")
            ]
        if not comparison.largest <= tolerance:
            return [*checks, self._blame(settings, plain, comparison, tolerance)]
        if not any(step.found.gradient_norm for step in comparison.steps):
            return [*checks, Check(self._name, "warn", "every gradient is zero, so only the losses were compared")]
        without = ", ".join(setting.name for setting in settings)
        detail = f"these make no difference: {without}" if without else "the job is as plain as it can be"
        return [*checks, Check(self._name, status, "; ".join([detail, *(f"compared {text}" for text in remarks)]))]

    def _take_configured(self) -> tuple[_Trial, Profile]:
        with self._bench.trial() as session:
            recording = Recording(holds_weights=True)
            trainer = Trainer(self._bench.job(self._common), session, observer=recording)
            self._may_overflow = trainer.parts.precision == "fp16"
            self._last_step = min(self._shown_steps + _SETTLING_STEPS * self._may_overflow, trainer.plan.last_step)
            steps = recording.record(trainer, self._last_step)
            self._sampler: BatchSampler = trainer.sampler
            self._common["train.precision"] = trainer.parts.precision
            trial = _Trial(steps, not self._world.all_agree(not recording.has_drawn))
            profile = Profile.of(trainer)
            del trainer, recording
        return trial, self._world.on_first(lambda: profile)

    def _take(self, left_out: list[Setting], more: dict[str, Any] | None = None) -> _Trial:
        """Take the steps without these settings. Unless the cuts are among them, they are those of the job."""
        names = {setting.name for setting in left_out}
        changes = self._common | {key: value for setting in left_out for key, value in setting.plain.items()}
        is_alone = RANKS in names or self._world.size == 1

        def take() -> _Trial:
            with self._bench.trial(is_alone=RANKS in names) as session:
                recording = Recording(holds_weights=True)
                trainer = Trainer(self._bench.job(changes | (more or {})), session, observer=recording)
                if CUTS not in names:
                    trainer.cut_by(self._sampler)
                steps = recording.record(trainer, self._last_step)
                trial = _Trial(steps, not session.world.all_agree(not recording.has_drawn))
                del trainer, recording
            return trial

        def take_or_give_up() -> _Trial:
            try:
                return take()
            except Exception as error:  # a model may fail on a batch of one, as one that calls squeeze() does
                if CUTS not in names or isinstance(error, JobError):
                    raise
                return _Trial([], False, headline(error))

        return self._world.on_first(take_or_give_up) if is_alone else take()

    def _compare(self, expected: _Trial, found: _Trial) -> Comparison:
        return Comparison(expected.steps, found.steps, self._may_overflow)

    def _noise(self, settings: list[Setting], plain: _Trial) -> float:
        """Measure what 16 bits do to this model: a deep one may round by more than the usual tolerance."""
        if self._profile.against_fp32:
            return 0.0
        with suppress(UserError):  # float32 may not fit
            comparison = self._compare(self._take(settings, _IN_FP32), plain)
            return comparison.largest if comparison.steps else 0.0
        return 0.0

    def _blame(self, settings: list[Setting], plain: _Trial, with_all: Comparison, tolerance: float) -> Check:
        """Put the settings back one by one, until the steps differ from the plain ones."""
        again = self._compare(plain, self._take(settings))
        if not again.largest <= tolerance or not settings:
            found = (again if settings else with_all).first_difference(tolerance)
            return does_not_repeat(self._name, found)
        for place, setting in enumerate(settings, start=1):
            rest = settings[place:]
            comparison = self._compare(plain, self._take(rest)) if rest else with_all
            if not comparison.largest <= tolerance:
                detail = f"{setting.name} changes the result: {comparison.first_difference(tolerance)}"
                return Check(self._name, "fail", detail, setting.advice)
        raise AssertionError("the job with all its settings differs")


def _why_cuts_matter(plain: _Trial, configured: _Trial, profile: Profile) -> str | None:
    if plain.problem:
        return f"a pass of one sample fails ({plain.problem[:100]})"
    if profile.is_batchwise:
        return "the router's loss is taken over each"
    if plain.has_drawn or configured.has_drawn:
        return "it draws random numbers for each"
    return None


def does_not_repeat(name: str, difference: str) -> Check:
    advice = "Look for a generator of your own, such as random.Random(), or for state in a global variable."
    return Check(name, "fail", f"the same job does not repeat its result: {difference}", advice)

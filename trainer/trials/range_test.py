"""Leslie Smith's range test: the job trains while its learning rate rises, until the loss blows up."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.config.job import Job
from trainer.config.schema import FindLrConfig, ScheduleConfig, require
from trainer.errors import UserError
from trainer.runtime.session import Session
from trainer.step.observer import StepObserver
from trainer.training.trainer import Trainer
from trainer.trials.bench import Bench

_LEAST_STEPS = 20
_SMOOTHING = 0.1  # the share of the steps that a mean is taken over
_BLOWN_UP = 2  # times the loss at the start
_SAFETY = 10  # at the lowest loss, training is already on the edge of diverging
_LEAST_FALL = 3  # in standard errors of the smoothed loss


class _RisingRate(StepObserver):
    """Is the job's schedule, with rates that are evenly spaced on a logarithmic scale."""

    def __init__(self, settings: FindLrConfig) -> None:
        self.rates = np.geomspace(settings.lowest, settings.highest, settings.steps).tolist()
        self.base = 1.0  # optimizer.lr, of which the other groups' rates stay the same multiples
        self.schedule = self

    def factor(self, step: int, plateau_drops: int = 0) -> float:
        return self.rates[step] / self.base


@dataclass
class RangeTest:
    """The loss of each step before its update, and the rate that the test suggests."""

    rates: list[float]
    losses: list[float]
    smoothed: list[float]
    suggestion: float | None
    remark: str

    def as_plain_values(self) -> dict[str, Any]:
        return dict(vars(self))


def range_test(job: Job, session: Session) -> RangeTest:
    settings = job.config.find_lr
    require(settings.steps >= _LEAST_STEPS, "find_lr.steps", settings.steps, f"at least {_LEAST_STEPS}")
    require(settings.highest > settings.lowest, "find_lr.highest", settings.highest, "above find_lr.lowest")
    require(job.config.optimizer.lr > 0, "optimizer.lr", job.config.optimizer.lr, "above 0")
    window = max(round(_SMOOTHING * settings.steps), 3)
    rising = _RisingRate(settings)
    rates: list[float] = []
    losses: list[float] = []
    changes = {"train.steps": settings.steps, "schedule": ScheduleConfig(), "optimizer.unfreeze": []}
    with Bench(job, session) as bench, bench.trial() as own_session:
        trainer = Trainer(bench.job(changes), own_session, observer=rising)
        if trainer.parts.task.built_in.on_policy:
            raise UserError("command=find_lr needs a loss that falls, and this task learns from the model's answers.")
        rising.base = trainer.config.optimizer.lr
        for rate, result in zip(rising.rates, trainer.rehearse(settings.steps), strict=False):
            if result.non_finite:
                break
            if not result.skipped:
                rates.append(rate)
                losses.append(result.loss_sum / result.weight)
            if _has_blown_up(losses, window):
                break
    if len(losses) < window:
        raise UserError(f"the loss was not finite in step {len(losses) + 1}, at a tiny rate. Try command=inspect.")
    return _read(rates, losses, window, reached_end=rates[-1] == rising.rates[-1])


def _has_blown_up(losses: list[float], window: int) -> bool:
    start = losses[:window]
    return len(losses) > window and min(losses[-3:]) > max(start) + (_BLOWN_UP - 1) * abs(np.mean(start))


def _read(rates: list[float], losses: list[float], window: int, reached_end: bool) -> RangeTest:
    # Each mean belongs to the middle of its window, so that the curve does not lag behind the rates.
    means = np.convolve(losses, np.ones(window) / window, "valid")
    margin = (window - 1) // 2
    smoothed = [math.nan] * margin + means.tolist() + [math.nan] * (window - 1 - margin)
    best = int(np.nanargmin(smoothed))
    noise = np.std(losses[: 2 * window]) * math.sqrt(2 / window)
    if means[0] - smoothed[best] <= _LEAST_FALL * noise:
        remark = "the loss did not fall by more than it varies. Raise train.batch_size or find_lr.steps."
        return RangeTest(rates, losses, smoothed, None, remark)
    remark = f"the loss was lowest near {rates[best]:.1e}, and the suggestion is a tenth of that"
    if reached_end and best == margin + len(means) - 1:
        remark = "the loss was still falling at the end, so a higher find_lr.highest may suggest more"
    return RangeTest(rates, losses, smoothed, float(f"{rates[best] / _SAFETY:.1g}"), remark)

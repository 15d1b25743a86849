"""Progress for a person: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

_LINE_SECONDS = 10.0


def format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {_number(value)}" for name, value in metrics.items())


def format_speed(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}"


def progress_bar(total: int, unit: str, shown: bool) -> "tqdm[Any]":
    """A bar on a terminal, and nothing elsewhere."""
    return tqdm(total=total, unit=unit, disable=None if shown else True, leave=False, dynamic_ncols=True)


def _number(value: float | None) -> str:
    if value is None:
        return "nan"
    return str(value) if isinstance(value, int) else f"{value:.5g}"


class Console:
    """Shows a run's progress and scores in the terminal."""

    def __init__(self, steps_done: int, last_step: int, epoch_steps: int) -> None:
        self._first_step = steps_done
        self._last_step = last_step
        self._epoch_steps = epoch_steps
        self._started = time.monotonic()
        self._last_line = -_LINE_SECONDS
        self._bar = None
        if sys.stdout.isatty():
            self._bar = tqdm(
                total=last_step, initial=steps_done, unit="step", file=sys.stdout, dynamic_ncols=True, leave=False
            )

    def advance(self, step: int) -> None:
        if self._bar is not None:
            self._bar.update(step - self._bar.n)

    def _epoch(self, step: int) -> str:
        return f"epoch {-(-step // self._epoch_steps)}/{-(-self._last_step // self._epoch_steps)}"

    def training(self, step: int, tags: dict[str, float]) -> None:
        figures = f"loss {tags['train/loss']:.4f}, lr {tags['train/lr']:.3g}"
        if "train/reward" in tags:  # the loss of reinforcement learning stays near 0, however well it goes
            figures = f"reward {tags['train/reward']:.4g}, {figures}"
        if speed := tags.get("train/samples_per_second"):
            figures += f", {format_speed(speed)} samples/s"
        if speed := tags.get("train/tokens_per_second"):
            figures += f", {speed:,.0f} tokens/s"
        if share := tags.get("train/share_of_peak"):
            figures += f", {share:.0%} of the GPUs' peak"
        if self._bar is not None:
            self._bar.set_description(self._epoch(step), refresh=False)
            self._bar.set_postfix_str(figures, refresh=False)
        now = time.monotonic()
        if now - self._last_line >= _LINE_SECONDS:
            self._last_line = now
            taken = step - self._first_step
            if taken > 1:
                figures += f", {tqdm.format_interval((now - self._started) / taken * (self._last_step - step))} left"
            where = f"{self._epoch(step)}, step {step}/{self._last_step}"
            log.info("%s: %s", where, figures, extra={"file_only": self._bar is not None})

    def scores(self, step: int, scores: dict[str, dict[str, float]]) -> None:
        for split, metrics in scores.items():
            log.info("%s, step %d: %s %s", self._epoch(step), step, split, format_metrics(metrics))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

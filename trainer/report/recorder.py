"""Sends a run's figures to the console, TensorBoard and the JSON files."""

import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

from torch import nn

from trainer.report import pictures
from trainer.report.console import Console
from trainer.report.metrics_file import MetricsFile
from trainer.storage.files import read_json, write_json
from trainer.storage.run_folder import RunFolder

log = logging.getLogger(__name__)
P = ParamSpec("P")


@dataclass
class RunDescription:
    """What the Recorder must know of a run to lay out its progress bar and its dashboard."""

    config_text: str
    hyperparameters: dict[str, Any]
    preprocessing: dict[str, Any]
    steps_done: int
    last_step: int
    epoch_steps: int
    has_test: bool


def _when_open(method: Callable[Concatenate["Recorder", P], None]) -> Callable[Concatenate["Recorder", P], None]:
    """Run the method only on an open recorder. A failed write gives one warning, and does not end the run."""

    @functools.wraps(method)
    def guarded(recorder: "Recorder", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not recorder.is_open:
            return
        try:
            method(recorder, *args, **kwargs)
            for file in recorder.files:
                file.flush()
        except OSError as error:
            if not recorder.has_warned:
                recorder.has_warned = True
                log.warning(
                    "cannot write the run's logs (%s); they are kept in memory until writing works", error.strerror
                )

    return guarded


class Recorder:
    """Does nothing until it is opened, which only rank 0 does."""

    is_open = has_warned = False

    def open(self, folder: RunFolder, run: RunDescription, **summary: Any) -> None:
        from trainer.report.board import Board  # a slow import that the other ranks can do without

        self._folder = folder
        self._run = run
        speed = read_json(folder.summary).get("samples_per_second")
        self._summary: dict[str, Any] = {"samples_per_second": speed, "val": None, "test": None, **summary}
        self._summary_time = 0.0
        self._has_hyperparameters = False
        self._has_inputs = run.steps_done > 0
        write_json(folder.summary, self._summary)
        self._metrics = MetricsFile(folder.metrics, run.steps_done)
        self._board = Board(folder.tensorboard, run.steps_done)
        self._board.describe_run(run.config_text, run.steps_done + bool(run.steps_done))
        self._console = Console(run.steps_done, run.last_step, run.epoch_steps)
        self.files = [self._metrics.file, self._board.file]
        self.is_open = True

    def advance(self, step: int) -> None:
        if self.is_open:
            self._console.advance(step)

    @_when_open
    def scalars(self, step: int, tags: dict[str, float]) -> None:
        if {"train/loss", "train/lr"} <= tags.keys():
            self._console.training(step, tags)
        if tags:
            self._board.scalars(step, self._metrics.add(step, tags))

    @_when_open
    def scores(self, step: int, scores: dict[str, dict[str, float]]) -> None:
        self._console.scores(step, scores)
        if not self._has_hyperparameters:  # only now are the metrics' names known
            self._has_hyperparameters = True
            splits = [name for name in scores if name.startswith("val/")] or ["val"]
            if self._run.has_test:
                splits.append("test")
            names = [name for name in next(iter(scores.values()), {}) if name != "count"]
            tags = [f"{split}/{name}" for split in splits for name in names]
            self._board.hyperparameters(self._run.hyperparameters, [*tags, "train/loss"])

    @_when_open
    def summary(self, values: dict[str, Any], throttled: bool = False) -> None:
        self._summary.update(values)
        if not throttled or time.monotonic() - self._summary_time > 1.0:
            self._summary_time = time.monotonic()
            write_json(self._folder.summary, self._summary)

    def inputs(self, batch: Any) -> Any:
        """Show the batch if it is a new run's first, and return it."""
        if self.is_open and not self._has_inputs:
            self._has_inputs = True
            if images := pictures.images_in(batch, self._run.preprocessing):
                self._board.picture(1, "train/inputs", pictures.sheet(images))
        return batch

    @_when_open
    def text(self, step: int, tag: str, text: str) -> None:
        self._board.text(step, tag, text)

    @_when_open
    def picture(self, step: int, tag: str, picture: Any) -> None:
        self._board.picture(step, tag, picture)

    @_when_open
    def histograms(self, step: int, model: nn.Module) -> None:
        self._board.histograms(step, model)

    @_when_open
    def flush(self) -> None:
        """Write whatever a failed write has left pending. The decorator does the work."""

    @_when_open
    def close(self) -> None:
        self.is_open = False
        self._console.close()
        while self.files:
            self.files.pop().close()

"""Decides when to save, and keeps the ranks in step while rank 0 writes."""

import time
from collections.abc import Callable

from trainer.checkpoint.files import CheckpointWriter
from trainer.checkpoint.state import TrainState
from trainer.config.schema import CheckpointConfig
from trainer.parallel.world import World
from trainer.storage.run_folder import RunFolder


class Saver:
    def __init__(
        self,
        state: TrainState,
        folder: RunFolder,
        config: CheckpointConfig,
        world: World,
        flush_logs: Callable[[], None],
    ) -> None:
        self._state, self._world, self._config, self._flush_logs = state, world, config, flush_logs
        of_task = None if state.task is None else state.task.state_dict()
        self.writer = CheckpointWriter(folder, config.keep, state.strategy.state_dict(), world.heartbeat.flag, of_task)
        self._last_time = time.monotonic()

    def is_due(self, step: int) -> bool:
        return bool(self._config.every_steps and step % self._config.every_steps == 0)

    def is_overdue(self) -> bool:
        """Whether to ask all ranks for a save, because checkpoint.every_seconds has passed or a write has failed."""
        seconds = self._config.every_seconds
        if self._world.rank == 0 and seconds and time.monotonic() - self._last_time > seconds:
            self._last_time = time.monotonic()
            return True
        return self.writer.error is not None

    def prepare(self) -> None:
        """Allocate the staging buffer. Call this after the first step, when the optimizer's state exists."""
        self._world.heartbeat.enter("checkpoint")
        content = self._state.state_dict()
        self._world.on_first(lambda: self.writer.prepare(content))

    def save(self) -> None:
        """Training waits for the copy in memory, and for the save before this one if it is still going."""
        progress = self._state.progress
        self._world.heartbeat.enter("checkpoint")
        self._state.strategy.check_replicas(self._state.trained)
        self._flush_logs()
        content = self._state.state_dict()
        # With no validation score, the newest weights count as the best.
        is_best = progress.best_step in (None, progress.step)
        self._world.on_first(lambda: self.writer.start(content, is_best, progress.former_best_step))
        self._last_time = time.monotonic()

    def wait(self) -> None:
        self._world.heartbeat.enter("checkpoint")
        self._world.on_first(self.writer.wait)

"""Decides when to save, and keeps the ranks in step while the checkpoint is written."""

import secrets
import time
from collections.abc import Callable

from trainer.checkpoint.files import CheckpointWriter
from trainer.checkpoint.shard_writer import ShardWriter
from trainer.config.schema import CheckpointConfig
from trainer.state.train_state import TrainState
from trainer.storage.run_folder import RunFolder
from trainer.storage.torch_files import SHARDED_FORMAT


class Saver:
    """Takes a run's checkpoints. Rank 0 writes them, or if the model is sharded, every rank writes its rows."""

    def __init__(
        self, state: TrainState, folder: RunFolder, config: CheckpointConfig, flush_logs: Callable[[], None]
    ) -> None:
        self._state = state
        self._world = state.strategy.world
        self._config = config
        self._flush_logs = flush_logs
        self._shard_count = state.strategy.shard_count
        of_task = None if state.task is None else state.task.state_dict()
        arguments = folder, config.keep, state.strategy.state_dict(), self._world.heartbeat.flag, of_task
        self.writer: CheckpointWriter
        if self._shard_count > 1:
            self.writer = ShardWriter(self._world.rank, self._shard_count, *arguments)
        else:
            self.writer = CheckpointWriter(*arguments)
        self._last_time = time.monotonic()
        self._shards = ""  # the folder of the last save's shards
        self.saved_step: int | None = None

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
        self._on_writers(lambda: self.writer.prepare(content))

    def save(self, same_weights: bool = False) -> None:
        """Training waits for the copy in memory, and for the save before this one if it is still going.

        With the `same_weights` and optimizer as in that save, a sharded run writes only a new index.
        """
        progress = self._state.progress
        self._world.heartbeat.enter("checkpoint")
        self._state.strategy.check_replicas(self._state.trained)
        self._flush_logs()
        content = self._state.state_dict()
        # With no validation score, the newest weights count as the best.
        is_best = progress.best_step in (None, progress.step)
        if self._shard_count > 1:  # a step may be saved twice, and the first must stay whole until the second is
            if not same_weights:
                self._shards = self._world.on_first(lambda: f"shards-{progress.step}-{secrets.token_hex(4)}")
            content |= {"format": SHARDED_FORMAT, "shards": {"folder": self._shards, "count": self._shard_count}}
        self._on_writers(lambda: self.writer.start(content, is_best, progress.former_best_step))
        self.saved_step = progress.step
        self._last_time = time.monotonic()

    def wait(self) -> None:
        self._world.heartbeat.enter("checkpoint")
        if isinstance(self.writer, ShardWriter):
            for error in filter(None, self._world.all_gather_object(self.writer.own_error())):
                raise error
        self._world.on_first(self.writer.wait)

    def _on_writers(self, work: Callable[[], None]) -> None:
        if self._shard_count > 1:
            self.wait()
            work()
        else:
            self._world.on_first(work)

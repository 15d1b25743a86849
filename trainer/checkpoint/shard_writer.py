"""Writes a sharded checkpoint. Each rank writes its rows to a file, and rank 0 then writes the index that names them.

The index is an ordinary checkpoint file, and comes last, so a checkpoint is complete or absent. The threads call no
collective: rank 0 looks for the others' files, so a rank that has died cannot block it.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.checkpoint.files import CheckpointWriter
from trainer.parallel.sharding import ShardRows
from trainer.storage.files import open_large, replacing
from trainer.storage.shard_files import SHARD, file_name
from trainer.threads import at_work

_POLL_SECONDS = 0.02
_LAST_SECONDS = 5


class ShardWriter(CheckpointWriter):
    """The CheckpointWriter of a sharded run. Every rank has one."""

    def __init__(self, rank: int, count: int, *arguments: Any) -> None:
        """The first `count` ranks write. Under hsdp the others hold copies of their rows."""
        super().__init__(*arguments)
        self._rank = rank
        self._count = count
        self._is_abandoned = False
        self._has_written_own = threading.Event()
        self._has_written_own.set()

    def _own_part(self, content: dict[str, Any]) -> dict[str, Any]:
        tensors: dict[str, Tensor] = {}
        index = _index_of(content, "", tensors)
        return {"tensors": tensors if self._rank < self._count else {}, "index": None if self._rank else index}

    def prepare(self, content: dict[str, Any]) -> None:
        super().prepare(self._own_part(content))

    def start(self, content: dict[str, Any], is_best: bool, former_best_step: int | None = None) -> None:
        self.wait()
        step = content["step"]
        name = content["shards"]["folder"]
        own = self._copy.take(self._own_part(content))

        def work() -> None:
            folder = self._folder.checkpoints / name
            with at_work(), self._noting_errors(folder):
                self._write_own(own["tensors"], folder, step)
            self._has_written_own.set()
            if own["index"] and not self.error and self._others_arrive(folder):
                with at_work():
                    self._write(own["index"], is_best, former_best_step)

        self._has_written_own.clear()
        self._thread = threading.Thread(target=work)
        self._thread.start()

    def _write_own(self, tensors: dict[str, Tensor], folder: Path, step: int) -> None:
        if self._rank < self._count and not (folder / file_name(self._rank)).exists():  # two saves may share shards
            self._refuse_non_finite(tensors, step)
            folder.mkdir(exist_ok=True)
            with replacing(folder / file_name(self._rank), durable=True) as aside, open_large(aside) as file:
                torch.save({"place": (folder.name, self._rank), "tensors": tensors}, file)

    def _others_arrive(self, folder: Path) -> bool:
        """Wait for all files. Once the job has failed, wait only as long as they grow."""
        wanted = set(map(file_name, range(self._count)))
        size = 0
        grown_at = time.monotonic()
        with self._flag("saving"):
            while not (self._is_abandoned and time.monotonic() - grown_at > _LAST_SECONDS):
                with suppress(OSError):  # a file may be renamed meanwhile
                    if wanted <= set(os.listdir(folder)):
                        return True
                    now = sum(path.stat().st_size for path in folder.iterdir()) if self._is_abandoned else -1
                    if now != size or not self._is_abandoned:
                        size = now
                        grown_at = time.monotonic()
                time.sleep(_POLL_SECONDS)
        return False

    def own_error(self) -> BaseException | None:
        """Wait for this rank's own file, and return what went wrong with it."""
        self._has_written_own.wait()
        return self.error

    def abandon(self) -> None:
        self._is_abandoned = True
        super().abandon()


def _index_of(node: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Return the content with an entry in place of each shard, and put the shards into `tensors`."""
    if isinstance(node, ShardRows):
        tensors[path[:-1]] = node.own
        return {SHARD: path[:-1], "shape": (node.total, *node.own.shape[1:]), "dtype": node.own.dtype}
    if type(node) is not dict:
        return node
    return {key: _index_of(value, f"{path}{key}/", tensors) for key, value in node.items()}

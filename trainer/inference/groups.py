"""Scores a WholeBatch task in groups of a fixed size, so that its loss does not depend on the number of ranks."""

import functools
from typing import Any

from trainer.assembly.parts import Parts
from trainer.parallel.world import World
from trainer.protocols import Outcome, is_padding
from trainer.step.whole_batch import EmbeddingStore, embedded, whole_loss


class Groups:
    """Collects the embeddings of an evaluation's micro-batches, and scores each group once it is whole."""

    def __init__(self, parts: Parts, size: int, world: World) -> None:
        self._parts = parts
        self.size = size
        self._world = world
        self.clear()

    def add(self, batch: Any, samples: int | None) -> None:
        task = self._parts.task
        found = task.around(functools.partial(embedded, task.source, self._parts.model, batch, samples))
        if not is_padding():
            self._store.keep(found)

    def clear(self) -> None:
        self._store = EmbeddingStore(self.size)

    def outcome(self) -> Outcome | None:
        held = self._store.kept()
        self.clear()
        if not held:
            return None
        return whole_loss(self._parts.task.source.loss, held, self._world.device, training=False)

"""The plain attributes of a model and its task that change in training, such as a weight that a hook anneals.

Floats and switches are saved. A whole number may count one rank's calls, or give the size of a cache that is not saved.
"""

import logging
from typing import Any

from torch import Tensor, nn

from trainer.compat import writes_so_far
from trainer.errors import some

log = logging.getLogger(__name__)


class Attributes:
    def __init__(self, model: nn.Module, task: Any, warns: bool) -> None:
        """With `warns`, a change to the task that cannot be saved is reported once."""
        self._task, self._warns = task, warns
        of_task = task.named_modules(prefix="task") if isinstance(task, nn.Module) else [("task", task)]
        self._owners: dict[str, Any] = {**dict(model.named_modules(prefix="model")), **dict(of_task)}
        self._at_start, self._unsaved_at_start = self._read(), self._read_unsaved()
        self._saved: dict[str, float] = {}

    def _read(self) -> dict[str, float]:
        return {
            f"{path}.{name}": value
            for path, owner in self._owners.items()
            for name, value in _public(owner).items()
            if type(value) in (float, bool) and name != "training"
        }

    def _read_unsaved(self) -> dict[str, Any]:
        members = _public(self._task).items()
        counters = {name: value for name, value in members if type(value) is int}
        return counters | {name: (id(value), writes_so_far(value)) for name, value in members if type(value) is Tensor}

    def state_dict(self) -> dict[str, float] | None:
        now = self._read_unsaved() if self._warns else self._unsaved_at_start
        if changed := [name for name, value in self._unsaved_at_start.items() if now.get(name) != value]:
            self._warns = False
            log.warning(
                "the task's %s changes in training, but is neither saved nor shared between the ranks. If the loss "
                "depends on it, make it a buffer of a task that is an nn.Module.",
                some(changed),
            )
        values = self._read()
        kept = [key for key, value in values.items() if key in self._saved or self._at_start.get(key, value) != value]
        return {key: values[key] for key in kept} or None

    def load_state_dict(self, saved: dict[str, float]) -> None:
        self._saved = saved
        self.restore()

    def restore(self) -> None:
        for key in self._saved.keys() & self._at_start.keys():
            path, _, name = key.rpartition(".")
            setattr(self._owners[path], name, self._saved[key])


def _public(owner: Any) -> dict[str, Any]:
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if not name.startswith("_")}

"""The Python state of a model and its task, which a graph would freeze."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer import compat

Reading = dict[tuple[int, str], Any]
_DEPTH = 3


class AttributeWatch:
    """Takes readings of the attributes of all modules, and tells what has changed since one."""

    def __init__(self, model: nn.Module, task: Any, device: torch.device) -> None:
        self._device = device
        self._owners = [*model.modules(), *(task.modules() if isinstance(task, nn.Module) else [task])]

    def read(self) -> Reading:
        return {
            (number, name): self._imprint(value, _DEPTH)
            for number, owner in enumerate(self._owners)
            for name, value in getattr(owner, "__dict__", {}).items()
        }

    def _imprint(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            # An in-place change is safe if the tensor is on the device, since the graph repeats it.
            writes = 0 if value.device == self._device else compat.writes_so_far(value)
            return id(value), value.data_ptr() if value.layout == torch.strided else 0, writes
        if isinstance(value, int | float | str):
            return repr(value)
        if depth and isinstance(value, list | tuple | set | dict):
            return [self._imprint(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value)]
        return id(value)

    def change_since(self, before: Reading) -> str | None:
        now = self.read()
        for key in {**before, **now}:
            if before.get(key) != now.get(key):
                owner = self._owners[key[0]]
                name = key[1]
                if name in ("_buffers", "_parameters"):  # the entry that was replaced
                    entries = zip(vars(owner)[name], before[key], now[key], strict=False)
                    name = next((entry for entry, old, new in entries if old != new), name)
                return f"{type(owner).__name__}.{name} changes"
        return None

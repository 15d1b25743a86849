"""The Python state of a model and its task, which a graph would freeze."""

import inspect
import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from trainer import compat

Attributes = dict[tuple[int, str], Any]
_DEPTH = 3


class AttributeWatch:
    def __init__(self, model: nn.Module, task: Any, device: torch.device) -> None:
        self._device = device
        self._owners = [*model.modules(), *(task.modules() if isinstance(task, nn.Module) else [task])]

    def read(self) -> Attributes:
        return {
            (number, name): self._print(value, _DEPTH)
            for number, owner in enumerate(self._owners)
            for name, value in getattr(owner, "__dict__", {}).items()
        }

    def _print(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            # An in-place change is safe if the tensor is on the device, since the graph repeats it.
            writes = 0 if value.device == self._device else compat.writes_so_far(value)
            return id(value), value.data_ptr() if value.layout == torch.strided else 0, writes
        if isinstance(value, int | float | str):
            return repr(value)
        if depth and isinstance(value, list | tuple | set | dict):
            return [self._print(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value)]
        return id(value)

    def change_since(self, before: Attributes) -> str | None:
        now = self.read()
        for key in {**before, **now}:
            if before.get(key) != now.get(key):
                owner, name = self._owners[key[0]], key[1]
                if name in ("_buffers", "_parameters"):  # the entry that was replaced
                    entries = zip(vars(owner)[name], before[key], now[key], strict=False)
                    name = next((entry for entry, old, new in entries if old != new), name)
                return f"{type(owner).__name__}.{name} changes{_where_written(owner, name)}"
        return None


def _where_written(owner: Any, name: str) -> str:
    written = re.compile(rf"\bself\.{re.escape(name)}\b(\[.*\])?(\s*[-+*/|]?=[^=]|\.(append|add|update|extend|\w+_)\()")
    for _, method in inspect.getmembers(type(owner), inspect.isfunction):
        with suppress(OSError, TypeError):
            lines, first = inspect.getsourcelines(method)
            for number, line in enumerate(lines, first):
                if method.__name__ != "__init__" and written.search(line):
                    return f" at {inspect.getsourcefile(inspect.unwrap(method))}:{number}"
    return ""

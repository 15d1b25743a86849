"""The state of a task that is no nn.Module: the networks that it refers to, and its own state_dict."""

import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

_DEPTH = 3  # how far lists, dicts and wrappers are searched


def state_of(task: Any) -> nn.Module:
    """Return a module that holds the task's state, so that it can be moved, synchronised and saved as one."""
    if isinstance(task, nn.Module):
        return task
    holder = _WithOwnState(task) if hasattr(task, "state_dict") and hasattr(task, "load_state_dict") else nn.Module()
    for name, value in _networks("", task, _DEPTH):
        setattr(holder, name.replace(".", "_") + "_" * hasattr(holder, name), value)
    return holder


class _WithOwnState(nn.Module):
    def __init__(self, task: Any) -> None:
        super().__init__()
        self._task = task

    def get_extra_state(self) -> Any:
        return self._task.state_dict()

    def set_extra_state(self, state: Any) -> None:
        self._task.load_state_dict(state)


def _networks(path: str, value: Any, depth: int) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    metrics = sys.modules.get("torchmetrics")
    if metrics and isinstance(value, metrics.Metric | metrics.MetricCollection):  # evaluation looks after these
        return
    if isinstance(value, nn.Module | nn.Parameter):
        yield path, value
    elif depth:
        for name, member in _members(value, is_task=path in ("", "self", "func")).items():
            yield from _networks(f"{path}_{name}" if path else str(name), member, depth - 1)


def _members(value: Any, is_task: bool) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value[:100]))
    if isinstance(value, functools.partial):
        return {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    if not is_task:
        return {}
    if inspect.ismethod(value):
        return {"self": value.__self__}
    if inspect.isfunction(value):
        defaults = {name: parameter.default for name, parameter in inspect.signature(value).parameters.items()}
        with suppress(ValueError):  # a variable of the enclosing function has no value yet
            used = inspect.getclosurevars(value)
            return {**used.globals, **used.nonlocals, **defaults}
    return getattr(value, "__dict__", {})

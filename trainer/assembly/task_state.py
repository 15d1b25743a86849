"""The state of a task that is no nn.Module: the networks that it refers to, and its own state_dict."""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from trainer.errors import some
from trainer.interfaces.phases import as_task, functions_of

_DEPTH = 3  # how far lists, dicts and wrappers are searched


def state_of(task: Any) -> nn.Module:
    """Return a module that holds the task's state, so that it can be moved, synchronised and saved as one."""
    if isinstance(task, nn.Module):
        return task
    task = as_task(task)
    holder = _WithOwnState(task) if hasattr(task, "state_dict") and hasattr(task, "load_state_dict") else nn.Module()
    found = list(_networks("", task, _DEPTH))
    for name, function in functions_of(task).items():
        found += [(f"{name}_{path}", value) for path, value in _networks("", function, _DEPTH)]
    if functions_of(task):  # its functions may share a network, which keeps its first name
        found = list({value: (name, value) for name, value in reversed(found)}.values())
    for name, value in found:
        suffix = "_" if hasattr(holder, name) else ""
        setattr(holder, name.replace(".", "_") + suffix, value)
    return holder


def frozen_in(holder: nn.Module) -> dict[str, nn.Module]:
    """Return the outermost modules that `trainer.protocols.frozen` has marked, by their paths."""
    marked = {name: module for name, module in holder.named_modules() if name and vars(module).get("_is_frozen")}
    return {name: module for name, module in marked.items() if not name.startswith(tuple(f"{n}." for n in marked))}


class SavedState:
    """The part of a task's state that goes into checkpoints, which is all but its frozen modules."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._frozen = tuple(f"{name}." for name in frozen_in(module))

    def buffers(self) -> list[Tensor]:
        return [buffer for name, buffer in self.module.named_buffers() if not name.startswith(self._frozen)]

    def state_dict(self) -> dict[str, Any]:
        state = self.module.state_dict()
        for name in [name for name in state if name.startswith(self._frozen)]:
            del state[name]
        return state

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if not self._frozen:
            self.module.load_state_dict(saved)
            return
        own = {name: value for name, value in saved.items() if not name.startswith(self._frozen)}
        missing, unexpected = self.module.load_state_dict(own, strict=False)
        if odd := [name for name in (*missing, *unexpected) if not name.startswith(self._frozen)]:
            raise RuntimeError(f"{some(odd)} is on one side only")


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

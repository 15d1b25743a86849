"""Digests of the objects that `fit` was given, which tell a continued run from another one in a used folder.

They are made of attributes. Reading samples could disturb a dataset, and augmentation may change within a run.
"""

import functools
import hashlib
import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from trainer.errors import UserError
from trainer.own_code import code_of
from trainer.protocols import Phase, WholeBatch
from trainer.secrecy import is_secret

_ROWS = 32  # how many rows of a dataset are looked at
_VALUES = 256  # and how many values of each
_NAMES = {"data.train": "training data", "data.val": "validation data", "data.test": "test data"}


class Identity:
    """Digests are keyed like "data.train/rows/targets". A change of rows or structure makes it another run."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._at_start = self._digests()
        self._code: dict[str, str] = {}

    def _digests(self) -> dict[str, str]:
        found: dict[str, Any] = {}
        if self._objects:
            found["metrics/their names"] = sorted(key for key in self._objects if key.startswith("metrics."))
        for key, value in self._objects.items():
            if key == "model":
                found["model/structure"] = [(name, _kind(module)) for name, module in _layers(value)]
                found["model/settings"] = [module.extra_repr() for _, module in _layers(value) if _is_settled(module)]
            elif (split := ".".join(key.split(".")[:2])) in _NAMES:  # the key may go on with the name of a set
                found |= {f"{split}/rows/{name}{key[len(split) :]}": rows for name, rows in _rows(value).items()}
            if key in (*_NAMES, "task", "data.collate"):
                found |= {f"{key}/{name}": setting for name, setting in _settings(value).items()}
        return {key: _digest(value) for key, value in found.items()}

    def add_code(self, model: nn.Module, task: Any, functions: Sequence[Any] = ()) -> None:
        """Note the user's code in the model and the task, whether they were given to `fit` or named as targets.

        `functions` are those that a built-in task calls, such as its rewards.
        """
        if functions:
            code = sorted(map(_instructions, code_of(functions)))
            self._code["task/its functions"] = _digest([code, list(map(_settings, functions))])
        phases = [phase.loss for phase in getattr(task, "phases", ()) if isinstance(phase, Phase)]
        members = [member for member in getattr(task, "__dict__", {}).values() if inspect.isroutine(member)]
        one_of_each_class = {type(module): module for module in model.modules()}
        for key, owners in (("model", one_of_each_class.values()), ("task", [task, *phases, *members])):
            if found := sorted(map(_instructions, code_of(owners))):
                self._code[f"{key}/its code"] = _digest(found)

    def state_dict(self) -> dict[str, str] | None:
        """Leave out what has changed in training, such as a cache or a counter."""
        steady = {key: digest for key, digest in self._digests().items() if self._at_start.get(key) == digest}
        return (steady | self._code) or None

    def load_state_dict(self, saved: dict[str, str]) -> None:
        self._at_start = {key: digest for key, digest in self._at_start.items() if key in saved}

    def changes(self, saved: dict[str, str]) -> list[str]:
        """Return what differs from the run that is continued, such as `model: its code`."""
        now = self._at_start | self._code
        changed = [key for key, digest in now.items() if saved.get(key, digest) != digest and "/rows/" not in key]
        return [key.replace("/", ": ", 1) for key in changed]

    def review(self, saved: dict[str, str], folder: str, is_finished: bool) -> None:
        changed = [key for key, digest in self._at_start.items() if saved.get(key, digest) != digest]
        # A run that goes on may get other validation data, as it scores that anew.
        decisive: tuple[str, ...] = ("model/structure", "data.train/rows")
        if is_finished:
            decisive += ("data.val/rows", "data.test/rows")
        if key := next((key.partition("/")[0] for key in changed if key.startswith(decisive)), None):
            what = "another model" if key == "model" else f"other {_NAMES[key]}"
            raise UserError(
                f"run.dir={folder} holds a run with {what}, which this call would continue. Name another run.dir; "
                f"to start from this run's weights, add weights={folder}/checkpoints/last.pt."
            )


def _digest(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _instructions(code: CodeType) -> str:
    constants = [each for each in code.co_consts if isinstance(each, int | float | str | tuple)]
    return repr((code.co_name, code.co_code, code.co_names, constants))


def _layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, module) for name, module in model.named_modules() if name]


def _kind(module: nn.Module) -> str:
    """Name a layer's class, in a way that a lazy layer's first call and sharding leave alone."""
    name = type(module).__name__.removeprefix("FSDP").removeprefix("Lazy")
    return "BatchNorm" if "BatchNorm" in name else name


def _is_settled(module: nn.Module) -> bool:
    return not list(module.parameters(recurse=False))  # the others' shapes are compared when the weights load


def _rows(dataset: Any) -> dict[str, Any]:
    """Sketch each of the dataset's members that has a row for each sample."""
    if isinstance(dataset, Subset):
        return {**_rows(dataset.dataset), "indices": _sketch(dataset.indices)}
    if isinstance(dataset, ConcatDataset):
        return {f"{n}/{name}": rows for n, part in enumerate(dataset.datasets) for name, rows in _rows(part).items()}
    if isinstance(dataset, list | tuple | Tensor | np.ndarray):
        return {"": _sketch(dataset)}
    if isinstance(dataset, TensorDataset):
        return {"": [_sketch(tensor) for tensor in dataset.tensors]}
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        return {}
    members = getattr(dataset, "__dict__", {}).items()
    arrays = {
        name: value for name, value in members if isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))
    }
    return {name: _sketch(value) for name, value in arrays.items() if len(value) == len(dataset)}


def _sketch(value: Any, depth: int = 3) -> Any:
    if (
        isinstance(value, Tensor | np.ndarray)
        and value.ndim <= 1
        and getattr(value, "layout", torch.strided) == torch.strided
    ):
        return (
            [_sketch(item, 0) for item in value[:: len(value) // _VALUES + 1].tolist()] if value.ndim else value.item()
        )
    if isinstance(value, int | float | np.generic):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, str | os.PathLike):
        return os.path.basename(value)  # the files may have moved
    if depth and isinstance(value, Mapping):
        return {key: _sketch(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple | range):
        return [len(value), *(_sketch(item, depth - 1) for item in value[:: len(value) // _ROWS + 1])]
    if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.layout == torch.strided):
        rows = value[:: len(value) // _ROWS + 1] if depth == 3 else [value]
        return [len(value), *(_sketch(row.reshape(-1)) for row in rows)]
    return None


def _settings(value: Any) -> dict[str, Any]:
    if inspect.isfunction(value):
        return {"its function": _instructions(value.__code__), **_settings_among(_variables(value))}
    if isinstance(value, list | tuple) and value and isinstance(value[0], Phase):
        return {f"phase {each.name}": [{**vars(each), "loss": _settings(each.loss)}] for each in value}
    if isinstance(value, WholeBatch) and type(value) is WholeBatch:
        return {"embed": _settings(value.embed), "loss": _settings(value.loss)}
    if isinstance(value, functools.partial):
        return {**_settings(value.func), **_settings_among({**dict(enumerate(value.args)), **value.keywords})}
    return {"its class": type(value).__name__, **_settings_among(getattr(value, "__dict__", {}))}


def _variables(function: Any) -> dict[str, Any]:
    with suppress(ValueError):  # a variable of the enclosing function has no value yet
        used = inspect.getclosurevars(function)
        return {**used.globals, **used.nonlocals}
    return {}


def _settings_among(members: dict[Any, Any]) -> dict[str, Any]:
    kinds = int | float | str | os.PathLike
    settings = {str(name): item for name, item in members.items() if isinstance(item, kinds) and name != "training"}
    return {name: item for name, item in settings.items() if not is_secret(name, str(item))}

"""Wraps generator functions and other repeatable iterables as an IterableDataset."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from trainer.errors import UserError
from trainer.interfaces.split import wrapped

_PASSED_ON = ("set_epoch", "state_dict", "load_state_dict", "finish_on_device", "collate_samples")


def as_stream(split: str, source: Any, collate: Callable[[list[Any]], Any] | None) -> IterableDataset | None:
    """Return the source as an IterableDataset, or None if it is not a stream."""
    if isinstance(source, DataLoader):
        raise UserError(f"data.{split} is a DataLoader. Give its dataset: the trainer makes the batches.")
    if isinstance(source, IterableDataset):
        parts = [] if hasattr(source, "set_epoch") else _counting_passes(source)
        if parts:
            return _Counted(source, collate, parts)
        return _Stream(source, collate) if collate else source
    if isinstance(source, Iterator):
        raise UserError(
            f"data.{split} is a {type(source).__name__}, which can be read only once. Give the generator function "
            "itself, or an IterableDataset."
        )
    is_function = inspect.isgeneratorfunction(source.func if isinstance(source, functools.partial) else source)
    is_iterable = isinstance(source, Iterable) and not hasattr(source, "__getitem__")
    return _Stream(source, collate) if is_function or is_iterable else None


class _Stream(IterableDataset):
    def __init__(self, source: Any, collate: Callable[[list[Any]], Any] | None) -> None:
        self._source = source
        self._collate = collate
        if collate:
            self.collate_samples = collate

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source) if isinstance(self._source, Iterable) else self._source()

    def __copy__(self) -> "_Stream":
        return _Stream(copy.copy(self._source), self._collate)

    def __getattr__(self, name: str) -> Any:
        if name in _PASSED_ON:
            return getattr(self._source, name)
        raise AttributeError(name)


class _Counted(_Stream):
    """Tells the parts of a stream which pass it is. A count of their own would be lost with each worker."""

    def __init__(self, source: Any, collate: Callable[[list[Any]], Any] | None, parts: list[Any]) -> None:
        super().__init__(source, collate)
        self._parts = parts
        self._number = 0

    def set_epoch(self, number: int) -> None:
        self._number = number

    def __iter__(self) -> Iterator[Any]:
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._number)
            else:
                part.epoch = self._number - 1  # it counts one up when it starts
        return super().__iter__()

    def __copy__(self) -> "_Counted":
        return _Counted(self._source, self._collate, self._parts)


def _counting_passes(source: Any) -> list[Any]:
    """Find the parts of a ChainDataset or a WebDataset pipeline whose order depends on the pass."""
    is_webdataset = type(source).__module__.startswith("webdataset.")
    if hasattr(source, "set_epoch") or (is_webdataset and isinstance(getattr(source, "epoch", None), int)):
        return [source]
    parts = getattr(source, "pipeline", []) if is_webdataset else wrapped(source)
    return [inner for part in parts for inner in _counting_passes(part)]

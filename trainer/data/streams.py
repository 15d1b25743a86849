"""Wraps generator functions and other repeatable iterables as an IterableDataset."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from trainer.errors import UserError

_PASSED_ON = ("set_epoch", "state_dict", "load_state_dict", "finish_on_device", "collate_samples")


def as_stream(split: str, source: Any, collate: Callable[[list[Any]], Any] | None) -> IterableDataset | None:
    """Return the source as an IterableDataset, or None if it is not a stream."""
    if isinstance(source, DataLoader):
        raise UserError(f"data.{split} is a DataLoader. Give its dataset: the trainer makes the batches.")
    if isinstance(source, IterableDataset):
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
        self._source, self._collate = source, collate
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

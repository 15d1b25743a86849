"""Reads the tensors of a sharded checkpoint, whose rows lie in one file for each rank that wrote it."""

import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer import compat

SHARD = "(shard)"  # marks an entry of the index, and gives the tensor's key in the files
_READERS = 8


def span(rows: int, number: int, count: int) -> tuple[int, int]:
    """Return the rows of shard `number` of `count`, as torch.chunk and FSDP cut them. The last may be empty."""
    size = -(-rows // count)
    return min(number * size, rows), min((number + 1) * size, rows)


def file_name(number: int) -> str:
    return f"rank-{number}.pt"


class ShardFiles:
    """A file is opened when it is first needed. Continued on as many ranks, each opens only its own."""

    def __init__(
        self, folder: Path, count: int, load: Callable[[Path], Any], release: Callable[[Tensor], None]
    ) -> None:
        self._folder = folder
        self.count = count
        self._load = load
        self.release = release
        self._opened: dict[int, dict[str, Tensor]] = {}

    def tensors(self, number: int) -> dict[str, Tensor]:
        if number not in self._opened:
            self._opened[number] = self._load(self._folder / file_name(number))["tensors"]
        return self._opened[number]

    def verify(self, checksums: bool) -> None:
        """Raise ValueError, with the name of the file, if one is missing, damaged or another checkpoint's."""
        with ThreadPoolExecutor(_READERS) as readers:
            problems = list(readers.map(lambda number: self._problem(number, checksums), range(self.count)))
        if problem := next(filter(None, problems), None):
            raise ValueError(problem)
        for number in range(self.count * checksums):
            if self._load(self._folder / file_name(number))["place"] != (self._folder.name, number):
                raise ValueError(f"{self._folder.name}/{file_name(number)} belongs to another rank or step")

    def _problem(self, number: int, checksums: bool) -> str | None:
        path = self._folder / file_name(number)
        name = f"{self._folder.name}/{file_name(number)}"
        try:
            path.stat()
            if checksums:
                with zipfile.ZipFile(path) as archive:
                    if archive.testzip():
                        return f"a checksum in {name} is wrong"
        except FileNotFoundError:
            return f"{name} is missing"
        except (PermissionError, MemoryError):
            raise
        except Exception:
            return f"{name} is cut short or damaged"
        return None


class Pieces(Tensor):
    """A tensor whose rows are in shard files. Copying it or slicing its rows reads no more than that needs."""

    files: ShardFiles
    key: str
    __torch_function__ = compat.no_torch_function

    def __new__(cls, files: ShardFiles, entry: dict[str, Any]) -> Any:
        pieces = compat.wrapper_tensor(cls, entry["shape"], entry["dtype"])
        pieces.files = files
        pieces.key = entry[SHARD]
        return pieces

    def __init__(self, files: ShardFiles, entry: dict[str, Any]) -> None:
        pass

    def _parts(self, start: int, stop: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each file's share of these rows: where it begins among them, the rows, and the file's whole tensor."""
        for number in range(self.files.count):
            first, last = span(len(self), number, self.files.count)
            if max(first, start) < min(last, stop):
                stored = self.files.tensors(number)[self.key]
                yield max(first - start, 0), stored[max(start - first, 0) : stop - first], stored

    def copy_rows(self, target: Tensor, start: int = 0) -> Tensor:
        for place, rows, stored in self._parts(start, start + len(target)):
            target[place : place + len(rows)].copy_(rows)
            self.files.release(stored)
        return target

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operation is torch.ops.aten.copy_.default and arguments[0].shape == arguments[1].shape:
            return arguments[1].copy_rows(arguments[0])

        def whole(pieces: Pieces) -> Tensor:
            return pieces.copy_rows(torch.empty(pieces.shape, dtype=pieces.dtype))

        arguments, keywords = compat.tree_map_only(cls, whole, (arguments, keywords or {}))
        return operation(*arguments, **keywords)


def with_pieces(node: Any, files: ShardFiles) -> Any:
    """Replace the index's entries by the tensors that they stand for."""
    if not isinstance(node, dict):
        return node
    if SHARD in node:
        return Pieces(files, node)
    for key, value in node.items():
        node[key] = with_pieces(value, files)
    return node

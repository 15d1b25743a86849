"""The base of the datasets whose samples are files."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainer.formats.media import File, FileBytes
from trainer.interfaces.split import FileSplit
from trainer.splits.selection import Samples, Selection


class FileSamples(Samples, FileSplit):
    """Each row has a file, on the disk or within a shard, which `locate` finds."""

    def __init__(self, selection: Selection, locate: Callable[[int], File]) -> None:
        super().__init__(selection)
        self._locate = locate

    def file(self, index: int) -> File:
        return self._locate(self.row(index))

    def origin(self, index: int) -> dict[str, Any]:
        file = self.file(index)
        return {**super().origin(index), **({} if isinstance(file, FileBytes) else {"path": str(file)})}

    def probe(self, index: int, size: int) -> tuple[bytes, Any]:
        target = None if self.selection.targets is None else self.target(index)
        return _beginning(self.file(index), size), target


def _beginning(file: File, size: int) -> bytes:
    if isinstance(file, FileBytes):
        return file.content[:size]
    with suppress(OSError, ValueError), open(file, "rb") as opened:
        return opened.read(size)
    return b""

"""The rows of a table for command=predict."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.formats.cells import Dialect, Notes, names_in, report
from trainer.formats.data_sets import input_files
from trainer.formats.media import Embedded, FileBytes, file_in
from trainer.formats.table import read_rows
from trainer.images.index import image_path
from trainer.images.unlabelled import UnlabelledImages
from trainer.protocols import DataInfo, UnreadableSample
from trainer.splits.records import in_batches, refuse_nested
from trainer.storage.arrays import ArrayWriter, private_arrays
from trainer.text.collation import PadCollator
from trainer.text.questions import beside_predictions
from trainer.text.tokenizer import Tokenizing


class UnlabelledRows:
    """A dataset of a table's texts or images. It keeps the other columns too, for the output."""

    def __init__(self, wanted: str, settings: Mapping[str, Any], info: DataInfo) -> None:
        """`settings` are the config's data keys."""
        self._columns = names_in(settings.get("input"))
        self._root = settings.get("root")
        if not self._columns:
            raise UserError("this run does not know which column of a table is its input. Add ++data.input=NAME.")
        self._images = UnlabelledImages(info.preprocessing) if "size" in info.preprocessing else None
        if self._images:
            self.finish_on_device = self._images.finish_on_device
        else:
            self._tokenizing = Tokenizing.of(info, settings.get("max_length"))
            self.collate_samples = PadCollator(info.tokenizer)
        dialect = Dialect(settings.get("quote"), settings.get("separator"), keeps_blank_rows=True)
        write = functools.partial(self._write, input_files(wanted, settings), dialect)
        self._arrays = private_arrays(write)
        if "rows" not in self._arrays:
            raise UserError(f"input={wanted} has no rows. Check the file.")

    def _write(self, files: dict[Path, Path], dialect: Dialect, writer: ArrayWriter) -> None:
        wanted = [("data.input", name) for name in self._columns]
        notes = Notes()
        for path, folder in files.items():
            for batch in in_batches(read_rows(path, wanted, dialect, notes, whole=True), lambda row: row[1:]):
                self._write_batch([self._checked(row, folder) for row in batch], writer)
        report(notes)

    def _checked(self, row: tuple[Any, ...], folder: Path) -> tuple[Any, ...]:
        """Return the row with an image that it holds after its number."""
        number, *cells, whole = row
        if self._images and isinstance(cells[0], Embedded):
            file = file_in(cells[0].value, self._root or folder)
            return number, file.content if isinstance(file, FileBytes) else b"", str(file), whole
        for name, cell in zip(self._columns, cells, strict=True):
            refuse_nested(f"input, row {number}", name, cell)
        return number, b"", *cells, whole

    def _write_batch(self, batch: list[tuple[Any, ...]], writer: ArrayWriter) -> None:
        numbers, contents, *columns = zip(*batch, strict=True)
        writer.add("numbers", numbers, np.int64)
        writer.add_bytes("contents", contents)
        for name, cells in zip((*range(len(self._columns)), "rows"), columns, strict=True):
            writer.add_texts(str(name), (cell or "" for cell in cells))

    def __len__(self) -> int:
        return len(self._arrays["rows ends"])

    def _cells(self, index: int) -> list[str]:
        return [self._arrays.ragged(str(number)).text(index) for number in range(len(self._columns))]

    def row(self, index: int) -> dict[str, Any]:
        row = beside_predictions(json.loads(self._arrays.ragged("rows").text(index)))
        is_cut = not self._images and self._tokenizing.is_cut(*self._cells(index))
        return {**row, "truncated": True} if is_cut else row

    def __getitem__(self, index: int) -> Any:
        cells = self._cells(index)
        if empty := [name for name, cell in zip(self._columns, cells, strict=True) if not cell.strip()]:
            raise UnreadableSample(f"row {self._arrays['numbers'][index]}: its {empty[0]} is empty")
        if self._images:
            content = self._arrays.ragged("contents")[index].tobytes()
            return self._images[FileBytes(cells[0], content) if content else image_path(self._root, cells[0])]
        return self._tokenizing.one_for_classifier(cells)

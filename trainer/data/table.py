"""data=table: a table whose input columns hold text or the paths of images."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.schema import require
from trainer.data.plain_text import PlainText
from trainer.errors import UserError
from trainer.formats.cells import Dialect, Notes
from trainer.formats.table import read_rows
from trainer.images.cache import ImageFiles
from trainer.images.index import fingerprint
from trainer.splits.record_source import LabelledSource, names_in
from trainer.splits.records import Columns, Record, Records


def open_table(target_kind: str, **settings: Any) -> "Table | PlainText":
    """For a language model with no data.input, the files are read as plain text."""
    if unknown := [key for key in settings if key not in Table.__dataclass_fields__]:
        raise UserError(f"data=table has no key data.{unknown[0]}. --cfg job lists its keys.")
    table = Table(target_kind=target_kind, **settings)
    return PlainText(table, table.root) if target_kind == "text" and table.input is None else table


@dataclass(kw_only=True)
class Table(LabelledSource):
    root: str | None = None
    quote: str | None = None
    separator: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        is_quote = self.quote is None or (isinstance(self.quote, str) and len(self.quote) < 2)
        require(is_quote, "data.quote", self.quote, "null, one character, or ''")
        require(isinstance(self.separator, str | None), "data.separator", self.separator, "null, or text in quotes")
        require(not self.has_images or len(names_in(self.input)) < 2, "data.input", self.input, "one column of paths")

    @property
    def has_images(self) -> bool:
        return self.root is not None and self.target_kind != "text"

    def columns(self) -> Columns:
        for key in ("input", "target")[: 1 if self.target_kind == "text" else 2]:
            if not names_in(getattr(self, key)):
                raise UserError(f"data.{key} has no value. Name a column: data.{key}=NAME")
        if self.has_images and not os.path.isdir(str(self.root)):
            raise UserError(f"data.root={self.root} is not a folder. Name the folder that the image paths start from.")
        return Columns(
            names_in(self.input), names_in(self.target), self.target_kind, self.label_separator, self.skip_unlabelled
        )

    def scan_options(self) -> Any:
        return self.quote, self.separator

    def scan(self, files: list[Path], columns: Columns, notes: Notes) -> Iterator[Record]:
        wanted = [
            *(("data.input", name) for name in columns.texts),
            *(("data.target", name) for name in columns.targets),
        ]
        count, dialect = len(columns.texts), Dialect(self.quote, self.separator)
        for number, path in enumerate(files):
            for row, *cells in read_rows(path, wanted, dialect, notes):
                yield Record(row_name(path, row), (number, row, 0), cells[:count], cells[count:], cells[:count])

    def sample_name(self, records: Records, row: int) -> str:
        return f"{row_name(*records.place(row)[:2])}: {' | '.join(records.texts(row))[:200]}"

    def image_files(self, records: Records) -> ImageFiles:
        locate, count = functools.partial(self._image_path, records), len(records)
        origin = str(records.files[0]), records.files, records.columns, self.root
        return ImageFiles(origin, count, locate, lambda: fingerprint(map(locate, range(count))))

    def _image_path(self, records: Records, row: int) -> str:
        return image_path(self.root, records.texts(row)[0])


def image_path(root: str | None, cell: str) -> str:
    return os.path.join(root or "", cell.strip())


def row_name(path: Path, row: int) -> str:
    return f"{path.name}, row {row}"

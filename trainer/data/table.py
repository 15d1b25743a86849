"""data=table: a table whose input columns hold text or the paths of images."""

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.data_sets import data_set_in
from trainer.config.schema import SPLITS, require
from trainer.data.plain_text import PlainText
from trainer.data.record_source import TableSource
from trainer.errors import UserError
from trainer.formats.cells import Notes, names_in
from trainer.formats.media import Embedded, File
from trainer.images.cache import ImageFiles
from trainer.images.index import image_path
from trainer.images.settings import ImageKeys, ImageSettings, describe_images
from trainer.protocols import DataInfo
from trainer.splits.records import Columns, Record, Records
from trainer.splits.selection import Selection
from trainer.storage.arrays import digest_of_stamps


def open_table(target_kind: str, **settings: Any) -> "Table | PlainText":
    """For a language model with no data.input, the files are read as plain text."""
    if unknown := [key for key in settings if key not in Table.__dataclass_fields__]:
        raise UserError(f"data=table has no key data.{unknown[0]}. --cfg job lists its keys.")
    table = Table(target_kind=target_kind, **settings)
    has_data_set = any(data_set_in(f"data.{split}", getattr(table, split)) for split in SPLITS)
    is_plain = target_kind == "text" and table.input is None and not has_data_set
    return PlainText(table, table.root) if is_plain else table


@dataclass(kw_only=True)
class Table(TableSource, ImageKeys):
    """The source of data=table. Its input column may hold images, or with data.root their paths."""

    def __post_init__(self) -> None:
        self._images = ImageSettings(self)
        super().__post_init__()
        require(not self._has_paths or len(names_in(self.input)) < 2, "data.input", self.input, "one column of paths")

    @property
    def _has_paths(self) -> bool:
        return self.root is not None and self.target_kind != "text"

    @property
    def has_images(self) -> bool:
        return self._has_paths or self.records(self.first_split()).has_media

    def scan(self, files: list[Path], columns: Columns, notes: Notes) -> Iterator[Record]:
        takes_image = len(columns.texts) == 1 and columns.kind != "text"
        for record in super().scan(files, columns, notes):
            is_image = takes_image and isinstance(record.texts[0], Embedded)
            yield self.with_file(record, files[record.place[0]]) if is_image else record

    def columns(self) -> Columns:
        columns = super().columns()
        if self._has_paths and not os.path.isdir(str(self.root)):
            raise UserError(f"data.root={self.root} is not a folder. Name the folder that the image paths start from.")
        return columns

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        info = super().describe(preferred)
        return describe_images(info.classes, self._images.preprocessing(preferred)) if self.has_images else info

    def samples(self, records: Records, selection: Selection, split: str, info: DataInfo) -> Any:
        if self.has_images:
            return self._images.open(self._image_files(records), selection, split, info)
        return super().samples(records, selection, split, info)

    def _image_files(self, records: Records) -> ImageFiles:
        locate = functools.partial(self._image, records)
        origin = str(records.files[0]), records.files, records.columns, self.root
        if records.has_media:
            return ImageFiles(origin, len(records), locate, lambda: records.version)
        paths = (str(locate(row)) for row in range(len(records)))
        return ImageFiles(origin, len(records), locate, lambda: digest_of_stamps(paths))

    def _image(self, records: Records, row: int) -> File:
        return next(iter(records.media(row)), None) or image_path(self.root, records.texts(row)[0])

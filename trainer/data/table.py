"""data=table: a table whose input columns hold text or the paths of images."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.config.schema import require
from trainer.data.plain_text import PlainText
from trainer.data.record_source import TableSource
from trainer.errors import UserError
from trainer.formats.cells import names_in
from trainer.images.cache import ImageFiles
from trainer.images.index import fingerprint, image_path
from trainer.images.settings import ImageKeys, ImageSettings, describe_images
from trainer.protocols import DataInfo
from trainer.splits.records import Columns, Records
from trainer.splits.selection import Selection


def open_table(target_kind: str, **settings: Any) -> "Table | PlainText":
    """For a language model with no data.input, the files are read as plain text."""
    if unknown := [key for key in settings if key not in Table.__dataclass_fields__]:
        raise UserError(f"data=table has no key data.{unknown[0]}. --cfg job lists its keys.")
    table = Table(target_kind=target_kind, **settings)
    return PlainText(table, table.root) if target_kind == "text" and table.input is None else table


@dataclass(kw_only=True)
class Table(TableSource, ImageKeys):
    """The source of data=table. With data.root, its input column holds the paths of images."""

    def __post_init__(self) -> None:
        self._images = ImageSettings(self)
        super().__post_init__()
        require(not self.has_images or len(names_in(self.input)) < 2, "data.input", self.input, "one column of paths")

    @property
    def has_images(self) -> bool:
        return self.root is not None and self.target_kind != "text"

    def columns(self) -> Columns:
        columns = super().columns()
        if self.has_images and not os.path.isdir(str(self.root)):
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
        locate = functools.partial(self._image_path, records)
        origin = str(records.files[0]), records.files, records.columns, self.root
        return ImageFiles(origin, len(records), locate, lambda: fingerprint(map(locate, range(len(records)))))

    def _image_path(self, records: Records, row: int) -> str:
        return image_path(self.root, records.texts(row)[0])

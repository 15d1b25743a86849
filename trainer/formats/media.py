"""The ways in which a table's cell names or holds a file, such as an image or a clip."""

import base64
import binascii
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.schema import is_url
from trainer.interfaces.data_inputs import BadSample

_UNNAMED = "the embedded file"


@dataclass
class FileBytes:
    """A file that has no path of its own, such as a member of a shard."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


File = str | FileBytes


class Embedded(str):
    """A cell that holds a file. As text it is that file's name."""

    value: Any  # what `file_in` takes

    @classmethod
    def of(cls, value: Any) -> "Embedded":
        cell = cls(_name_in(value))
        cell.value = value
        return cell


def holds_file(value: Any) -> bool:
    """Whether the value is binary, or has the form in which the datasets package stores a file."""
    if isinstance(value, bytes):
        return b"\0" in value[:4096]  # some writers store text as bytes
    return isinstance(value, Mapping) and bool(value) and value.keys() <= {"bytes", "path", "base64"}


def _name_in(value: Any) -> str:
    return str((isinstance(value, Mapping) and value.get("path")) or _UNNAMED)


def file_in(value: Any, folder: str | Path) -> File:
    """Return the file that a cell holds or names. A relative path starts from `folder`."""
    if isinstance(value, bytes):
        return FileBytes(_UNNAMED, value)
    if isinstance(value, Mapping) and value.get("base64"):
        return FileBytes(_UNNAMED, _from_base64(value["base64"]))
    if isinstance(value, Mapping) and value.get("bytes"):
        held = file_in({"base64": value["bytes"]} if isinstance(value["bytes"], str) else value["bytes"], folder)
        return FileBytes(_name_in(value), held.content) if isinstance(held, FileBytes) else held
    if isinstance(value, Mapping) and (value.get("path") or value.get("url")):
        return file_in(value.get("path") or value["url"], folder)
    if hasattr(value, "getbands"):  # an image of Pillow's
        return FileBytes(_UNNAMED, _as_tiff(value))
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise BadSample(f"it has {str(value)[:40]!r} in place of a file. Give a path, or the file's bytes.")
    text = str(value).strip().removeprefix("file://")
    if text.startswith("data:"):
        return FileBytes(_UNNAMED, _from_base64(text.partition(",")[2]))
    if is_url(text):
        raise BadSample(f"it names {text[:80]}, and a file must be on this machine. Download it, and give its path.")
    return os.path.join(folder, text)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError, TypeError):
        raise BadSample("the bytes of its file are not valid base64.") from None


def _as_tiff(image: Any) -> bytes:
    """TIFF keeps every mode, and the orientation."""
    written = io.BytesIO()
    image.copy().save(written, "TIFF", exif=image.getexif())
    return written.getvalue()


def as_json_value(value: Any) -> Any:
    """The `default` of json.dumps, for the typed values of a table."""
    return {"base64": base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


def without_contents(value: Any) -> Any:
    """Return the value with each file that has a name of its own replaced by that name, for an output's row."""
    if isinstance(value, Mapping) and holds_file(value) and "base64" not in value:
        return _name_in(value)
    if isinstance(value, dict):
        return {key: without_contents(item) for key, item in value.items()}
    return list(map(without_contents, value)) if isinstance(value, list) else value

"""Reads Arrow files. Those of the datasets package describe their columns, and so give the names of the classes."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.errors import UserError, first_line
from trainer.formats.cells import Dialect, Notes, Wanted, as_cell, find_column, limited, tidied
from trainer.formats.media import as_json_value
from trainer.formats.nulls import without_nulls

_ROWS_AT_ONCE = 256


def read_arrow(path: Path, wanted: Wanted, dialect: Dialect, whole: bool, notes: Notes) -> Iterator[tuple[Any, ...]]:
    try:
        import pyarrow
    except ImportError:
        raise UserError(f"{path} needs the datasets extra. Install it: pip install datasets.") from None
    try:
        with pyarrow.OSFile(str(path)) as file:
            schema, batches = _open(file)
            names = [schema.names[find_column(path, key, name, schema.names)] for key, name in wanted]
            decoders = _decoders(schema, names_classes=not dialect.keeps_class_numbers)
            for (_, typed), name in zip(wanted, names, strict=True):
                if classes := decoders[name].classes:
                    notes.classes[typed] = classes
            columns = list(dict.fromkeys(schema.names if whole else names))
            for number, stored in enumerate(_rows(batches, columns), start=1):
                row = {name: decoders[name](without_nulls(value)) for name, value in stored.items()}
                if whole and not dialect.keeps_blank_rows and all(value is None for value in row.values()):
                    continue
                entire = [json.dumps(row, default=as_json_value)] if whole else []
                yield number, *limited(path, number, [as_cell(row[name]) for name in names]), *entire
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is cut short, damaged or no Arrow file ({first_line(error)[:200]}).") from None


def _open(file: Any) -> tuple[Any, Iterator[Any]]:
    """Arrow has two formats: the datasets package writes streams, and pandas writes files with an index."""
    from pyarrow import ipc

    has_index = file.read(6) == b"ARROW1"
    file.seek(0)
    if has_index:
        reader = ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = ipc.open_stream(file)
    return stream.schema, iter(stream)


def _rows(batches: Iterator[Any], columns: list[str]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            yield from batch.select(columns).slice(start, _ROWS_AT_ONCE).to_pylist()


def _decoders(schema: Any, names_classes: bool) -> dict[str, "_Decoder"]:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    return {name: _Decoder(features.get(name), names_classes) for name in schema.names}


class _Decoder:
    """Turns a stored value into what its feature says that it means."""

    def __init__(self, feature: Any, names_classes: bool) -> None:
        feature = {"_type": "List", "feature": feature[0]} if isinstance(feature, list) else feature or {}
        self._kind = feature.get("_type") if isinstance(feature.get("_type"), str) else None
        self._item = _Decoder(feature["feature"], names_classes) if self._kind and "feature" in feature else None
        self._fields = {} if self._kind else {name: _Decoder(part, names_classes) for name, part in feature.items()}
        self.classes: list[str] = self._item.classes if self._item else []
        if self._kind == "ClassLabel" and names_classes:
            self.classes = _distinct(feature["names"])

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._item or self, value))
        if isinstance(value, Mapping):
            fields = (self._item or self)._fields  # an old Sequence of a struct is a struct of lists
            return {name: fields[name](part) if name in fields else part for name, part in value.items()}
        if self._kind == "Json" and isinstance(value, str):
            return json.loads(value)
        if self.classes and isinstance(value, int):
            return self.classes[value] if 0 <= value < len(self.classes) else None  # a test split has -1
        return value


def _distinct(names: list[Any]) -> list[str]:
    """ImageNet has two classes that are called crane."""
    texts = [tidied(str(name)) for name in names]
    counts = Counter(texts)
    return [text if text and counts[text] == 1 else f"{text} ({number})".strip() for number, text in enumerate(texts)]

"""Reads JSON, JSON Lines and Parquet files through DuckDB. A cell is returned as text."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.errors import UserError, first_line
from trainer.formats.cells import MOST_CHARACTERS, Nested, Wanted, as_cell, find_column, limited, too_long
from trainer.formats.media import as_json_value, holds_file
from trainer.formats.nulls import Shape, without_filling
from trainer.storage.files import open_bytes

_MOST_JSON_BYTES = 6 * MOST_CHARACTERS + 1000  # an escaped character takes six
_ROWS_AT_ONCE = 256


@contextmanager
def connected(path: Path) -> Iterator[Any]:
    """Yield a function that runs a query in which $file is the path, and yields its rows."""
    try:
        import duckdb
    except ImportError:
        raise UserError("this table needs the tables extra. Install it: pip install duckdb.") from None

    def query(text: str, **values: Any) -> Iterator[tuple[Any, ...]]:
        rows = connection.execute(text, {"file": glob.escape(str(path.absolute())), **values})
        while batch := rows.fetchmany(_ROWS_AT_ONCE):
            yield from batch

    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as connection:
        connection.execute("SET enable_progress_bar = false")
        try:
            yield query
        except duckdb.Error as error:
            if "maximum_object_size" in str(error):
                raise too_long(path, "a row", ", or a bracket that is not closed") from None
            raise UserError(f"cannot read {path}: {first_line(error)[:300]}") from None


def read_json(path: Path, wanted: Wanted, whole: bool, keeps_blank_rows: bool) -> Iterator[tuple[Any, ...]]:
    source = f"read_json_objects($file, format='auto', hive_partitioning=false, maximum_object_size={_MOST_JSON_BYTES})"
    _refuse_long_line(path)
    with connected(path) as query:
        columns = list(dict.fromkeys(key for _, row in _objects(path, query, source) for key in row))
        if not columns:
            raise UserError(f"{path} is empty. Check the file.")
        names = [columns[find_column(path, key, name, columns)] for key, name in wanted]
        for number, row in _objects(path, query, source):
            if keeps_blank_rows or any((cell := as_cell(value)) and not cell.isspace() for value in row.values()):
                entire = [json.dumps({**dict.fromkeys(columns), **row})] if whole else []
                yield number, *limited(path, number, [as_cell(row.get(name)) for name in names]), *entire


def _refuse_long_line(path: Path) -> None:
    """DuckDB parses a row of up to twice its limit, and takes ten times that much memory for it."""
    with open_bytes(path) as file:
        lines = iter(lambda: file.readline(_MOST_JSON_BYTES), b"")
        long_line = next((line for line in lines if len(line) == _MOST_JSON_BYTES), b"")
    if long_line.startswith(b"{"):  # an array of rows may well be one line
        raise too_long(path, "a row")


def _objects(path: Path, query: Any, source: str) -> Iterator[tuple[int, dict[str, Any]]]:
    def without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(row := dict(pairs)) < len(pairs):
            raise UserError(f"{path}: row {number} has a key twice. Keep only one.")
        return row

    decoder = json.JSONDecoder(object_pairs_hook=without_twins)
    for number, (text,) in enumerate(query(f"FROM {source}"), start=1):
        try:
            row = decoder.decode(text or "null")
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}: row {number} is not valid JSON ({first_line(error)}).") from None
        if not isinstance(row, dict | None):
            raise UserError(f'{path}: row {number} is not an object. Write each row as {{"column": "value"}}.')
        yield number, row or {}


def read_parquet(path: Path, wanted: Wanted, whole: bool, keeps_blank_rows: bool) -> Iterator[tuple[Any, ...]]:
    source = "read_parquet($file, hive_partitioning=false)"
    with connected(path) as query:
        kinds = [kind for _, kind, *_ in query(f"DESCRIBE FROM {source}")]
        # DuckDB renames a column that differs from another only in letter case, so they are found by their places.
        columns = _top_level(list(query("SELECT name, num_children FROM parquet_schema($file)")))
        places = [find_column(path, key, name, columns) for key, name in wanted]
        texts = [_as_text(f"#{place}", kind) for place, kind in enumerate(kinds, start=1)]
        texts = [
            f"nullif({t}, 'nan')" if kind in ("FLOAT", "DOUBLE") else t for t, kind in zip(texts, kinds, strict=True)
        ]
        filled = " OR ".join(
            f"#{n} IS NOT NULL" if _has_bytes(kind) and kind != "BLOB" else f"trim({text}) != ''"
            for n, (text, kind) in enumerate(zip(texts, kinds, strict=True), start=1)
        )
        # Bytes are fetched as they are: some writers store text so, with no mark that it is text.
        named = [f"#{place + 1}" if _has_bytes(kinds[place]) else texts[place] for place in places]
        entire = [f"#{n}" if _has_bytes(kind) else f"to_json(#{n})" for n, kind in enumerate(kinds, 1) if whole]
        shapes = [_shape(kind) for kind in kinds if whole]
        chosen = ", ".join([filled, *named, *entire])
        for number, (has_content, *row) in enumerate(query(f"SELECT {chosen} FROM {source}"), start=1):
            if not has_content and not keeps_blank_rows:
                continue
            cells = [_cell(path, columns[p], kinds[p], value) for value, p in zip(row, places, strict=False)]
            values = map(_value, row[len(places) :], shapes)
            as_json = [json.dumps(dict(zip(columns, values, strict=True)), default=as_json_value)] if whole else []
            yield number, *limited(path, number, cells), *as_json


def _cell(path: Path, column: str, kind: str, value: Any) -> str | None:
    if holds_file(value) or isinstance(value, list | dict):
        return as_cell(value)
    if not isinstance(value, bytes):
        return Nested(value) if value and _is_nested(kind) and value[0] in "[{" else value
    try:
        return value.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path}: the column {column} holds bytes that are not UTF-8. Save it as UTF-8.") from None


def _value(value: Any, shape: Shape) -> Any:
    if not isinstance(value, bytes):
        return without_filling(json.loads(value) if isinstance(value, str) else value, shape)
    with suppress(UnicodeDecodeError):
        return value if holds_file(value) else value.decode("utf-8-sig")
    return value


def _has_bytes(kind: str) -> bool:
    return re.search(r"\bBLOB\b", kind) is not None


def _shape(kind: Any) -> Shape:
    import duckdb

    kind = duckdb.dtype(kind) if isinstance(kind, str) and "STRUCT" in kind else kind
    if getattr(kind, "id", None) == "struct":
        return {name: _shape(part) for name, part in kind.children}
    return [_shape(kind.children[0][1])] if getattr(kind, "id", None) in ("list", "array") else None


def _top_level(schema: list[tuple[str, int | None]]) -> list[str]:
    """Return the columns' names, from a schema that lists the root and then each column before its parts."""
    names = []
    parts_left = 0
    for name, children in schema[1:]:
        names += [] if parts_left else [name]
        parts_left = max(parts_left - 1, 0) + (children or 0)
    return names


def _is_nested(kind: str) -> bool:
    return kind == "JSON" or kind.endswith("]") or kind.startswith(("STRUCT", "MAP"))


def _as_text(column: str, kind: str) -> str:
    """Return the SQL for a column's cells as text."""
    return f"(to_json({column}) ->> '$')" if _is_nested(kind) else f"CAST({column} AS VARCHAR)"

"""Reads CSV, TSV, JSON Lines and Parquet files through DuckDB. Every cell is returned as text."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainer.errors import UserError, first_line, some, suggest

_JSON, _PARQUET, _CSV = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq"), (".csv", ".tsv", ".tab")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_ROWS_AT_ONCE = 4096
_NO_TITLE = " If a title or a sep= line stands above the header, remove it; or set data.separator, as in \"','\"."


class Dialect(NamedTuple):
    quote: str = '"'
    separator: str | None = None  # None: DuckDB finds it


def is_delimited(path: Path) -> bool:
    return extension(path) not in _JSON + _PARQUET


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return extension(path) in (*_JSON, *_PARQUET, *_CSV, *_SPREADSHEETS)


def read_rows(
    path: Path, wanted: list[tuple[str, str]], dialect: Dialect, whole: bool = False
) -> Iterator[tuple[Any, ...]]:
    """Yield each row's number and its `wanted` cells. With `whole`, the entire row follows as JSON.

    `wanted` has pairs of a config key and a column. An empty cell is None, a list is JSON, and empty rows are skipped.
    """
    with _connected(path, dialect) as connection:
        source, values = _source(path, dialect)
        described = connection.execute(f"DESCRIBE FROM {source}", values).fetchall()
        texts = {name: _as_text(name, kind) for name, kind, *_ in described}
        cells = [texts[_find_column(path, key, name, list(texts), dialect)] for key, name in wanted]
        if whole:
            cells.append(f"to_json(struct_pack({', '.join(f'{_quoted(n)} := {_quoted(n)}' for n in texts)}))")
        filled = " OR ".join(f"trim({text}) != ''" for text in texts.values())
        rows, number = connection.execute(f"SELECT {', '.join([filled, *cells])} FROM {source}", values), 0
        while batch := rows.fetchmany(_ROWS_AT_ONCE):
            for has_content, *row in batch:
                number += 1
                if has_content:
                    yield number, *row


@contextmanager
def _connected(path: Path, dialect: Dialect) -> Iterator[Any]:
    try:
        import duckdb
    except ImportError:
        raise UserError("tables need the tables extra. Install it: pip install duckdb.") from None
    if extension(path) in _SPREADSHEETS:
        raise UserError(f"{path} is a spreadsheet. Save it as CSV (UTF-8).")
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as connection:
        connection.execute("SET enable_progress_bar = false")
        try:
            yield connection
        except duckdb.Error as error:
            raise UserError(_explain(path, dialect, str(error))) from None


def _source(path: Path, dialect: Dialect, options: str = "") -> tuple[str, dict[str, str]]:
    """Return the SQL that reads the file, and the values of its parameters."""
    values = {"file": glob.escape(str(path.absolute()))}
    if extension(path) in _PARQUET:
        return "read_parquet($file, hive_partitioning=false)", values
    if extension(path) in _JSON:
        as_typed = "maximum_depth=1, sample_size=-1, map_inference_threshold=-1, field_appearance_threshold=0"
        return f"read_json($file, hive_partitioning=false, {as_typed})", values
    # If DuckDB were left to guess, it could take an apostrophe for a quote and a hashtag for a comment.
    fixed = "all_varchar=true, header=true, quote=$quote, escape=$quote, comment=''"
    values["quote"] = dialect.quote
    if dialect.separator:
        fixed, values["separator"] = f"{fixed}, delim=$separator", dialect.separator
    return f"read_csv($file, hive_partitioning=false, {fixed}{options})", values


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _as_text(name: str, kind: str) -> str:
    is_nested = kind == "JSON" or kind.endswith("]") or kind.startswith(("STRUCT", "MAP"))
    return f"(to_json({_quoted(name)}) ->> '$')" if is_nested else f"CAST({_quoted(name)} AS VARCHAR)"


def _find_column(path: Path, key: str, name: str, columns: list[str], dialect: Dialect) -> str:
    folded = {column.strip().casefold(): column for column in reversed(columns)}
    if found := name if name in columns else folded.get(name.strip().casefold()):
        return found
    if not path.stat().st_size:
        raise UserError(f"{path} is empty. Check the file.")
    if len(columns) == 1 and _uneven_line(path, dialect):
        raise UserError(_explain(path, dialect, ""))
    hint, shown = suggest(name.casefold(), folded), some((repr(column[:40]) for column in columns), 8)
    if not hint.startswith("Did") or re.search(r"[,;\t|]", hint):
        hint = f"Set {key} to one of them.{_NO_TITLE if is_delimited(path) else ''}"
    raise UserError(f"{path} has no column {name} ({key}); its columns are {shown}. {hint}")


def _uneven_line(path: Path, dialect: Dialect) -> str | None:
    """Find a line with too many or too few cells. DuckDB names it only when it is told to skip bad lines."""
    import duckdb

    with suppress(duckdb.Error), duckdb.connect() as connection:
        if is_delimited(path):
            source, values = _source(path, dialect, ", store_rejects=true, rejects_limit=1")
            connection.execute(f"SELECT count(COLUMNS(*)) FROM {source}", values).fetchall()
            for line, problem in connection.execute("SELECT line, error_message FROM reject_errors").fetchmany(1):
                return f"Line {line} does not fit the header ({problem}). Quote any cell that holds the separator."
    return None


def _explain(path: Path, dialect: Dialect, error: str) -> str:
    if "unicode" in error.lower() or "utf-8 encoded" in error:
        return f"{path} is not UTF-8. Save it as CSV UTF-8, not as UTF-16 or in a national encoding."
    if not is_delimited(path):
        return f"cannot read {path}: {first_line(Exception(error))[:300]}"
    if "Maximum line size of" in error:
        return f"{path} has a row of more than 2 MB, or a quote that is not closed. For long texts, use JSON Lines."
    causes = (
        "Look for a quote that is not closed or not doubled (data.quote='' takes quotes as text), and for line endings "
        "of more than one kind."
    )
    return f"cannot split {path} into rows and cells. {_uneven_line(path, dialect) or causes}{_NO_TITLE}"

"""Reads a table in the format that its name says."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.errors import UserError
from trainer.formats.arrow import read_arrow
from trainer.formats.cells import Dialect, Notes, Wanted
from trainer.formats.csv import read_csv
from trainer.formats.typed import read_json, read_parquet
from trainer.protocols import report_progress
from trainer.storage.files import open_text, unpacked_name

JSON = (".jsonl", ".ndjson", ".json")
PARQUET = (".parquet", ".pq")
_ARROW = (".arrow", ".feather")
_CSV = (".csv", ".tsv", ".tab")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def extension(path: Path) -> str:
    return Path(unpacked_name(path)).suffix


def is_table(path: Path) -> bool:
    return extension(path) in (*JSON, *PARQUET, *_ARROW, *_CSV, *_SPREADSHEETS)


def read_rows(
    path: Path, wanted: Wanted, dialect: Dialect, notes: Notes, whole: bool = False
) -> Iterator[tuple[Any, ...]]:
    """Yield each row's number and its `wanted` cells. With `whole`, the entire row follows as JSON.

    An empty cell is None, and empty rows are skipped unless the dialect keeps them.
    """
    if extension(path) in _SPREADSHEETS:
        raise UserError(f"{path} is a spreadsheet. Save it as CSV (UTF-8).")
    try:
        if extension(path) in PARQUET:
            yield from read_parquet(path, wanted, whole, dialect.keeps_blank_rows)
        elif extension(path) in _ARROW:
            yield from read_arrow(path, wanted, dialect, whole, notes)
        elif extension(path) in JSON:
            _check_json(path)
            yield from read_json(path, wanted, whole, dialect.keeps_blank_rows)
        else:
            yield from read_csv(path, wanted, dialect, whole=whole, notes=notes)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the file.") from None


def _check_json(path: Path) -> None:
    """Read the file through. DuckDB would take a cut-off compressed file for a whole one, and UTF-16 for bad JSON."""
    with open_text(path) as file:
        if not file.encoding.startswith("utf-8"):
            raise UserError(f"{path} is {file.encoding.upper()}, not UTF-8. Save it as UTF-8.")
        while file.read(1 << 20):
            report_progress()

"""Tables on the console and in CSV files, where users' text stays text."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainer.storage.files import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def _cell(value: Any) -> Any:
    # A spreadsheet would run it as a formula; the apostrophe is its own mark for text.
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula and not _NEGATIVE_NUMBER.fullmatch(value) else value


@contextmanager
def csv_rows(path: Path) -> Iterator[Callable[[Iterable[Any]], object]]:
    """Yields a function that writes one row. The file appears when the block ends."""
    with replacing(path) as aside, open(aside, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        yield lambda row: writer.writerow(map(_cell, row))


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with csv_rows(path) as write:
        for row in rows:
            write(row)


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return "" if value is None else str(value)


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    cells = [list(map(_shown, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

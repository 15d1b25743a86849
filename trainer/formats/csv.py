"""Reads CSV and TSV files strictly. Each line is part of a row, is empty, or is reported."""

import csv
import itertools
import json
import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from trainer.errors import UserError
from trainer.formats.cells import MOST_CHARACTERS, Dialect, Notes, Wanted, find_column, folded, too_long
from trainer.formats.lines import checked_line
from trainer.storage.files import open_text

_SEPARATORS = (",", ";", "\t", "|")
_NO_SEPARATOR = "\x1f"  # a table of one column has none, and the csv module takes only one character
_TITLE_ROWS = 10
_HEAD_LINES = 200
_MOST_REMEMBERED = 10_000
_MOST_LONG_ROWS_FOR_A_STRAY = 20
_TITLE_ADVICE = f" The header must be among the first {_TITLE_ROWS} rows, below any title."
_QUOTE_ADVICE = "If quotes are text, set data.quote=\"''\"."
_IF_QUOTED = """If the cell is meant to be so, set data.quote="'\\"'"."""


class _Header(NamedTuple):
    names: list[str]
    separator: str
    title: list[list[str]]  # the rows above it
    lines: int  # how many lines it and the title take
    is_spaced: bool  # a blank follows each separator


def read_csv(path: Path, wanted: Wanted, dialect: Dialect, whole: bool, notes: Notes) -> Iterator[tuple[Any, ...]]:
    with _large_cells(), open_text(path, "surrogateescape") as file:
        lines = _lines(path, file)
        head = _head(lines)
        header = _find_header(path, head, wanted, dialect)
        places = [find_column(path, key, name, header.names, advice=_TITLE_ADVICE) for key, name in wanted]
        _report_title(path, header, notes)
        for name in set(dialect.likely) & set(map(folded, header.names)):
            find_column(path, "its layout", name, header.names)  # refuses a column that is there twice
        names = _distinct(path, header.names, notes) if whole else []
        read = places or list(range(len(header.names)))  # a source that names no column reads them all
        body = itertools.chain(head[header.lines :], lines)
        for number, cells in _rows(path, body, header, places=read, dialect=dialect, notes=notes):
            entire = [json.dumps({n: cell or None for n, cell in zip(names, cells, strict=True)})] if whole else []
            yield number, *(cells[place] or None for place in places), *entire


@contextmanager
def _large_cells() -> Iterator[None]:
    before = csv.field_size_limit(MOST_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 2), ""), start=1):
        if len(line) > MOST_CHARACTERS + 1:
            raise too_long(path, f"line {number}")
        yield checked_line(path, number, line)


def _head(lines: Iterator[str]) -> list[str]:
    head = []
    size = 0
    for line in itertools.islice(lines, _HEAD_LINES):
        head.append(line)
        size += len(line)
        if size > 100_000 and len(head) > _TITLE_ROWS:
            break
    return head


def _reader(lines: Any, separator: str, dialect: Dialect, **options: Any) -> Any:
    if len(separator) > 1:
        lines = map(operator.methodcaller("replace", separator, _NO_SEPARATOR), lines)
        separator = _NO_SEPARATOR
    quote = '"' if dialect.quote is None else dialect.quote
    quoting: Any = {"quotechar": quote} if quote else {"quoting": csv.QUOTE_NONE, "quotechar": None}
    return csv.reader(lines, delimiter=separator, **quoting, **options)


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _find_header(path: Path, head: list[str], wanted: Wanted, dialect: Dialect) -> _Header:
    """Take the first row that has the wanted columns. If none has, take the likeliest header, for the message."""
    names = {folded(name) for _, name in wanted} or set(dialect.likely)
    candidates = []
    for separator in [dialect.separator.replace("\\t", "\t")] if dialect.separator else _SEPARATORS:
        reader = _reader(head, separator, dialect, skipinitialspace=separator != " ")
        title: list[list[str]] = []
        with suppress(csv.Error):
            for cells in itertools.islice(itertools.filterfalse(_is_blank, reader), _TITLE_ROWS):
                last_line = head[reader.line_num - 1]
                is_spaced = len(cells) > 1 and last_line.count(f"{separator} ") == len(cells) - 1
                used = separator if len(cells) > 1 else _NO_SEPARATOR
                rank = len(names & {folded(cell[:1000]) for cell in cells}), len(cells) > 1, -len(title), len(cells)
                candidates.append((rank, _Header(cells, used, list(title), lines=reader.line_num, is_spaced=is_spaced)))
                title.append(cells)
    if not candidates:
        raise UserError(f"{path} is empty. Check the file.")
    (found, *_), best = max(candidates, key=lambda candidate: candidate[0])
    firsts = [header for _, header in candidates if not header.title]
    return best if found or not firsts else max(firsts, key=lambda header: len(header.names))


def _report_title(path: Path, header: _Header, notes: Notes) -> None:
    if title := [cells for cells in header.title if not re.fullmatch("sep=.?", "".join(cells), re.IGNORECASE)]:
        text = f"{path.name}: what stands above the header in line {header.lines} is left out as a title: "
        text += repr(header.separator.join(title[0])[:60])
        if len(title) > 1:
            text += f" and {len(title) - 1} more"
        notes.remarks.append(text)


def _distinct(path: Path, columns: list[str], notes: Notes) -> list[str]:
    names: dict[str, None] = {}
    for place, column in enumerate(columns):
        name = first = column.strip() or f"column{place}"
        number = 0
        while name in names:
            number += 1
            name = f"{first}_{number}"
        if name != first:
            notes.remarks.append(f"{path.name} has the column {first} twice, so the output calls the second {name}")
        names[name] = None
    return list(names)


def _rows(
    path: Path, lines: Iterator[str], header: _Header, places: list[int], dialect: Dialect, notes: Notes
) -> Iterator[tuple[int, list[str]]]:
    taken: list[str] = []  # the lines of the current row
    size = 0

    def noted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size = size + len(line) if taken else len(line)
            if size > MOST_CHARACTERS + 1:
                raise csv.Error("field larger than the limit")
            taken.append(line)
            yield line

    reader = _reader(noted(), header.separator, dialect, strict=True, skipinitialspace=header.is_spaced)
    width = len(header.names)
    names = [folded(name) for name in header.names]
    least = max(place for place, name in enumerate(names) if name) + 1  # a header may end in separators
    strays = _StrayQuotes(header, places)
    repeats = []
    number = 0
    line = header.lines + 1
    blanks: list[int] = []
    try:
        for cells in reader:
            number += bool(cells) or width == 1
            if _is_blank(cells):
                if len(cells) > 1 or width == 1:
                    blanks.append(number)
                if len(cells) > 1 or taken[0].strip():  # empty lines are rows only if more follows
                    yield from _blank_rows(blanks, width, dialect)
            elif _is_header(cells, names, places):
                if [folded(cell) for cell in cells] != names:
                    raise UserError(
                        f"{path}: line {line} is a second header, with other columns. Save each table alone."
                    )
                repeats.append(line)
            elif len(cells) < least or not _is_blank(cells[width:]):
                raise UserError(
                    f"{path}: Line {line} does not fit the header: it has {len(cells)} cells, and the header {width}. "
                    "Quote any cell that holds the separator, and remove notes below the table."
                )
            else:
                yield from _blank_rows(blanks, width, dialect)
                strays.see(cells, taken, line)
                cells = [cell.replace(_NO_SEPARATOR, header.separator) for cell in cells[:width]]
                yield number, cells + [""] * (width - len(cells))
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        if "field larger" in str(error):
            raise too_long(path, f"the row in line {line}", ", or a quote that is not closed") from None
        raise UserError(
            f"{path}: the row in line {line} has a quote that is not closed or not doubled. {_QUOTE_ADVICE}"
        ) from None
    if repeats:
        notes.remarks.append(
            f"{path.name}: {len(repeats)} rows repeat the header and are left out, the first in line {repeats[0]}"
        )
    strays.review(path, notes, is_trusted=dialect.quote is not None)
    for cells in header.title:
        if len(cells) == width > 1 and all(map(str.strip, cells)) and strays.has_label(cells):
            raise UserError(f"{path} has rows above its header in line {header.lines}. Move the header to the top.")


def _blank_rows(numbers: list[int], width: int, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    if dialect.keeps_blank_rows:
        yield from ((number, [""] * width) for number in numbers)
    numbers.clear()


def _is_header(cells: list[str], names: list[str], places: list[int]) -> bool:
    if len(cells[0]) > 200 or (len(cells) == len(names) and folded(cells[0]) not in names):
        return False
    found = {folded(cell[:200]) for cell in cells}
    return found >= {names[place] for place in places} and len(found & set(names)) >= min(2, len(names))


class _StrayQuotes:
    """Two stray quotes make one cell of all the rows between them. Its lines then look like rows."""

    def __init__(self, header: _Header, places: list[int]) -> None:
        self._separator = header.separator
        self._width = len(header.names)
        self._place = places[-1]
        self._labels: set[str] = set()
        self._suspects: list[tuple[int, list[str] | None]] = []  # a row's line, and the labels that its lines may have
        self._joined = 0  # lines that continue a cell
        self._long_rows = 0  # rows of several lines

    def see(self, cells: list[str], lines: list[str], line: int) -> None:
        if len(self._labels) < _MOST_REMEMBERED and len(label := cells[self._place]) < 100:
            self._labels.add(label.strip())
        if len(lines) == 1:
            return
        self._joined += len(lines) - 1
        self._long_rows += 1
        split_lines = (each.split(self._separator) for each in lines[:50])
        rows = [parts for parts in split_lines if len(parts) >= self._width > 1]
        if len(rows) < 2 or len(self._suspects) >= _MOST_REMEMBERED:
            return
        all_fit = [len(parts) for parts in rows] == [self._width] * len(lines[:50])
        place = -1 if self._place == self._width - 1 else self._place
        labels = [parts[place].strip('" \n')[:100] for parts in rows]
        self._suspects.append((line, None if all_fit and (len(rows) > 2 or self._separator == "\t") else labels))

    def has_label(self, cells: list[str]) -> bool:
        return cells[self._place].strip() in self._labels

    def review(self, path: Path, notes: Notes, is_trusted: bool) -> None:
        known = self._labels - {""}
        lines = [line for line, labels in self._suspects if labels is None or sum(x in known for x in labels) > 1]
        # Among many cells of several lines, such as letters, a few look like rows by chance.
        if _MOST_LONG_ROWS_FOR_A_STRAY * len(lines) >= self._long_rows > 0 and not is_trusted:
            more = f"So do {len(lines) - 1} more. " if len(lines) > 1 else ""
            raise UserError(
                f"{path}: the row in line {lines[0]} seems to hold other rows because of a stray quote. {more}"
                f"{_QUOTE_ADVICE} {_IF_QUOTED}"
            )
        if self._joined:
            notes.remarks.append(f"{path.name}: {self._joined} lines continue a cell in quotes")

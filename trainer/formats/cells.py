"""What the readers of all table formats share: how a column is found, what a cell is, and how long it may be."""

import json
import logging
import math
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trainer.errors import UserError, some, suggest
from trainer.formats.media import Embedded, as_json_value, holds_file

log = logging.getLogger(__name__)

_MOST_SHOWN = 5
MOST_CHARACTERS = 10_000_000  # in one row; War and Peace has a third of that

Wanted = list[tuple[str, str]]  # pairs of a config key and the column that it names


class Dialect(NamedTuple):
    """How a table is to be read, where its file does not say so itself."""

    quote: str | None = None  # None: the double quote, and the file is searched for stray ones
    separator: str | None = None  # None: the one with which the header has the wanted columns
    likely: Collection[str] = ()  # further names by which the header is known
    keeps_blank_rows: bool = False
    keeps_class_numbers: bool = False  # even if the file has names for them


class Nested(str):
    """A cell that held a list or an object, as JSON."""


@dataclass
class Notes:
    """What a reader has to say about a file, beside its rows."""

    remarks: list[str] = field(default_factory=list)
    classes: dict[str, list[str]] = field(default_factory=dict)  # by column, if the file lists them


def as_cell(value: Any) -> str | None:
    """Turn a typed value into text. NaN is how pandas writes an empty cell."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and math.isnan(value):
        return None
    if holds_file(value):
        return Embedded.of(value)
    if not isinstance(value, int | float | list | dict):
        return value.decode("utf-8-sig") if isinstance(value, bytes) else str(value)
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=as_json_value)
    return Nested(text) if isinstance(value, list | dict) else text


def tidied(text: str) -> str:
    """Make texts equal that look equal: they may differ in their Unicode form, or in the blanks between words."""
    return " ".join(unicodedata.normalize("NFC", text.lstrip("\ufeff")).split())


def folded(name: str) -> str:
    return tidied(name).casefold()


def find_column(path: Path, key: str, name: str, columns: list[str], advice: str = "") -> int:
    """Return the place of the column with this very name, or else of the one that differs only in letter case."""
    places = [place for place, column in enumerate(columns) if column == name]
    places = places or [place for place, column in enumerate(columns) if folded(column) == folded(name)]
    if len(places) == 1:
        return places[0]
    if places:
        raise UserError(f"{path} has {len(places)} columns called {name} ({key}). Rename all but one.")
    hint = suggest(folded(name), map(folded, columns))
    is_typo = hint.startswith("Did") and len(columns) > 1 and not set(hint) & set(",;\t|")
    hint = hint if is_typo else f"Set {key} to one of them.{advice}"
    raise UserError(f"{path} has no column {name} ({key}); its columns are {_shown(columns)}. {hint}")


def _shown(columns: Iterable[str]) -> str:
    return some((repr(column[:40]) for column in columns), 8)


def too_long(path: Path, place: str, other_cause: str = "") -> UserError:
    return UserError(
        f"{path}: {place} has more than {MOST_CHARACTERS:,} characters{other_cause}. Cut its text into several rows."
    )


def limited(path: Path, number: int, cells: list[Any]) -> list[Any]:
    if sum(len(cell or "") for cell in cells) > MOST_CHARACTERS:
        raise too_long(path, f"row {number}")
    return cells


def report(notes: Notes) -> None:
    for number, text in enumerate(notes.remarks):
        log.info("%s", text, extra={"file_only": number >= _MOST_SHOWN})


def names_in(value: Any) -> tuple[str, ...]:
    """Return the names in a config value, which may be one name, a list of names, or null."""
    if value is None:
        return ()
    return tuple(map(str, value)) if isinstance(value, list) else (str(value),)

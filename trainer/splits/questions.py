"""The texts or rows that command=predict gives to a task that reads them itself, such as a chat model's."""

import functools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.errors import UserError, some
from trainer.formats.cells import Dialect, Notes, folded, report
from trainer.formats.lines import decoded_lines
from trainer.formats.patterns import find_files
from trainer.formats.table import is_table, read_rows
from trainer.splits.record_source import names_in
from trainer.splits.records import in_batches
from trainer.storage.arrays import ArrayWriter, private_arrays
from trainer.text.chat.layouts import KNOWN_COLUMNS
from trainer.text.chat.messages import BadSample


def names_file(text: str) -> bool:
    """Whether input= is a file and not a prompt. One word with a file's extension is, even if it is misspelt."""
    has_extension = is_table(Path(text)) or text.lower().endswith(".txt")
    is_one_word = len(text.split()) == 1 and "://" not in text
    return has_extension and (is_one_word or os.path.isfile(os.path.expanduser(text)))


def cell_of(question: str | Mapping[str, Any], column: Any) -> Any:
    if isinstance(question, Mapping):
        cells, name = {folded(str(key)): cell for key, cell in question.items()}, next(iter(names_in(column)), "")
        if folded(name) not in cells:
            raise LookupError(f"has no column {name}; its columns are {some(question, 8)}. Name one in data.input.")
        question = cells[folded(name)]
    if question in (None, []) or not str(question).strip():
        raise BadSample("it is empty.")
    return question


class Questions:
    """The lines of a text file, or the rows of a table."""

    def __init__(self, wanted: str, settings: Mapping[str, Any]) -> None:
        """`settings` are the config's data keys."""
        dialect = Dialect(settings.get("quote"), settings.get("separator"), KNOWN_COLUMNS, keeps_blank_rows=True)
        self._arrays = private_arrays(functools.partial(_write, find_files("input", wanted), dialect, settings))
        if "rows" not in self._arrays:
            raise UserError(f"input={wanted} has no rows. Check the file.")

    def __len__(self) -> int:
        return len(self._arrays["rows ends"])

    def __getitem__(self, index: int) -> Any:
        return json.loads(self._arrays.ragged("rows").text(index))


def _write(files: list[Path], dialect: Dialect, settings: Mapping[str, Any], writer: ArrayWriter) -> None:
    # The rows of a chat model may have another layout than those that it was trained on.
    wanted = [] if "train_on" in settings else [("data.input", name) for name in names_in(settings.get("input"))]
    notes = Notes()
    for path in files:
        if not is_table(path):
            rows: Iterator[str] = map(json.dumps, _lines(path))
        else:
            rows = (row[-1] for row in read_rows(path, wanted, dialect, notes, whole=True))
        for batch in in_batches(rows, lambda row: [row]):
            writer.add_texts("rows", batch)
    report(notes)


def _lines(path: Path) -> Iterator[str]:
    """A blank line keeps its place, so that row n of the output is line n. Those at the file's end are no lines."""
    blanks = 0
    for line in map(str.strip, decoded_lines(path)):
        if line:
            yield from [*[""] * blanks, line]
        blanks = 0 if line else blanks + 1

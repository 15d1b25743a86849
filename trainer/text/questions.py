"""The texts or rows that command=predict gives to a task that reads them itself, such as a chat model's."""

import functools
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.config.patterns import find_files
from trainer.errors import UserError, some
from trainer.formats.cells import Dialect, Notes, folded, names_in, report
from trainer.formats.lines import decoded_lines
from trainer.formats.table import is_table, read_rows
from trainer.interfaces.data_inputs import BadSample, Row
from trainer.interfaces.source import source_traits
from trainer.splits.records import in_batches
from trainer.storage.arrays import ArrayWriter, private_arrays
from trainer.text.chat.layouts import KNOWN_COLUMNS

_TAKEN = re.compile(r"(input_)*(error|truncated|labels|top_k|(class|value|output)(_\d+)?|probability(_.*)?)")
_OUTPUTS = ("finished", "entities", "vector")  # further columns, which only a task's Predictor makes


def beside_predictions(cells: Mapping[str, Any], taken: Collection[str] = ()) -> Row:
    """A column whose name clashes with a prediction's, or with one that is `taken`, gets the prefix `input_`."""
    row = {}
    for name, value in cells.items():
        clashes = _TAKEN.fullmatch(name) or re.sub("^(input_)*", "", name) in taken
        row[f"input_{name}" if clashes else name] = value
    return row


def names_file(text: str) -> bool:
    """Whether input= is a file and not a prompt. One word with a file's extension is, even if it is misspelt."""
    has_extension = is_table(Path(text)) or text.lower().endswith(".txt")
    is_one_word = len(text.split()) == 1 and "://" not in text
    return has_extension and (is_one_word or os.path.isfile(os.path.expanduser(text)))


def cell_of(question: str | Mapping[str, Any], column: Any) -> Any:
    if isinstance(question, Mapping):
        cells = {folded(str(key)): cell for key, cell in question.items()}
        name = next(iter(names_in(column)), "")
        if folded(name) not in cells:
            raise LookupError(f"has no column {name}; its columns are {some(question, 8)}. Name one in data.input.")
        question = cells[folded(name)]
    if question in (None, []) or not str(question).strip():
        raise BadSample("it is empty.")
    return question


class Questions:
    """Texts, conversations or rows, as `trainer.interfaces.data_inputs.RawInputs`."""

    def __init__(self, items: "Sequence[Any] | QuestionFiles") -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def question(self, index: int) -> tuple[Any, Row]:
        question = self._items[index]
        if isinstance(question, list) and question and isinstance(question[0], Mapping):
            question = {"messages": question}
        if isinstance(question, Mapping):
            return question, beside_predictions(question, _OUTPUTS)
        return question, {"input": question}


class QuestionFiles:
    """The lines of text files, or the rows of tables. They are kept on the disk."""

    def __init__(self, wanted: str, settings: Mapping[str, Any]) -> None:
        """`settings` are the config's data keys."""
        dialect = Dialect(settings.get("quote"), settings.get("separator"), KNOWN_COLUMNS, keeps_blank_rows=True)
        # The rows of a chat model may have another layout than those that it was trained on.
        columns = () if source_traits(settings).gives_chats else names_in(settings.get("input"))
        self._arrays = private_arrays(functools.partial(_write, find_files("input", wanted), dialect, columns))
        if "rows" not in self._arrays:
            raise UserError(f"input={wanted} has no rows. Check the file.")

    def __len__(self) -> int:
        return len(self._arrays["rows ends"])

    def __getitem__(self, index: int) -> Any:
        return json.loads(self._arrays.ragged("rows").text(index))


def _write(files: list[Path], dialect: Dialect, columns: Sequence[str], writer: ArrayWriter) -> None:
    wanted = [("data.input", name) for name in columns]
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
        if not line:
            blanks += 1
            continue
        yield from itertools.repeat("", blanks)
        yield line
        blanks = 0

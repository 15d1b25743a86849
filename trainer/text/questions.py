"""The texts or rows that command=predict gives to a task that reads them itself, such as a chat model's."""

import functools
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import UserError, some
from trainer.formats.cells import Dialect, Notes, folded, names_in, report
from trainer.formats.data_sets import input_files, names_data_set
from trainer.formats.lines import decoded_lines
from trainer.formats.media import without_contents
from trainer.formats.table import is_table, read_rows
from trainer.interfaces.data_inputs import BadSample, Row
from trainer.interfaces.source import source_traits
from trainer.splits.records import in_batches
from trainer.storage.arrays import ArrayWriter, private_arrays
from trainer.storage.files import unpacked_name
from trainer.text.chat.layouts import KNOWN_COLUMNS

_TAKEN = re.compile(r"(input_)*(error|truncated|labels|top_k|(class|value|output)(_\d+)?|probability(_.*)?)")
_OUTPUTS = ("finished", "entities", "vector")  # further columns, which only a task's Predictor makes


def beside_predictions(cells: Mapping[str, Any], taken: Collection[str] = ()) -> Row:
    """A column whose name clashes with a prediction's, or with one that is `taken`, gets the prefix `input_`."""
    row = {}
    for name, value in cells.items():
        clashes = _TAKEN.fullmatch(name) or re.sub("^(input_)*", "", name) in taken
        row[f"input_{name}" if clashes else name] = without_contents(value)
    return row


def names_file(text: str) -> bool:
    """Whether input= is a file and not a prompt. One word with a file's extension is, even if it is misspelt."""
    if len(text) < 4096 and names_data_set(text):
        return True
    has_extension = is_table(Path(text)) or unpacked_name(Path(text)).endswith(".txt")
    is_one_word = len(text.split()) == 1 and "://" not in text
    return has_extension and (is_one_word or os.path.isfile(os.path.expanduser(text)))


class _FileRow(dict[str, Any]):
    folder: Path


def folder_of(question: Any) -> Path:
    """Return where the relative paths in a question start from."""
    return question.folder if isinstance(question, _FileRow) else Path()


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

    def __init__(self, items: "Sequence[Any] | QuestionFiles", column: str = "input") -> None:
        """An item that is no row is repeated in the output's `column`."""
        self._items = items
        self._column = column

    def __len__(self) -> int:
        return len(self._items)

    def question(self, index: int) -> tuple[Any, Row]:
        question = self._items[index]
        if isinstance(question, list) and question and isinstance(question[0], Mapping):
            question = {"messages": question}
        if isinstance(question, Mapping):
            return question, beside_predictions(question, _OUTPUTS)
        return question, {self._column: question}


class QuestionFiles:
    """The lines of text files, or the rows of tables. They are kept on the disk."""

    def __init__(self, wanted: str, settings: Mapping[str, Any]) -> None:
        """`settings` are the config's data keys."""
        dialect = Dialect(settings.get("quote"), settings.get("separator"), KNOWN_COLUMNS, keeps_blank_rows=True)
        # The rows of a chat model may have another layout than those that it was trained on.
        columns = () if source_traits(settings).gives_chats else names_in(settings.get("input"))
        files = input_files(wanted, settings)
        self._folders = [Path(settings.get("root") or folder) for folder in files.values()]
        self._arrays = private_arrays(functools.partial(_write, list(files), dialect, columns))
        if "rows" not in self._arrays:
            raise UserError(f"input={wanted} has no rows. Check the file.")

    def __len__(self) -> int:
        return len(self._arrays["rows ends"])

    def __getitem__(self, index: int) -> Any:
        question = json.loads(self._arrays.ragged("rows").text(index))
        if isinstance(question, dict):
            question = _FileRow(question)
            question.folder = self._folders[self._arrays["files"][index]]
        return question


def _write(files: list[Path], dialect: Dialect, columns: Sequence[str], writer: ArrayWriter) -> None:
    wanted = [("data.input", name) for name in columns]
    notes = Notes()
    for number, path in enumerate(files):
        if not is_table(path):
            rows: Iterator[str] = map(json.dumps, _lines(path))
        else:
            rows = (row[-1] for row in read_rows(path, wanted, dialect, notes, whole=True))
        for batch in in_batches(rows, lambda row: [row]):
            writer.add_texts("rows", batch)
            writer.add("files", [number] * len(batch), np.int32)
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

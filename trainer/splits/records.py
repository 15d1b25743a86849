"""The usable samples of tables or shards, with their targets parsed, as memory-mapped arrays."""

import hashlib
import itertools
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.errors import UserError
from trainer.formats.cells import Nested, Notes, tidied
from trainer.formats.media import Embedded, File, FileBytes
from trainer.interfaces.split import KeyedSplit
from trainer.protocols import DataInfo
from trainer.splits.selection import Samples, Selection, match_labels, parts_of_rows
from trainer.storage.arrays import ArrayWriter, MappedArrays, Ragged

_ROWS_AT_ONCE = 4096
_CHARACTERS_AT_ONCE = 1 << 22
_MARKS = ("0", "1", "0.0", "1.0", "false", "true")
_LIKE_A_LIST = re.compile(r"""\[\s*(\{\s*["']|\d+[, ] *\d+[, ] *\d+)""")
_MOST_LISTED = 1000
_COMPARED_CHARACTERS = 100_000
_OPENING_QUESTIONS = 4

INDEX_LAYOUT = 2  # raise it when `write_records` writes other arrays, so that cached ones are made anew


class Record(NamedTuple):
    """One row of a table or one sample of a shard, as it is scanned."""

    name: str  # for messages
    place: tuple[int, int, int]  # its file's number, then its row in a table or its start and stop in a shard
    texts: Sequence[str | None]
    targets: Sequence[str | None]
    identity: Sequence[Any]  # what the hold-out knows it by: its texts, or its name and size
    lacks: str | None = None  # why it cannot be used, apart from empty cells
    # What it asks, such as a chat's questions in order. Records that ask the same stay on one side of the hold-out.
    questions: Sequence[Any] | None = None
    content: Any = None  # what tells its copies from other records, if that is not `identity`
    files: Sequence[File] = ()  # its images or its clip
    media: Sequence[int] = ()  # their numbers in the index, which take their place once they are stored


@dataclass(frozen=True)
class Columns:
    """Which cells of a record are its input and its target, and how the target is read."""

    texts: tuple[str, ...]
    targets: tuple[str, ...]
    kind: str  # of the target: class, labels, number or text
    separator: str  # between the labels in one cell
    skips_unlabelled: bool = False  # an empty cell of labels is a gap in the data, and not a row with no label


@dataclass
class Records:
    """The index of one split's files. `write_records` makes its arrays."""

    files: list[Path]
    columns: Columns
    arrays: MappedArrays
    version: Any  # changes when the files do

    def __len__(self) -> int:
        return len(self.keys) if "keys" in self.arrays else 0

    @property
    def keys(self) -> np.ndarray:
        """Two hashes for each record: of its input, and of its input and target."""
        return self.arrays["keys"].reshape(-1, 2)

    @property
    def gists(self) -> np.ndarray:
        """A hash of each record's input that is the same for copies with other blanks or in another letter case."""
        return self.arrays["gists"]

    @property
    def questions(self) -> np.ndarray | None:
        """Such hashes for each record: of its first question, of its first two and so on, and last of all of them."""
        return self.arrays["questions"].reshape(len(self), -1) if "questions" in self.arrays else None

    @property
    def label_names(self) -> list[str]:
        """The label that each number in the array `labels` stands for."""
        return self.arrays.facts["names"]

    def place(self, row: int) -> tuple[Path, int, int]:
        file, start, stop = self.arrays["places"][3 * row : 3 * row + 3].tolist()
        return self.files[file], start, stop

    def texts(self, row: int) -> list[str]:
        return [self.arrays.ragged(f"text {number}").text(row) for number in range(len(self.columns.texts))]

    def cells(self, row: int) -> dict[str, Any]:
        cells: dict[str, Any] = dict(zip(self.columns.texts, self.texts(row), strict=True))
        targets = self.columns.targets
        if "numbers" in self.arrays:
            numbers = self.arrays["numbers"].reshape(len(self), -1)[row]
            cells |= zip(targets, map(float, numbers.astype(str)), strict=True)  # or 0.8 would be 0.800000011
        elif "completions" in self.arrays:
            cells[targets[0]] = self.arrays.ragged("completions").text(row)
        elif "labels" in self.arrays:
            labels = [self.label_names[label] for label in self.arrays.ragged("labels")[row]]
            cells[targets[0] if len(targets) == 1 else "labels"] = labels[0] if self.columns.kind == "class" else labels
        return cells

    @property
    def has_media(self) -> bool:
        return "media" in self.arrays

    def media(self, row: int) -> list[File]:
        """Return the row's images or its clip."""
        files: list[File] = []
        for number in self._media_numbers(row):
            path = self.arrays.ragged("media paths").text(number)
            name = row_name(*self.place(row)[:2])
            files.append(path or FileBytes(name, self.arrays.ragged("media")[number].tobytes()))
        return files

    def media_sizes(self, row: int) -> list[tuple[int, int]]:
        """Return each image's width and height, or the clip's frames and their rate."""
        return [tuple(self.arrays["media sizes"][2 * n : 2 * n + 2].tolist()) for n in self._media_numbers(row)]

    def _media_numbers(self, row: int) -> list[int]:
        return self.arrays.ragged("media numbers")[row].tolist() if self.has_media else []

    def listed_classes(self) -> list[str]:
        """Return the classes of the target's column in their order, if the file lists them."""
        targets = self.columns.targets
        return self.arrays.facts["notes"].get("classes", {}).get(targets[0], []) if len(targets) == 1 else []

    def targets(self, info: DataInfo) -> Any:
        """Return every record's target in the model's terms, or None if there is none or it is text."""
        if "numbers" in self.arrays:
            return self.arrays["numbers"].reshape(len(self), -1)
        if "labels" not in self.arrays:
            return None
        labels = match_labels(self.label_names, info, self.files[0])[self.arrays["labels"]]
        if self.columns.kind == "class":
            return labels
        return _MultiHot(Ragged(labels, self.arrays["labels ends"]), len(info.classes or []))


class RecordSamples(Samples, KeyedSplit):
    """Samples that are made of records, and are known by those records' hashes."""

    def __init__(self, rows: Selection, records: Records, owners: np.ndarray | None = None) -> None:
        """If a record may give several samples or none, `owners` has each sample's record, in ascending order."""
        super().__init__(rows if owners is None else parts_of_rows(rows, owners))
        self._records = records
        self._record_of = owners

    def sample_keys(self, indices: np.ndarray) -> np.ndarray:
        rows = self.selection.rows[indices]
        if self._record_of is not None:
            rows = self._record_of[rows]
        return self._records.keys[rows, 1]


@dataclass
class _MultiHot:
    """Gives a 0 or a 1 for each class, only for the rows that are asked for."""

    labels: Ragged
    class_count: int

    def __getitem__(self, rows: Any) -> np.ndarray:
        marks = np.zeros((*np.shape(rows), self.class_count), np.float32)
        for place, row in np.ndenumerate(rows):
            marks[place][self.labels[row]] = 1
        return marks


def write_records(records: Iterable[Record], columns: Columns, writer: ArrayWriter, notes: Notes) -> None:
    numbers: defaultdict[str, int] = defaultdict(lambda: len(numbers))
    if columns.kind == "labels" and len(columns.targets) > 1:
        numbers.update({name: number for number, name in enumerate(columns.targets)})
    label_counts: set[int] = set()
    for batch in in_batches(_usable(records, columns, writer.facts), lambda r: [*r.texts, *r.targets]):
        writer.add("places", [record.place for record in batch], np.int64)
        writer.add("keys", [(hash_of(r.identity), hash_of([*r.identity, None, *r.targets])) for r in batch], np.int64)
        writer.add("gists", [hash_of(_gist([record.content or record.identity])) for record in batch], np.int64)
        writer.add_rows("media numbers", [record.media for record in batch], np.int64)
        if batch[0].questions is not None:
            writer.add("questions", [_question_hashes(record.questions or ()) for record in batch], np.int64)
        for number in range(len(columns.texts)):
            writer.add_texts(f"text {number}", (str(record.texts[number]) for record in batch))
        if not columns.targets:
            continue
        if columns.kind == "text":
            writer.add_texts("completions", (str(record.targets[0]) for record in batch))
        elif columns.kind == "number":
            writer.add("numbers", [_numbers(record, columns) for record in batch], np.float32)
        else:
            labels = [_labels(record, columns) for record in batch]
            label_counts.update(map(len, labels))
            writer.add_rows("labels", [[numbers[name] for name in row] for row in labels], np.int32)
    writer.facts.update(names=list(numbers), notes=asdict(notes))
    if columns.kind == "labels" and max(label_counts, default=0) < 2:
        _refuse_other_separator(numbers, columns)
    elif columns.kind == "labels" and len(columns.targets) == len(label_counts) == 1:
        _refuse_marks(numbers, columns)


def in_batches(rows: Iterable[Any], cells_of: Callable[[Any], Iterable[Any]]) -> Iterator[list[Any]]:
    """Yield lists of rows that take little memory, even if the texts are long."""
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum(len(cell or "") for cell in cells_of(row))
        if len(batch) == _ROWS_AT_ONCE or size > _CHARACTERS_AT_ONCE:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def row_name(path: Path, row: int) -> str:
    return f"{path.name}, row {row}"


def refuse_nested(place: str, name: str, cell: str | None) -> None:
    if isinstance(cell, Embedded):
        raise UserError(f"{place}: its {name} is a file, such as an image, and this job takes text there.")
    if isinstance(cell, Nested):
        remedy = "Make it text: render chats with the tokenizer's apply_chat_template, and for tokens use data=custom."
        if cell.startswith('{"0":'):
            remedy = 'Save the table row by row, as pandas does with orient="records", lines=True.'
        elif not _LIKE_A_LIST.match(cell):
            remedy = "Make it text or a number. A list of labels needs task=multilabel."
        kind = "a list" if cell.startswith("[") else "an object"
        raise UserError(f"{place}: its {name} is {kind} ({cell[:40]}). {remedy}")


def _usable(records: Iterable[Record], columns: Columns, facts: dict[str, Any]) -> Iterator[Record]:
    facts.update(skipped=0, reasons=[], lists=0)
    names = (*columns.texts, *columns.targets)
    may_lack_labels = columns.kind == "labels" and len(columns.targets) == 1 and not columns.skips_unlabelled
    for record in records:
        problem = record.lacks
        if may_lack_labels and not (record.targets[0] or "").strip():
            record = record._replace(targets=["[]"])
        facts["lists"] += bool(record.texts and _LIKE_A_LIST.match(record.texts[0] or ""))
        for place, (name, cell) in enumerate(zip(names, (*record.texts, *record.targets), strict=True)):
            takes_list = columns.kind == "labels" and place >= len(columns.texts) and (cell or "").startswith("[")
            if not takes_list:
                refuse_nested(record.name, name, cell)
            if not problem and (not cell or cell.isspace()):
                problem = f"its {name} is empty"
        if not problem:
            yield record
            continue
        facts["skipped"] += 1
        if facts["skipped"] <= _MOST_LISTED:
            facts["reasons"].append(f"{record.name}: {problem}")


def hash_of(values: Sequence[Any]) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(list(values)).encode(), digest_size=8).digest(), "little", signed=True)


def _gist(value: Any) -> Any:
    """Return the value with each text in one Unicode form and letter case, and with single blanks."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value[: 2 * _COMPARED_CHARACTERS])
        return " ".join(text.casefold().split())[:_COMPARED_CHARACTERS]
    if isinstance(value, dict):
        return {key: _gist(item) for key, item in value.items()}
    return [_gist(item) for item in value] if isinstance(value, list | tuple) else value


def _question_hashes(questions: Sequence[Any]) -> list[int]:
    gists = _gist(questions)
    openings = [hash_of(gists[:count]) for count in range(1, _OPENING_QUESTIONS + 1)]
    return [*openings, hash_of(gists)]


def _numbers(record: Record, columns: Columns) -> list[float]:
    values = []
    for name, cell in zip(columns.targets, record.targets, strict=True):
        value = math.nan
        with suppress(ValueError):
            value = float(str(cell))
        if not abs(value) < 3e38:
            raise UserError(
                f"{record.name}: its {name} is {str(cell)[:40]!r}, and not a finite number. Write numbers as 1234.5, "
                "or leave the cell empty to skip the row."
            )
        values.append(value)
    return values


def _labels(record: Record, columns: Columns) -> list[str]:
    cells = [str(cell).strip() for cell in record.targets]
    if columns.kind == "class":
        return list(map(tidied, cells))
    if len(cells) > 1:
        return [name for name, cell in zip(columns.targets, cells, strict=True) if _is_marked(record, name, cell)]
    names = cells[0].split(columns.separator)
    if cells[0].startswith("[") and cells[0].endswith("]"):
        try:
            names = json.loads(cells[0], parse_int=str, parse_float=str)
        except ValueError:
            raise UserError(
                f"{record.name}: its {columns.targets[0]} is {cells[0][:40]}, which is not a JSON list. "
                f'Write ["a", "b"] or a{columns.separator}b.'
            ) from None
        if not all(isinstance(name, str | bool) for name in names):
            raise UserError(f"{record.name}: its {columns.targets[0]} is {cells[0][:40]}. List only names or numbers.")
    labels = (tidied(str(name)) for name in names)
    return [label for label in labels if label]


def _is_marked(record: Record, name: str, cell: str) -> bool:
    if cell.lower() not in _MARKS:
        raise UserError(f"{record.name}: its {name} is {cell[:40]!r}. With a column for each label, write 0 or 1.")
    return cell.lower() in ("1", "1.0", "true")


def _refuse_marks(names: Iterable[str], columns: Columns) -> None:
    if all(name.lower() in _MARKS for name in names):
        raise UserError(
            f"the cells of {columns.targets[0]} have a 0 or a 1 for each label, and would be read as the labels 0 and "
            "1. List each row's labels, or give each label a column and name them all in data.target."
        )


def _refuse_other_separator(names: Iterable[str], columns: Columns) -> None:
    known = set(names)
    for name, other in itertools.product(names, ",|; "):
        parts = [part.strip() for part in name.split(other)]
        if len(parts) > 1 and other != columns.separator and (other != " " or not known.isdisjoint(parts)):
            raise UserError(
                f"no cell of {columns.targets[0]} has labels separated by {columns.separator!r}, and one holds "
                f"{name!r}. If those are several, set data.label_separator=\"'{other}'\"."
            )

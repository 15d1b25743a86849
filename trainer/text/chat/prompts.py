"""The prompts that a model answers in training or in validation, with what a reward function may know of them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.errors import some
from trainer.formats.cells import folded
from trainer.interfaces.data_inputs import BadSample
from trainer.text.chat.layouts import (
    CONVERSATIONS,
    QUESTIONS,
    Example,
    Row,
    answer_in,
    chat_of,
    check_columns,
    is_chat,
    question_in,
    scored_turns,
)

# The first of these columns that is filled holds the expected answer. The last is verl's.
_EXPECTED: tuple[str, ...] = (
    "expected",
    "answer",
    "solution",
    "ground_truth",
    "reference",
    "output",
    "response",
    "completion",
)
_EXPECTED += ("target", "reward_model")


class Question(NamedTuple):
    """A prompt with its row. It keeps JSON, so that each reward function gets values of its own."""

    name: str  # the file and the row
    tokens: np.ndarray
    example_json: str  # a prompt as `prompt_of` returns it
    cells_json: str

    @property
    def example(self) -> Example:
        return json.loads(self.example_json)

    @property
    def cells(self) -> dict[str, Any]:
        return json.loads(self.cells_json)


def read_prompt(row: Row, inputs: Sequence[str], target: str | None) -> Example:
    """Return a conversation or a text that the model is to go on from, with the `expected` answer or None."""
    check_columns(row, inputs, target)
    known = ("prompt", *CONVERSATIONS, *QUESTIONS)
    name = folded(inputs[0]) if inputs else row.filled(*known) or row.has(*known)
    if name is None:
        raise BadSample(f"its columns ({some(row.cells, 8)}) have no prompt. Name that column in data.input.")
    expected: str | list[str] | None = None
    is_list = is_chat(row.cells[name])
    if name == "prompt" and not (inputs or is_list or row.has("system", "system_prompt", "history")):
        example: Example = {"prompt": row.text(name)}
    else:
        stands_alone = is_list or name in ("prompt", *CONVERSATIONS)  # a question is joined with its context
        messages = question_in(row, inputs or ([name] if stands_alone else ()))
        if messages and messages[-1]["role"] == "assistant":
            if name == "prompt":
                raise BadSample("its prompt ends with an answer, and the model cannot go on within one. Remove it.")
            expected = messages.pop()["content"]
        example = chat_of(row, messages)
    if column := target or (expected is None and row.filled(*_EXPECTED)):
        expected = _expected_in(row, column, is_named=bool(target))
    return {**example, "expected": expected}


def _expected_in(row: Row, column: str, is_named: bool) -> str | list[str] | None:
    """A list of texts or numbers holds answers that are all right."""
    cell = row.cells[folded(column)]
    if isinstance(cell, Mapping) and "ground_truth" in cell:
        cell = cell["ground_truth"]
    if not is_chat(cell):
        row.take(column)
        return _as_text(cell)
    if isinstance(cell, list) and not any(isinstance(each, list | Mapping) for each in cell):
        return list(filter(None, map(_as_text, cell))) or None
    try:
        return answer_in(row, column)[-1]["content"]
    except BadSample:
        if is_named:
            raise
        return None  # only the user's function understands it


def _as_text(cell: Any) -> str | None:
    if cell is None or cell != cell:
        return None
    # pandas makes a column of whole numbers one of floats if it has a gap.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) or None


def prompt_of(example: Example, train_on: str) -> Example | None:
    """Return what comes before the example's last answer, with that answer as `expected`. A bare text has none."""
    example = example.get("chosen", example)
    if "expected" in example:
        return example
    if "completion" in example:
        return {"prompt": example["prompt"], "expected": example["completion"]}
    if "messages" not in example:
        return None
    last = scored_turns(example, train_on)[-1]
    messages = example["messages"]
    return {**example, "messages": messages[:last], "expected": messages[last]["content"]} if last else None

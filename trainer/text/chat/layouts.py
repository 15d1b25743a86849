"""Recognises the layout of a row by its columns, and turns it into an example.

An example is a dict of plain values, of one of these forms:
  messages, first, options      a conversation; the assistant's turns from the message `first` on may be scored
  prompt, completion            two texts, to which no template is applied
  text                          one text, all of which is scored
  input_ids, labels             tokens
  chosen, rejected              two examples of the first or the second form
A conversation may have images: see images.py.
A conversation or a `prompt` with the key `expected` is one that the model itself is to answer. See prompts.py.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from trainer.errors import some
from trainer.formats.cells import folded
from trainer.interfaces.data_inputs import BadSample
from trainer.interfaces.split import LOSS_MASKS
from trainer.protocols import IGNORED_LABEL
from trainer.text.chat.messages import (
    REASONING_KEYS,
    Message,
    is_marked_off,
    parsed,
    read_messages,
    read_tools,
    reasoning_in,
    truth_of,
)
from trainer.text.tokenizer import shared_length

Example = dict[str, Any]

CONVERSATIONS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "question", "query", "prompt", "input")
_CONTEXTS = ("input", "context")
_ANSWERS = ("output", "response", "answer", "completion")
_ROUND = ("user", "assistant")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_VERDICTS = ("label", "kto_tag", "desirable", "train", "trainable")  # false says that the row is not to be learned
_WEIGHTS = ("weight", "weights", "sample_weight", "loss_weight")
OR_IGNORE = "or set data.ignore_extras=true to go without that column."
KNOWN_COLUMNS = (*CONVERSATIONS, *QUESTIONS, *_CONTEXTS, *_ANSWERS, "chosen", "rejected", "text", "input_ids")


class Row:
    """Finds cells by their column's name in any letter case, and notes which columns were read."""

    def __init__(self, cells: Any) -> None:
        if not isinstance(cells, Mapping):
            raise BadSample(f"it is a {type(cells).__name__}, and must be a dict with a key such as messages.")
        self.as_given = {str(name): _plain(cell) for name, cell in cells.items()}
        self.cells = {folded(name): cell for name, cell in self.as_given.items()}
        self.read: set[str] = set()
        if _are_rounds(self.cells.get("texts")) and not self.filled(*CONVERSATIONS):
            rounds = self.cells.pop("texts")
            self.cells["messages"] = [{"role": role, "content": each[role]} for each in rounds for role in _ROUND]

    def has(self, *names: str) -> str | None:
        """Return the first of these columns that the row has and that is not yet read, preferring a filled one."""
        present = [name for name in names if name in self.cells and name not in self.read]
        return next((name for name in present if self.cells[name] is not None), next(iter(present), None))

    def filled(self, *names: str) -> str | None:
        return next((name for name in names if self.cells.get(name) is not None and name not in self.read), None)

    def take(self, name: str | None) -> Any:
        name = folded(name or "")
        self.read.add(name)
        return self.cells.get(name)

    def text(self, name: str | None) -> str:
        if isinstance(value := self.take(name), list | Mapping):
            raise BadSample(f"its {name} is {str(value)[:40]}, and must be text.")
        return "" if value is None or value != value else str(value)

    def unread(self) -> list[str]:
        return [name for name, cell in self.cells.items() if name not in self.read and _is_filled(cell)]


def _are_rounds(cell: Any) -> bool:
    """Whether the cell lists questions with their answers, as The Cauldron and FineVision do."""
    if not isinstance(cell, list) or not cell:
        return False
    return all(isinstance(each, Mapping) and each.keys() >= set(_ROUND) for each in cell)


def _is_filled(cell: Any) -> bool:
    return cell is not None and not (isinstance(cell, str | list) and not cell)


def _plain(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell


def is_chat(value: Any) -> bool:
    starts = ('[{"role"', '[{"content"', '[{"from"')
    return isinstance(value, list | Mapping) or (
        isinstance(value, str) and value[:40].replace(" ", "").replace("'", '"').startswith(starts)
    )


def use_extras(row: Row, example: Example, has_named_columns: bool) -> None:
    """Add to the example, or refuse, what the columns beside its layout say about how to learn it."""
    _refuse_marked_row(row)
    if has_named_columns:
        return
    if "messages" in example:
        _add_reasoning(row, example["messages"])
    elif "completion" in example and (name := row.filled(*REASONING_KEYS)):
        raise BadSample(f"its {name} would be left out. Put it into the completion, {OR_IGNORE}")


def _refuse_marked_row(row: Row) -> None:
    for name in row.unread():
        cell = row.cells[name]
        is_false = str(cell).strip().lower() == "false" if name == "label" else truth_of(cell) == 0
        if (name in _VERDICTS and is_false) or (name == "masked" and truth_of(cell)):
            raise BadSample(
                f"its {name} is {cell}, so it is not to be learned. Keep only the rows to learn from, or make pairs "
                "for experiment=dpo."
            )
        if name in _WEIGHTS and truth_of(cell) != 1:
            raise BadSample(f"its {name} is {str(cell)[:40]}, and all rows count alike. Remove it, {OR_IGNORE}")
        if name in LOSS_MASKS:
            raise BadSample(f"it has a {name} and no input_ids. Give each message that is not to be learned weight: 0.")


def _add_reasoning(row: Row, messages: list[Message]) -> None:
    """A column of reasoning belongs to the last answer."""
    name = next((name for name in (*REASONING_KEYS, "reasoning_details") if name in row.unread()), None)
    answer = next((message for message in reversed(messages) if message["role"] == "assistant"), None)
    if name is None or answer is None or isinstance(row.cells[name], bool) or truth_of(row.cells[name]) is not None:
        return
    text = reasoning_in(row.take(name)) if name == "reasoning_details" else row.text(name)
    if text.strip() not in answer["content"] and not any(map(answer.get, REASONING_KEYS)):
        answer["reasoning_content"] = text


def check_columns(row: Row, inputs: Sequence[str], target: str | None) -> None:
    if media := next((name for name in _MEDIA if name in row.unread()), None):
        raise BadSample(f"it has {media}, which this task cannot take. Remove that column.")
    if missing := [name for name in (*inputs, *filter(None, [target])) if folded(name) not in row.cells]:
        raise BadSample(f"it has no column {missing[0]}. Its columns are {some(row.cells, 8)}.")


def read_example(row: Row, inputs: Sequence[str], target: str | None, wants_pairs: bool) -> Example:
    """`inputs` and `target` are the columns that the user has named, if any."""
    check_columns(row, inputs, target)
    if wants_pairs:
        return _pair(row, inputs)
    if target:
        return _answered(row, question_in(row, inputs), target)
    if inputs:
        has_messages = is_chat(row.cells[folded(inputs[0])])
        return chat_of(row, question_in(row, inputs)) if has_messages else {"text": "\n\n".join(map(row.text, inputs))}
    if row.filled("input_ids"):
        return _tokens(row)
    if name := row.filled(*CONVERSATIONS):
        return chat_of(row, read_messages(name, row.take(name)))
    if row.filled("chosen", "rejected"):
        raise BadSample("it is a preference pair. Use experiment=dpo, or name the columns to learn from in data.input.")
    if row.has("prompt") and row.has("completion") and row.filled("prompt", "completion"):
        if not any(is_chat(row.cells[name]) for name in ("prompt", "completion")):
            return {"prompt": row.text("prompt"), "completion": row.text("completion")}
        return _answered(row, question_in(row, ["prompt"]), "completion")
    if row.has(*QUESTIONS) and row.has(*_ANSWERS) and row.filled(*QUESTIONS, *_ANSWERS):
        return _answered(row, question_in(row, ()), row.has(*_ANSWERS))
    if row.has("text"):
        return {"text": row.text("text")}
    if name := row.has(*CONVERSATIONS):
        raise BadSample(f"it has {some(row.unread()) or 'only empty cells'}, and no {name}.")
    raise BadSample(
        f"its columns ({some(row.cells, 8)}) are no known layout, such as messages, or prompt and completion. "
        "Name the question's column in data.input and the answer's in data.target."
    )


def read_question(row: Row, inputs: Sequence[str], as_chat: bool, may_be_empty: bool = False) -> Example:
    """Return the row's conversation without its last answer, or its text under `prompt`."""
    texts = () if may_be_empty else ("text",)  # beside an image, that is its caption
    name = row.filled(*map(folded, inputs), *CONVERSATIONS, *QUESTIONS, *texts) or row.has(*QUESTIONS, *texts)
    if name is None and not (may_be_empty or row.has(*map(folded, inputs), *CONVERSATIONS)):
        raise LookupError(f"has no column of prompts; its columns are {some(row.cells, 8)}. Name it in data.input.")
    if not as_chat:
        return {"prompt": row.text(name)}
    if name in list(map(folded, inputs)):
        messages = question_in(row, inputs)
    elif name in QUESTIONS:
        messages = question_in(row, ())
    else:
        messages = question_in(row, [name or ""])
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return chat_of(row, messages)


def question_in(row: Row, named: Sequence[str]) -> list[Message]:
    """Return the messages before the answer. Alpaca's instruction and input become one, after its history."""
    names = named or [name for name in dict.fromkeys([row.has(*QUESTIONS), row.filled(*_CONTEXTS)]) if name]
    if names and (is_chat(row.cells.get(folded(names[0]))) or folded(names[0]) in CONVERSATIONS):
        if others := [name for name in named[1:] if row.cells.get(folded(name))]:
            raise BadSample(f"its {names[0]} has messages, so its {others[0]} cannot be added. Put it into a message.")
        return read_messages(names[0], row.take(names[0]) or [])
    history = parsed("history", row.take("history") or [])
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise BadSample("its history must be a list of pairs, each a question and its answer.")
    earlier = [
        {"role": role, "content": text}
        for turn in history
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    question = "\n\n".join(text for text in map(row.text, names) if text.strip())
    messages = read_messages("history", earlier)
    if question:
        messages.append({"role": "user", "content": question})
    return messages


def answer_in(row: Row, name: str | None) -> list[Message]:
    if is_chat(value := row.cells.get(folded(name or ""))):
        if not re.search(r"""(?i)['"](role|from)['"]""", str(value)) and value != []:
            raise BadSample(f"its {name} is {str(value)[:40]}, which is no message. Write it as text.")
        return read_messages(str(name), row.take(name))
    return [{"role": "assistant", "content": row.text(name)}]


def _answered(row: Row, question: list[Message], target: str | None) -> Example:
    has_history = bool(row.cells.get("history"))
    return chat_of(row, question + answer_in(row, target), 0 if has_history else len(question))


def chat_of(row: Row, messages: list[Message], first: int = 0) -> Example:
    """Add the row's system prompt, its tools and its arguments for the template."""
    system = row.text("system_prompt" if row.cells.get("system_prompt") else "system")
    if system.strip() and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
        first = first + 1
    elif system.strip() and messages and messages[0]["content"] != system:
        raise BadSample("it has one system prompt in a column and another in its messages. Keep one.")
    options = parsed("chat_template_kwargs", row.take("chat_template_kwargs") or {})
    if not isinstance(options, Mapping):
        raise BadSample("its chat_template_kwargs is not an object.")
    tools = read_tools(row.take("tools") or row.take("functions") or [])
    return {"messages": messages, "first": first, "options": {**options, **({"tools": tools} if tools else {})}}


def _pair(row: Row, inputs: Sequence[str]) -> Example:
    if not (row.has("chosen") and row.has("rejected")):
        raise BadSample(f"its columns are {some(row.cells, 8)}, and a preference pair needs chosen and rejected.")
    sides = ("chosen", "rejected")
    name = row.filled(*QUESTIONS) or row.filled(*CONVERSATIONS)
    has_messages = any(is_chat(row.cells.get(each)) for each in (name, *sides) if each)
    if not (has_messages or inputs or name not in ("prompt", None) or row.cells.get("system")):
        texts = [row.text(side) for side in sides]
        prompt = row.text(name) if name else texts[0][: shared_length(*texts)].removesuffix(" ")
        cut = 0 if name else len(prompt)
        pair: Example = {}
        for side, text in zip(sides, texts, strict=True):
            pair[side] = {"prompt": prompt, "completion": text[cut:]}
            if not name and text.strip() and not text[cut:].strip():
                pair[side]["stops"] = True  # it ends where the other goes on, so its end token is its answer
        return pair
    chosen, rejected = (answer_in(row, side) for side in sides)
    if chosen and chosen[0]["role"] != "assistant":  # each side is a whole conversation, whatever else the row has
        row.read.update((*QUESTIONS, *CONVERSATIONS))
        question = []
        first = min(shared_length(chosen, rejected), len(chosen) - 1, max(len(rejected) - 1, 0))
        if chosen[first]["role"] != "assistant" and chosen != rejected:
            raise BadSample(f"its chosen and rejected first differ in message {first + 1}, which is not an answer.")
    else:
        question = question_in(row, inputs or ([name] if name in CONVERSATIONS else ()))
        first = len(question)
    return {side: chat_of(row, question + each, first) for side, each in zip(sides, (chosen, rejected), strict=True)}


def margin_of(row: Row) -> float:
    """Return by how much a reward model is to prefer the pair's chosen answer."""
    text = row.text("margin").strip() or "0"
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise BadSample(f"its margin is {text[:40]!r}, and not a finite number.")


def _tokens(row: Row) -> Example:
    lists = {}
    for name in filter(row.filled, ("input_ids", "labels", "attention_mask", *LOSS_MASKS)):
        values = lists[name] = parsed(name, row.take(name))
        if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
            raise BadSample(f"its {name} is not a list of whole numbers.")
        if len(values) != len(lists["input_ids"]):
            raise BadSample(f"it has {len(lists['input_ids'])} input_ids and {len(values)} {name}.")
    if packed := row.filled("position_ids", "seq_lengths"):
        raise BadSample(f"it has {packed}, so it may hold several texts. Give each text a row: the run packs them.")
    tokens = lists["input_ids"]
    labels = lists.get("labels", lists["input_ids"])
    for mask in filter(None, map(lists.get, LOSS_MASKS)):
        labels = [label if is_scored else IGNORED_LABEL for label, is_scored in zip(labels, mask, strict=True)]
    kept = [place for place, is_real in enumerate(lists.get("attention_mask", [1] * len(tokens))) if is_real]
    return {"input_ids": [tokens[place] for place in kept], "labels": [labels[place] for place in kept]}


def scored_turns(chat: Example, train_on: str) -> list[int]:
    turns = [n for n, message in enumerate(chat["messages"]) if message["role"] == "assistant" and n >= chat["first"]]
    return [n for n in turns[-1 if train_on == "last" else 0 :] if not is_marked_off(chat["messages"][n])]


def lack_of(example: Example, train_on: str) -> str | None:
    """Say why there is nothing to learn from the example, or return None."""
    if "chosen" in example:
        is_same = example["chosen"] == example["rejected"]
        lacks = (lack_of(example[side], train_on) for side in ("chosen", "rejected"))
        return "its chosen and its rejected are the same" if is_same else next(filter(None, lacks), None)
    if "input_ids" in example:
        return None if set(example["labels"][1:]) - {IGNORED_LABEL} else "none of its tokens is scored"
    if "expected" in example:
        texts = (
            [message["content"] for message in example["messages"]] if "messages" in example else [example["prompt"]]
        )
        return None if "".join(texts).strip() else "its prompt is empty"
    if example.get("stops"):
        return None
    if "messages" not in example:
        text = example["text"] if "text" in example else example["completion"]
        return None if text.strip() else "its text is empty"
    messages = example["messages"]
    turns = [messages[number] for number in scored_turns(example, train_on)]
    if not turns:
        return "it has no turn of the assistant's to score"
    if not all(turn["content"].strip() or turn.get("tool_calls") for turn in turns):
        return "an answer in it is empty"
    return None if any(message["role"] != "assistant" for message in messages) else "its question is empty"


def is_conversation(example: Example) -> bool:
    return "messages" in example.get("chosen", example)


def questions_of(example: Example) -> list[Any]:
    """Return what the example asks, in order. Rows that ask the same must not be on both sides of a split."""
    example = example.get("chosen", example)
    if "messages" not in example:
        return [example.get("prompt") or example]
    return [message["content"] for message in example["messages"] if message["role"] == "user"] or [example]

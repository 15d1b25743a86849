"""One call of a reward for one prompt's answers: what it is given, and what it may return."""

import copy
import inspect
import itertools
import json
import math
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer.errors import some
from trainer.formats.cells import folded
from trainer.interfaces.rollouts import Moment
from trainer.interfaces.task import Setup
from trainer.tasks.language.respondent import Group
from trainer.tasks.language.rewards import Reward, exact_match

_SHOWN_CHARACTERS = 12_000  # of a group, in a verdict
_NOT_COLUMNS = ("prompt", "completion", "completion_ids")
_LARGEST = 1e18  # the square of a reward must fit in float32


@dataclass
class Judgement:
    """The rewards of one prompt's answers."""

    texts: list[str]  # the answers, without special tokens
    scores: np.ndarray  # a row for each answer and a column for each reward; NaN where that does not apply
    figures: list[tuple[str, float]] = field(default_factory=list)  # from `log_metric`
    notes: dict[str, list[Any]] = field(default_factory=dict)  # from `log_extra`


class Unusable(Exception):
    """What a function has returned is no list of rewards, or it cannot be called. The argument says why."""


class RewardCall:
    """Fills one column of a Judgement. If the function is async, the call is awaited after `start`."""

    def __init__(
        self, reward: Reward, column: int, group: Group, judgement: Judgement, moment: Moment, setup: Setup
    ) -> None:
        self.reward = reward
        self.group = group
        self.judgement = judgement
        self.coroutine: Any = None
        self._column = column
        self._moment = moment
        self._setup = setup
        self._own_generators = setup.seeded(group.seed)

    def start(self) -> None:
        assert self.reward.function
        with self._own_generators():
            result = self.reward.function(**self.arguments())
        if inspect.iscoroutine(result):
            self.coroutine = result
        else:
            self.record(result)

    def __await__(self) -> Generator[Any, Any, Any]:
        """Between two of its waits, the coroutine has the group's own generators, and a verdict names that group."""
        resume = self.coroutine.send
        value = None
        while True:
            try:
                with self._setup.showing(self.described()), self._own_generators():
                    awaited = resume(value)
            except StopIteration as done:
                return done.value
            try:
                value = yield awaited
                resume = self.coroutine.send
            except BaseException as error:  # a timeout cancels the task, and the coroutine must hear of it
                value = error
                resume = self.coroutine.throw

    def record(self, result: Any) -> None:
        texts = self.judgement.texts
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple):
            raise Unusable(f"it returned {str(values)[:40]!r}, and must return a list with a number for each answer")
        if len(values) != len(texts):
            raise Unusable(f"it returned {len(values)} rewards for {len(texts)} answers")
        for row, value in enumerate(values):
            if value is not None:
                self.judgement.scores[row, self._column] = _number(value, texts[row])

    def described(self) -> str:
        question = self.group.question
        example = question.example
        prompt = example["messages"][-1]["content"] if "messages" in example else example["prompt"]
        room = _SHOWN_CHARACTERS // (len(self.judgement.texts) + 1)
        lines = [f"{self.reward.name}, for {question.name}"]
        if self.coroutine and (frame := self.coroutine.cr_frame):  # no stack shows where a coroutine waits
            lines.append(f"last waited at {frame.f_code.co_filename}:{frame.f_lineno}")
        lines.append(f"prompt: {_quoted(prompt, room)}")
        lines += [f"answer {n}: {_quoted(text, room)}" for n, text in enumerate(self.judgement.texts, start=1)]
        return "\n".join(lines)

    def arguments(self) -> dict[str, Any]:
        """Return the keywords that TRL would give, or those of them that the function takes."""
        parameters = self.reward.parameters
        judgement = self.judgement
        example = self.group.question.example
        is_chat = "messages" in example
        of_row = {**self._columns(example), "prompts": example["messages" if is_chat else "prompt"]}
        offered = {
            "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in judgement.texts],
            "completion_ids": [list(answer.tokens) for answer in self.group.answers],
            "trainer_state": self._moment,
            "log_metric": lambda name, value: judgement.figures.append((str(name), float(np.float32(value)))),
            "log_extra": lambda column, values: judgement.notes.update({str(column): list(values)}),
        }
        for name, parameter in parameters.items():
            is_optional = parameter.default is not parameter.empty or "VAR" in parameter.kind.name
            if not (is_optional or name in offered or name in of_row):
                raise Unusable(
                    f"it takes the argument {name}, and gets prompts, completions and the columns "
                    f"{some(self.group.question.cells, 8)}. If only some rows have that column, give the argument a "
                    "default. A function that makes a reward is named as {_target_:my.make,size:5}."
                )
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name, value in of_row.items():
            if takes_all or name in parameters:  # a function may change what it is given for one answer
                offered.setdefault(name, [copy.deepcopy(value) for _ in judgement.texts])
        return {name: value for name, value in offered.items() if takes_all or name in parameters}

    def _columns(self, example: dict[str, Any]) -> dict[str, Any]:
        """A column is also given under a parameter's name that differs from it only in letter case."""
        if self.reward.function is exact_match:
            return {"expected": example["expected"]}
        cells = self.group.question.cells
        by_folded_name = {folded(name): cell for name, cell in cells.items()}
        names = itertools.chain(cells, (name for name in self.reward.parameters if name in by_folded_name))
        columns = {name: cells.get(name, by_folded_name[folded(name)]) for name in names if name not in _NOT_COLUMNS}
        return {"expected": example["expected"], **columns}


def _quoted(text: str, room: int) -> str:
    shown = text if len(text) <= room else f"{text[: room // 2]} ... {text[-room // 2 :]}"
    return json.dumps(shown, ensure_ascii=False)


def _number(value: Any, answer: str) -> float:
    number = math.nan
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        number = math.nan if isinstance(value, str | bytes) else float(value)
    if not abs(number) < _LARGEST:
        raise Unusable(
            f"it returned {str(value)[:40]!r} for the answer {_quoted(answer, 80)}. Return a finite number, or None "
            "where it does not apply"
        )
    return number

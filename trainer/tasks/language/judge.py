"""Gives each answer its rewards. A function is called for one prompt at a time, with all of its answers."""

import asyncio
import functools
import inspect
import itertools
import json
import logging
import math
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer.errors import RewardFailed, UserError, headline, some
from trainer.formats.cells import folded
from trainer.interfaces.data_inputs import BadSample
from trainer.interfaces.model import info_of
from trainer.interfaces.rollouts import Moment
from trainer.interfaces.task import Setup
from trainer.own_code import is_library
from trainer.protocols import report_progress
from trainer.tasks.language.respondent import Group
from trainer.tasks.language.reward_model import TextScorer
from trainer.tasks.language.rewards import KEY, Reward, exact_match
from trainer.tasks.language.sampling import Answer
from trainer.text.chat.prompts import Question

log = logging.getLogger(__name__)

NO_PROMPTS = f"{KEY} scores answers to prompts, and the data has only whole texts. Give it prompts and answers."
_SHOWN_CHARACTERS = 12_000  # of a group, in a verdict
_NOT_COLUMNS = ("prompt", "completion", "completion_ids")
_ADVICE = "Mend the function, and start the job again. A run continues from its newest checkpoint."


@dataclass
class Judgement:
    """The rewards of one prompt's answers."""

    texts: list[str]  # the answers, without special tokens
    scores: np.ndarray  # a row for each answer and a column for each reward; NaN where that does not apply
    figures: list[tuple[str, float]] = field(default_factory=list)  # from `log_metric`
    notes: dict[str, list[Any]] = field(default_factory=dict)  # from `log_extra`


class _Unusable(Exception):
    """What a function has returned is no list of rewards, or it cannot be called. The argument says why."""


class Judge:
    """Calls the rewards. Whole groups keep a function's result from depending on the ranks."""

    def __init__(self, rewards: list[Reward], models: Mapping[str, nn.Module], tokenizer: Any, setup: Setup) -> None:
        self.rewards = rewards
        self._tokenizer = tokenizer
        self._setup = setup
        self._scorers = {}
        for reward in rewards:
            if reward.model:
                model = models[reward.companion.role]
                self._scorers[reward.name] = TextScorer(model, info_of(model).tokenizer, f"{reward.model} ({KEY})")

    def check(self, questions: list[Question | None]) -> None:
        """Refuse now what would fail for the first prompt only after much training."""
        if not (question := next(filter(None, questions), None)):
            raise UserError(NO_PROMPTS)
        group = Group(question, 0, [Answer([0])])
        for reward in self.rewards:
            if reward.function is exact_match and question.example["expected"] is None:
                raise UserError(
                    f"exact_match needs the expected answer, and {question.name} has none. Name its column in "
                    f"data.target; its columns are {some(question.cells, 8)}."
                )
            try:
                if reward.function:
                    _arguments(reward, group, Judgement([""], np.empty(0)), Moment())
                else:
                    self._scorers[reward.name].tokens(question.example, "a")
            except (_Unusable, BadSample) as error:
                raise UserError(f"the reward {reward.name} cannot score {question.name}: {error}") from None

    def totals(self, judgement: Judgement) -> np.ndarray:
        """Return each answer's weighted sum, or NaN if no reward applies to it."""
        weights = np.array([reward.weight for reward in self.rewards], np.float32)
        totals = np.nansum(judgement.scores * weights, axis=1)
        return np.where(np.isnan(judgement.scores).all(axis=1), np.nan, totals)

    def __call__(self, groups: list[Group], moment: Moment) -> tuple[list[Judgement], RewardFailed | None]:
        """A failure is returned, as the other ranks must hear of it. All ranks of a sharded job must call this."""
        judgements = []
        for group in groups:
            texts = self._tokenizer.batch_decode([each.tokens for each in group.answers], skip_special_tokens=True)
            judgements.append(Judgement(texts, np.full((len(texts), len(self.rewards)), np.nan, np.float32)))
        failure = None
        for column, reward in enumerate(self.rewards):
            calls = [
                _Call(reward, column, group, judgement, moment)
                for group, judgement in zip(groups, judgements, strict=True)
                if failure is None
            ]
            if scorer := self._scorers.get(reward.name):
                found = self._setup.at_own_pace(scorer.model, functools.partial(self._by_model, scorer, calls))
            else:
                with torch.autocast(self._setup.device.type, enabled=False):  # it may run a model of its own
                    found = self._by_function(calls)
            failure = failure or found
        return judgements, failure

    def _by_model(self, scorer: TextScorer, calls: list["_Call"]) -> RewardFailed | None:
        for call in calls:
            try:
                texts = [scorer.tokens(call.group.question.example, text) for text in call.judgement.texts]
            except BadSample as error:
                return self._failure(call, _Unusable(error))
            scores = scorer.scores(texts)
            report_progress()
            if failure := self._guarded(call, functools.partial(call.record, scores)):
                return failure
        return None

    def _by_function(self, calls: list["_Call"]) -> RewardFailed | None:
        """An async function is started for all groups, before any is waited for."""
        failure = None
        for call in calls:
            failure = failure or self._guarded(call, call.start)
        waiting = [(call, self._loop.create_task(call.pending)) for call in calls if call.pending]
        for call, task in waiting:
            failure = failure or self._guarded(call, functools.partial(self._finish, call, task))
            task.cancel()
        if failure and waiting:
            self._wait(asyncio.gather(*(task for _, task in waiting), return_exceptions=True))
        return failure

    def _finish(self, call: "_Call", task: "asyncio.Task[Any]") -> None:
        call.record(self._wait(task))

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop serves the whole job, since an HTTP client belongs to the loop that first used it."""
        loop = asyncio.new_event_loop()
        self._setup.undo.callback(loop.close)
        return loop

    def _wait(self, future: "asyncio.Future[Any]") -> Any:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return self._loop.run_until_complete(future)
        with ThreadPoolExecutor(1) as aside:  # a notebook's own loop runs in this thread
            return aside.submit(self._loop.run_until_complete, future).result()

    def _guarded(self, call: "_Call", work: Callable[[], None]) -> RewardFailed | None:
        with self._setup.rewarding(call.described(), call.group.seed):
            try:
                work()
            except (Exception, SystemExit) as error:  # code that an answer holds may call exit()
                return self._failure(call, error)
        return None

    def _failure(self, call: "_Call", error: BaseException) -> RewardFailed:
        what = str(error)
        if not isinstance(error, _Unusable):
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((frame for frame in reversed(frames) if not is_library(frame.filename)), frames[-1])
            what = f"it raised {headline(error)[:150]} at {frame.filename}:{frame.lineno}"
        extra = {"this_rank_only": True}
        log.info("%s", call.described(), exc_info=None if isinstance(error, _Unusable) else error, extra=extra)
        message = f"the reward {call.reward.name} failed on {call.group.question.name}: {what}"
        return RewardFailed("reward", message, _ADVICE, self._setup.rank)


@dataclass
class _Call:
    """One reward's work on one group."""

    reward: Reward
    column: int
    group: Group
    judgement: Judgement
    moment: Moment
    pending: Any = None  # the coroutine of an async function

    def start(self) -> None:
        assert self.reward.function
        result = self.reward.function(**_arguments(self.reward, self.group, self.judgement, self.moment))
        if inspect.iscoroutine(result):
            self.pending = result
        else:
            self.record(result)

    def record(self, result: Any) -> None:
        count = len(self.judgement.texts)
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple):
            raise _Unusable(f"it returned {str(values)[:40]!r}, and must return a list with a number for each answer")
        if len(values) != count:
            raise _Unusable(f"it returned {len(values)} rewards for {count} answers")
        for row, value in enumerate(values):
            if value is not None:
                self.judgement.scores[row, self.column] = _number(value, self.judgement.texts[row])

    def described(self) -> str:
        question = self.group.question
        example = question.example
        prompt = example["messages"][-1]["content"] if "messages" in example else example["prompt"]
        room = _SHOWN_CHARACTERS // (len(self.judgement.texts) + 1)
        lines = [f"{self.reward.name}, for {question.name}", f"prompt: {_quoted(prompt, room)}"]
        lines += [f"answer {n}: {_quoted(text, room)}" for n, text in enumerate(self.judgement.texts, start=1)]
        return "\n".join(lines)


def _quoted(text: str, room: int) -> str:
    shown = text if len(text) <= room else f"{text[: room // 2]} ... {text[-room // 2 :]}"
    return json.dumps(shown, ensure_ascii=False)


def _number(value: Any, answer: str) -> float:
    number = math.nan
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        number = math.nan if isinstance(value, str | bytes) else float(value)
    if not abs(number) < 1e18:  # its square must fit in float32
        raise _Unusable(
            f"it returned {str(value)[:40]!r} for the answer {_quoted(answer, 80)}. Return a finite number, or None "
            "where it does not apply"
        )
    return number


def _arguments(reward: Reward, group: Group, judgement: Judgement, moment: Moment) -> dict[str, Any]:
    """Return the keywords that TRL would give, or those of them that the function takes."""
    example = group.question.example
    cells = group.question.cells
    count = len(judgement.texts)
    is_chat = "messages" in example
    offered: dict[str, Any] = {"expected": [example["expected"]] * count}
    by_folded_name = {folded(name): cell for name, cell in cells.items()}
    for name in itertools.chain(cells, (name for name in reward.parameters if name in by_folded_name)):
        is_ours = name in _NOT_COLUMNS or (name == "expected" and reward.function is exact_match)
        if not is_ours:
            offered[name] = [cells.get(name, by_folded_name[folded(name)])] * count
    offered |= {
        "prompts": [example["messages" if is_chat else "prompt"]] * count,
        "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in judgement.texts],
        "completion_ids": [list(answer.tokens) for answer in group.answers],
        "trainer_state": moment,
        "log_metric": lambda name, value: judgement.figures.append((str(name), float(np.float32(value)))),
        "log_extra": lambda column, values: judgement.notes.update({str(column): list(values)}),
    }
    for name, parameter in reward.parameters.items():
        is_optional = parameter.default is not parameter.empty or "VAR" in parameter.kind.name
        if name not in offered and not is_optional:
            raise _Unusable(
                f"it takes the argument {name}, and gets prompts, completions and the columns {some(cells, 8)}. "
                "If only some rows have that column, give the argument a default."
            )
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in reward.parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in reward.parameters}

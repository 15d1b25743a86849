"""Gives each answer its rewards. A function is called for one prompt at a time, with all of its answers."""

import asyncio
import functools
import logging
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer.errors import RewardFailed, UserError, headline, some
from trainer.interfaces.data_inputs import BadSample
from trainer.interfaces.model import info_of
from trainer.interfaces.rollouts import Moment
from trainer.interfaces.task import Setup
from trainer.own_code import is_library
from trainer.protocols import report_progress
from trainer.tasks.language.respondent import Group
from trainer.tasks.language.reward_calls import Judgement, RewardCall, Unusable
from trainer.tasks.language.reward_model import TextScorer
from trainer.tasks.language.rewards import KEY, Reward, exact_match
from trainer.tasks.language.sampling import Answer
from trainer.text.chat.prompts import Question

log = logging.getLogger(__name__)

NO_PROMPTS = f"{KEY} scores answers to prompts, and the data has only whole texts. Give it prompts and answers."
_GLANCE_SECONDS = 1
_ADVICE = "Mend the function, and start the job again. A run continues from its newest checkpoint."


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
                    RewardCall(reward, 0, group, Judgement([""], np.empty(0)), Moment(), self._setup).arguments()
                else:
                    self._scorers[reward.name].tokens(question.example, "a")
            except (Unusable, BadSample) as error:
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
                RewardCall(reward, column, group, judgement, moment, self._setup)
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

    def _by_model(self, scorer: TextScorer, calls: list[RewardCall]) -> RewardFailed | None:
        for call in calls:
            try:
                texts = [scorer.tokens(call.group.question.example, text) for text in call.judgement.texts]
            except BadSample as error:
                return self._failure(call, Unusable(error))
            scores = scorer.scores(texts)
            report_progress()
            if failure := self._guarded(call, functools.partial(call.record, scores)):
                return failure
        return None

    def _by_function(self, calls: list[RewardCall]) -> RewardFailed | None:
        """An async function is started for all groups, before any is waited for."""
        failure = None
        for call in calls:
            failure = failure or self._guarded(call, call.start)
        waiting = [(call, asyncio.ensure_future(call, loop=self._loop)) for call in calls if call.coroutine]
        for call, task in waiting:
            failure = failure or self._guarded(call, functools.partial(self._finish, call, task))
            task.cancel()
        if failure and waiting:
            self._wait(asyncio.gather(*(task for _, task in waiting), return_exceptions=True))
            for call, _ in waiting:
                call.coroutine.close()
        return failure

    def _finish(self, call: RewardCall, task: "asyncio.Task[Any]") -> None:
        while not task.done():
            with self._setup.showing(call.described()):  # it tells where the function waits by now
                self._wait(asyncio.wait([task], timeout=_GLANCE_SECONDS))
        call.record(task.result())

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop serves the whole job, since an HTTP client belongs to the loop that first used it."""
        loop = asyncio.new_event_loop()
        self._setup.undo.callback(loop.close)
        return loop

    def _wait(self, future: Awaitable[Any]) -> Any:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return self._loop.run_until_complete(future)
        with ThreadPoolExecutor(1) as aside:  # a notebook's own loop runs in this thread
            return aside.submit(self._loop.run_until_complete, future).result()

    def _guarded(self, call: RewardCall, work: Callable[[], None]) -> RewardFailed | None:
        with self._setup.rewarding(), self._setup.showing(call.described()):
            try:
                work()
            except (Exception, SystemExit, asyncio.CancelledError) as error:  # code in an answer may call exit()
                return self._failure(call, error)
        return None

    def _failure(self, call: RewardCall, error: BaseException) -> RewardFailed:
        what = str(error)
        if not isinstance(error, Unusable):
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((frame for frame in reversed(frames) if not is_library(frame.filename)), frames[-1])
            what = f"it raised {headline(error)[:150]} at {frame.filename}:{frame.lineno}"
        extra = {"this_rank_only": True}
        log.info("%s", call.described(), exc_info=None if isinstance(error, Unusable) else error, extra=extra)
        message = f"the reward {call.reward.name} failed on {call.group.question.name}: {what}"
        return RewardFailed("reward", message, _ADVICE, self._setup.rank)

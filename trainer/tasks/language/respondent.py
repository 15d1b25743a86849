"""Has a model answer many prompts, in batches that fit in memory."""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trainer.errors import UserError, is_out_of_memory
from trainer.interfaces.rollouts import Prompts
from trainer.interfaces.task import Setup
from trainer.tasks.language.functions import function_of
from trainer.tasks.language.noise import seed_of_answer
from trainer.tasks.language.sampling import Answer, Sampler, SamplingRequest
from trainer.text.chat.prompts import Question

log = logging.getLogger(__name__)


class Group(NamedTuple):
    """A prompt with its answers."""

    question: Question
    seed: int
    answers: list[Answer]


class _Wanted(NamedTuple):
    """An answer that is still to be sampled."""

    group: Group
    prompt: list[int]
    seed: int


@dataclass(frozen=True, kw_only=True)
class Answering:
    """How the prompts are answered."""

    answers: int
    max_new_tokens: int
    temperature: float
    cache_tokens: float = math.inf  # of one batch
    keeps_apart: bool = False  # no batch holds prompts of two micro-batches
    gives_up: Callable[[], bool] = bool  # once it is true, a group may be left with too few answers


@dataclass(kw_only=True)
class Respondent:
    """Cuts the wanted answers into batches, and gives those to the sampler."""

    sampler: Sampler
    stop_tokens: list[int]
    longest: int  # the most tokens that the model takes
    vocabulary_size: int | None
    setup: Setup
    _fitting: float = math.inf  # the tokens of a batch, since a larger one has run out of memory

    def __call__(self, model: Any, prompts: list[Prompts], how: Answering) -> list[list[Group]]:
        """Return the groups of each micro-batch. All ranks of a sharded model must call it."""
        groups = [_unanswered(each) for each in prompts]
        together = groups if how.keeps_apart else [[group for some in groups for group in some]]
        self.setup.at_own_pace(model, functools.partial(self._answer_all, model, together, how))
        return groups

    def has_ended(self, answer: Answer) -> bool:
        return answer.tokens[-1] in self.stop_tokens

    def _answer_all(self, model: Any, together: list[list[Group]], how: Answering) -> None:
        for groups in together:
            wanted = []
            for group in sorted(groups, key=lambda group: -len(group.question.tokens)):  # like lengths pad least
                prompt = group.question.tokens.tolist()
                wanted += [_Wanted(group, prompt, seed_of_answer(group.seed, n)) for n in range(how.answers)]
            self._answer(model, wanted, how)

    def _answer(self, model: Any, wanted: list[_Wanted], how: Answering) -> None:
        for batch, new_tokens in self._batches(wanted, how):
            if how.gives_up():
                return
            request = SamplingRequest(
                prompts=[each.prompt for each in batch],
                seeds=[each.seed for each in batch],
                max_new_tokens=new_tokens,
                temperature=how.temperature,
                stop_tokens=self.stop_tokens,
                vocabulary_size=self.vocabulary_size,
                gives_up=how.gives_up,
            )
            answers = self._sample(model, request, may_fail=not (how.keeps_apart or self.setup.is_sharded))
            if answers is None:
                self._fitting = len(batch) // 2 * (len(batch[0].prompt) + new_tokens)
                log.warning("sampling ran out of memory, and goes on with %s tokens at once", f"{self._fitting:,}")
                self._answer(model, batch, how)
                continue
            for each, answer in zip(batch, answers, strict=True):
                each.group.answers.append(answer)

    def _batches(self, wanted: list[_Wanted], how: Answering) -> Iterator[tuple[list[_Wanted], int]]:
        """Yield runs of answers that all have room for equally many tokens, with that number."""
        start = 0
        while start < len(wanted):
            new_tokens = self._room(wanted[start], how)
            width = len(wanted[start].prompt) + new_tokens
            rows = int(max(min(how.cache_tokens / width, self._fitting / width, len(wanted)), 1))
            batch = [each for each in wanted[start : start + rows] if self._room(each, how) == new_tokens]
            start += len(batch)
            yield batch, new_tokens

    def _room(self, wanted: _Wanted, how: Answering) -> int:
        return min(how.max_new_tokens, self.longest - len(wanted.prompt))

    def _sample(self, model: Any, request: SamplingRequest, may_fail: bool) -> list[Answer] | None:
        """Return None if the batch has run out of memory, and smaller ones may be tried."""
        try:
            return self.sampler(model, request)
        except Exception as error:
            if not (may_fail and is_out_of_memory(error) and len(request.prompts) > 1):
                raise
        return None


def _unanswered(prompts: Prompts) -> list[Group]:
    pairs = zip(prompts.batch["questions"], prompts.seeds, strict=True)
    return [Group(question, seed, []) for question, seed in pairs if question is not None]


def users_sampler(name: Any) -> Sampler:
    """Return the function that task.sampler names. It may return bare lists of tokens."""
    return functools.partial(_checked, function_of("task.sampler", name))


def _checked(sampler: Any, model: Any, request: SamplingRequest) -> list[Answer]:
    found = sampler(model, replace(request, prompts=[list(prompt) for prompt in request.prompts]))
    answers = [each if isinstance(each, Answer) else Answer(each) for each in found]
    if len(answers) != len(request.prompts):
        raise UserError(f"task.sampler returned {len(answers)} answers for {len(request.prompts)} prompts.")
    for tokens, log_probabilities in answers:
        if not isinstance(tokens, list) or not 0 < len(tokens) <= request.max_new_tokens:
            raise UserError(f"task.sampler must return a list of 1 to {request.max_new_tokens} tokens for each prompt.")
        if not set(request.stop_tokens).isdisjoint(tokens[:-1]):
            raise UserError("task.sampler returned an answer that goes on after a stop token. End it with that token.")
        if log_probabilities is not None and len(log_probabilities) != len(tokens):
            raise UserError("task.sampler must return a log-probability for each token of an answer, or none.")
    return answers

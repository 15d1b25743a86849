"""Validation by generated answers: the model answers each prompt, and the rewards score it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.errors import RewardFailed, UserError
from trainer.interfaces.rollouts import Figures, Moment, Prompts
from trainer.tasks.language.judge import NO_PROMPTS, Judge
from trainer.tasks.language.respondent import Answering, Group, Respondent
from trainer.tasks.language.reward_calls import Judgement


def figures_of(group: Group, judgement: Judgement | None, judge: Judge | None, respondent: Respondent) -> Figures:
    """Return what is logged of one prompt's answers, in training and in validation."""
    values: dict[str, Any] = {}
    if judge and judgement:
        values["reward"] = judge.totals(judgement)
        values["unscored"] = np.isnan(values["reward"])
        values |= {f"reward_{each.name}": judgement.scores[:, n] for n, each in enumerate(judge.rewards)}
        for name, value in judgement.figures:
            values.setdefault(f"logged_{name.replace('/', '_')}", []).append(value)
    values["answer_tokens"] = [len(answer.tokens) for answer in group.answers]
    values["cut_off"] = [not respondent.has_ended(answer) for answer in group.answers]
    arrays = {name: np.array(each, np.float64) for name, each in values.items()}
    return {name: (float(np.nansum(each)), int(np.isfinite(each).sum())) for name, each in arrays.items()}


def added_up(parts: Iterable[Figures]) -> Figures:
    pairs: dict[str, list[tuple[float, float]]] = {}
    for figures in parts:
        for name, pair in figures.items():
            pairs.setdefault(name, []).append(pair)
    return {name: (math.fsum(s for s, _ in each), sum(n for _, n in each)) for name, each in pairs.items()}


@dataclass(kw_only=True)
class Examination:
    """The Examiner of a chat task."""

    respondent: Respondent
    judge: Judge | None
    how: Answering
    # Makes the batch that the task scores. Without it, the task scores the data's own answers.
    batch_of: Callable[[list[Group]], Any] | None = None

    def examine(self, model: Any, prompts: Prompts | None, moment: Moment) -> tuple[Any, list[Any]]:
        """A record holds the figures of one prompt, or a failure."""
        answered = self.respondent(model, [prompts] if prompts else [], self.how)
        groups = answered[0] if answered else []
        judgements, failure = self.judge(groups, moment) if self.judge else ([None] * len(groups), None)
        pairs = zip(groups, judgements, strict=True)
        records = [figures_of(group, judgement, self.judge, self.respondent) for group, judgement in pairs]
        batch = prompts and (self.batch_of(groups) if self.batch_of else prompts.batch)
        return batch, [failure] if failure else records

    def summarize(self, records: list[Any]) -> dict[str, float]:
        for record in records:
            if isinstance(record, RewardFailed):
                raise record
        if not records:
            raise UserError(NO_PROMPTS)
        return {name: total / count if count else math.nan for name, (total, count) in added_up(records).items()}

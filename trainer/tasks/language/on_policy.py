"""Turns a step's prompts into sequences to train on: it samples the answers, rewards them, and weighs them."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from trainer.interfaces.rollouts import Figures, Pass, Rollout, RolloutRequest
from trainer.protocols import IGNORED_LABEL
from trainer.tasks.language.examination import added_up, figures_of
from trainer.tasks.language.judge import Judge
from trainer.tasks.language.respondent import Answering, Group, Respondent
from trainer.tasks.language.reward_calls import Judgement
from trainer.tasks.language.sampling import Answer
from trainer.text.collation import PadCollator

Sequence = dict[str, Any]

_SHOWN_ANSWERS = 8
_REPEATED_COST = 0.25  # only the attention sees a shared prompt's tokens once for each answer


@dataclass(kw_only=True)
class OwnAnswers:
    """The OnPolicy part of a task. A batch that it collates has these `extras`:

    advantages, sampled   for each scored token: its answer's advantage, and its log-probability under the sampler
    tokens, answers       how many the batch stands for, which includes answers that were left out
    repeated              for each sequence: how many of its first tokens are those of the sequence before
    """

    respondent: Respondent
    judge: Judge | None  # with none, every answer has the advantage 1
    how: Answering
    tokenizer: Any
    packs: bool
    shares_prompts: bool  # a pass takes a prompt once for all its answers
    advantages_of: Callable[[np.ndarray], np.ndarray] = np.ones_like  # given a group's rewards
    skips_neutral: bool = False  # an answer with the advantage 0 has no gradient, and so needs no pass

    def roll_out(self, model: Any, request: RolloutRequest) -> Rollout:
        limit = request.cache_tokens or math.inf
        how = replace(self.how, cache_tokens=limit, keeps_apart=request.keeps_apart, gives_up=request.gives_up)
        by_micro_batch = self.respondent(model, request.prompts, how)
        if request.gives_up():  # a sharded reward model still needs this rank below
            by_micro_batch = [[] for _ in by_micro_batch]
        groups = [group for some in by_micro_batch for group in some]
        judgements: list[Any] = [None] * len(groups)
        if self.judge:
            judgements, failure = self.judge(groups, request.moment)
            if failure:
                return Rollout(passes=[[] for _ in by_micro_batch], failure=failure)
        advantages = [self._advantages(group, each) for group, each in zip(groups, judgements, strict=True)]
        remaining = iter(advantages)
        sequences = [self._sequences(some, [next(remaining) for _ in some]) for some in by_micro_batch]
        return Rollout(
            passes=[self._passes(some, request.pass_tokens or math.inf) for some in sequences],
            figures=added_up(map(self._figures, groups, judgements, advantages)),
            text=self._shown(groups[0], judgements[0]) if groups else None,
            has_signal=any(each.any() for each in advantages),
        )

    def batch_of(self, groups: list[Group]) -> Any:
        """Return the answers of a validation as a batch."""
        return self._collate([_sequence(group, answer, 1.0) for group in groups for answer in group.answers])

    def _passes(self, sequences: list[Sequence], budget: float) -> list[Pass]:
        """The sequences keep their order, so that the answers to one prompt mostly stay together."""
        runs: list[list[Sequence]] = []
        for sequence in sequences:
            if runs and self._size([*runs[-1], sequence]) <= budget:
                runs[-1].append(sequence)
            else:
                runs.append([sequence])
        return [Pass(self._collate(run), self._size(run), len(run)) for run in runs]

    def _size(self, sequences: list[Sequence]) -> int:
        """Return the tokens of a pass, as far as its memory goes."""
        lengths = [len(each["input_ids"]) for each in sequences]
        if not self.packs:
            return len(lengths) * max(lengths)
        return sum(lengths) - int((1 - _REPEATED_COST) * sum(self._repeated(sequences)))

    def _repeated(self, sequences: list[Sequence]) -> list[int]:
        prompts = [each["prompt"] for each in sequences]
        pairs = itertools.pairwise(prompts)
        return [0, *(len(prompt) if self.shares_prompts and prompt is before else 0 for before, prompt in pairs)]

    def _collate(self, sequences: list[Sequence]) -> Any:
        batch = PadCollator(self.tokenizer)([{key: each[key] for key in ("input_ids", "labels")} for each in sequences])
        extras = {key: torch.tensor(sum(each[key] for each in sequences)) for key in ("tokens", "answers")}
        for key in ("advantages", "sampled"):
            if all(each[key] is not None for each in sequences):
                extras[key] = torch.from_numpy(np.concatenate([each[key] for each in sequences]))
        if any(repeated := self._repeated(sequences)):
            extras["repeated"] = torch.tensor(repeated)
        return {**batch, "extras": extras}

    def _advantages(self, group: Group, judgement: Judgement | None) -> np.ndarray:
        if self.judge and judgement:
            return self.advantages_of(self.judge.totals(judgement))
        return np.ones(len(group.answers), np.float32)

    def _sequences(self, groups: list[Group], advantages: list[np.ndarray]) -> list[Sequence]:
        kept: list[Sequence] = []
        neutral: list[Sequence] = []
        for group, of_group in zip(groups, advantages, strict=True):
            for answer, advantage in zip(group.answers, of_group.tolist(), strict=True):
                (neutral if self.skips_neutral and not advantage else kept).append(_sequence(group, answer, advantage))
        if not kept and neutral:  # some pass must bring their number into the loss's divisor
            neutral.sort(key=lambda sequence: len(sequence["input_ids"]))
            kept.append(neutral.pop(0))
        for sequence in neutral:
            kept[0]["tokens"] += sequence["tokens"]
            kept[0]["answers"] += 1
        return kept

    def _figures(self, group: Group, judgement: Judgement | None, advantages: np.ndarray) -> Figures:
        figures = figures_of(group, judgement, self.judge, self.respondent)
        return {**figures, "no_signal": (float(not advantages.any()), 1)} if self.judge else figures

    def _shown(self, group: Group, judgement: Judgement | None) -> str:
        parts = [self.tokenizer.decode(group.question.tokens.tolist())]
        for number, answer in enumerate(group.answers[:_SHOWN_ANSWERS]):
            remarks = [f"--- answer {number + 1}"]
            if self.judge and judgement:
                scores = zip(self.judge.rewards, judgement.scores[number], strict=True)
                remarks += [f"{reward.name} {score:.4g}" for reward, score in scores if not np.isnan(score)]
                remarks += [f"{name} {values[number]}" for name, values in judgement.notes.items() if values[number:]]
            parts.append(f"{', '.join(remarks)}\n⟦{self.tokenizer.decode(answer.tokens)}⟧")
        return "\n".join(parts)


def _sequence(group: Group, answer: Answer, advantage: float) -> Sequence:
    """The answer keeps the tokens that were drawn. Its text could be tokenised in another way."""
    prompt = group.question.tokens
    tokens = np.concatenate([prompt, answer.tokens]).astype(np.int32)
    labels = tokens.copy()
    labels[: len(prompt)] = IGNORED_LABEL
    sampled = answer.log_probabilities
    return {
        "prompt": prompt,
        "input_ids": tokens,
        "labels": labels,
        "advantages": np.full(len(answer.tokens), advantage, np.float32),
        "sampled": None if sampled is None else np.array(sampled, np.float32),
        "tokens": len(answer.tokens),
        "answers": 1,
    }

"""Group relative policy optimisation (Shao and others, 2024), with one update for each sampling."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.compat.transformers import has_extra_loss
from trainer.config.schema import require, require_int, require_positive
from trainer.errors import UserError
from trainer.interfaces.rollouts import RolloutSize
from trainer.interfaces.task import Setup, TaskNeeds
from trainer.protocols import DataInfo, Outcome
from trainer.tasks.language.base import CausalTask
from trainer.tasks.language.dropout import turn_off_dropout
from trainer.tasks.language.functions import checked_losses, require_loss
from trainer.tasks.language.respondent import Answering
from trainer.tasks.language.tokens import Tokens

_LOSSES = ("dapo", "dr_grpo")
_GENERATIONS = 8
_NEW_TOKENS = 512
_LEAST_DEVIATION = 1e-4


class GRPO(CausalTask):
    """task=grpo: makes the answers likelier that get a higher reward than the other answers to the same prompt."""

    needs = replace(CausalTask.needs, target="prompt", questions=True)

    def __init__(
        self,
        info: DataInfo,
        rewards: Any = None,
        reward_weights: list[float] | None = None,
        generations: int = _GENERATIONS,
        max_new_tokens: int = _NEW_TOKENS,
        temperature: float = 1.0,
        beta: float = 0.0,
        loss: Any = "dapo",
        sampler: Any = None,
    ) -> None:
        super().__init__(info, rewards=rewards, reward_weights=reward_weights)
        self.needs = self.needs_for({"generations": generations, "max_new_tokens": max_new_tokens, "beta": beta})
        require_positive("task.temperature", temperature)
        require_loss(loss, _LOSSES)
        self._how = Answering(answers=generations, max_new_tokens=max_new_tokens, temperature=temperature)
        self._temperature = temperature
        self._beta = beta
        self._loss = loss
        self._sampler = sampler

    @classmethod
    def needs_for(cls, settings: Mapping[str, Any]) -> TaskNeeds:
        size = RolloutSize(settings.get("generations", _GENERATIONS), settings.get("max_new_tokens", _NEW_TOKENS))
        beta = settings.get("beta", 0)
        require_int("task.generations", size.answers, 2)
        require_int("task.max_new_tokens", size.new_tokens, 1)
        require(type(beta) in (int, float) and beta >= 0, "task.beta", beta, "a number of at least 0")
        return replace(cls.needs, rollouts=size, reference=beta > 0)

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        if setup.config.command != "predict" and not self.rewards:
            raise UserError("task.rewards has no value. Name a function or a reward model: 'task.rewards=[my.correct]'")
        super().prepare(model, setup)
        if setup.config.command == "predict":
            return
        own_answers = self.learn_from_own_answers(model, self._how, is_rewarded=True)
        own_answers.advantages_of = self._advantages
        own_answers.skips_neutral = self._loss in _LOSSES and not (self._beta or self.is_users or has_extra_loss(model))

    def set_modes(self, model: nn.Module) -> None:
        """Turn dropout off, or the gradient would be that of another model than the one that has answered."""
        turn_off_dropout(model, type(self).__name__)

    def _advantages(self, rewards: np.ndarray) -> np.ndarray:
        """An answer to which no reward applies is left out of its group, and gets 0."""
        known = rewards[~np.isnan(rewards)].astype(np.float64)
        if len(known) < 2:
            return np.zeros(len(rewards), np.float32)
        scale = 1.0 if self._loss == "dr_grpo" else known.std(ddof=1) + _LEAST_DEVIATION
        return np.nan_to_num((rewards.astype(np.float64) - known.mean()) / scale).astype(np.float32)

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        rows = self.arrange(batch, model)
        if not model.training:  # the rewards are all that a validation can tell
            return Outcome(None, len(rows.labels))
        of_reference = self.under_reference(model, rows) if self._beta else None
        of_model, router_loss = self.per_token(model, rows, has_extra_loss(model))
        if not rows.extras:  # a batch of prompts serves as padding
            return Outcome(of_model.sum(), 0)
        tokens = Tokens(rows, of_model, of_reference, rows.extras["advantages"])
        if self.own_loss:
            losses = checked_losses(self.own_loss(tokens), len(of_model), "token")
        else:
            losses = -_ratio(of_model) * rows.extras["advantages"]
        figures = {}
        if of_reference is not None:
            shift = of_reference - of_model
            divergence = shift.exp() - shift - 1
            losses = losses + self._beta * divergence * _ratio(of_model)
            figures["kl"] = divergence.detach().sum()
        if "sampled" in rows.extras:
            figures["sampler_gap"] = (of_model.detach() - rows.extras["sampled"]).abs().sum()
        weight = rows.extras["answers"] * self._how.max_new_tokens if self._loss == "dr_grpo" else rows.extras["tokens"]
        loss = losses.sum() if router_loss is None else losses.sum() + router_loss * weight
        return Outcome(loss, torch.ones_like(rows.targets).sum(), figures, weight=weight)


def _ratio(log_probabilities: Tensor) -> Tensor:
    """The answers are this very model's, so the ratio is 1 and needs no clipping. Only its gradient matters."""
    return (log_probabilities - log_probabilities.detach()).exp()

"""Direct preference optimisation and its kin, which differ only in their loss over a pair."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from trainer.config.schema import require, require_positive
from trainer.errors import UserError
from trainer.interfaces.task import TaskNeeds
from trainer.protocols import DataInfo
from trainer.tasks.language.functions import checked_losses, require_loss
from trainer.tasks.preference import PairLoss, Pairs, PreferenceTask

_SIMPO_MARGIN = 0.5  # of beta
_NEARLY_CERTAIN = -1e-6  # a log-probability of 0 has infinite odds


def dpo(pairs: Pairs, beta: float) -> PairLoss:
    """Rafailov and others, 2023: the reward is the log of how much likelier the model finds an answer than at first."""
    chosen, rejected = (beta * pairs.log_ratios()).unbind(1)
    return PairLoss(-functional.logsigmoid(chosen - rejected), chosen, rejected)


def ipo(pairs: Pairs, beta: float) -> PairLoss:
    """Azar and others, 2023: the gap between the answers' mean log-ratios has a target, and so stays bounded."""
    chosen, rejected = (pairs.log_ratios() / pairs.lengths()).unbind(1)
    return PairLoss((chosen - rejected - 1 / (2 * beta)).square(), beta * chosen, beta * rejected)


def simpo(pairs: Pairs, beta: float, gamma: float) -> PairLoss:
    """Meng and others, 2024: the reward is the mean log-probability, and the chosen answer must lead by `gamma`."""
    chosen, rejected = (beta * pairs.log_probabilities() / pairs.lengths()).unbind(1)
    return PairLoss(-functional.logsigmoid(chosen - rejected - gamma), chosen, rejected)


def orpo(pairs: Pairs, beta: float) -> PairLoss:
    """Hong and others, 2024: fine-tuning on the chosen answer, with a penalty on the odds of the rejected one."""
    means = pairs.log_probabilities() / pairs.lengths()
    log_odds = means - torch.log(-torch.expm1(means.clamp(max=_NEARLY_CERTAIN)))
    chosen, rejected = means.unbind(1)
    penalty = -functional.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
    return PairLoss(beta * penalty - chosen, beta * chosen, beta * rejected)


class _Method(NamedTuple):
    """A loss with its authors' defaults."""

    loss: Callable[..., PairLoss]
    beta: float
    has_reference: bool
    learning_rate: float | None = None  # if it is not the recipe's


_METHODS = {
    "dpo": _Method(dpo, 0.1, has_reference=True),
    "ipo": _Method(ipo, 0.1, has_reference=True),
    "simpo": _Method(simpo, 2.0, has_reference=False),
    "orpo": _Method(orpo, 0.1, has_reference=False, learning_rate=8e-6),
}


class DPO(PreferenceTask):
    """task=dpo: one of the losses above, or the user's own function of `Pairs`."""

    _method: _Method | None = _METHODS["dpo"]  # for a pickled task that has none of its own

    def __init__(
        self,
        info: DataInfo,
        beta: float | None = None,
        loss: Any = "dpo",
        gamma: float | None = None,
        reference: bool = True,
        rewards: Any = None,
        reward_weights: list[float] | None = None,
    ) -> None:
        super().__init__(info, rewards=rewards, reward_weights=reward_weights)
        self.needs = self.needs_for({"loss": loss, "reference": reference, "rewards": rewards})
        self._method = _method_of(loss)
        self._loss = loss
        if beta is not None:
            require(self._method is not None, "task.beta", beta, "null for a loss of your own, which is not given it")
            require_positive("task.beta", beta)
        if gamma is not None:
            require(loss == "simpo", "task.gamma", gamma, "null unless task.loss is simpo")
            require(type(gamma) in (int, float) and gamma >= 0, "task.gamma", gamma, "a number of at least 0")
        self.beta = beta or (self._method.beta if self._method else 1.0)
        self._gamma = _SIMPO_MARGIN * self.beta if gamma is None else gamma

    @classmethod
    def needs_for(cls, settings: Mapping[str, Any]) -> TaskNeeds:
        loss = settings.get("loss", "dpo")
        allowed = settings.get("reference", True)
        require_loss(loss, _METHODS)
        require(isinstance(allowed, bool), "task.reference", allowed, "true or false")
        needs = super().needs_for(settings)
        if (method := _method_of(loss)) is None:
            return replace(needs, reference=needs.reference and allowed)
        if method.has_reference and not allowed:
            raise UserError(f"task.loss={loss} needs its reference. Leave task.reference out, or choose simpo or orpo.")
        return replace(needs, reference=needs.reference and method.has_reference, learning_rate=method.learning_rate)

    def loss(self, pairs: Pairs) -> PairLoss:
        if self._method is None:
            return self._by_own_function(pairs)
        margin = [self._gamma] if self._method.loss is simpo else []
        return self._method.loss(pairs, self.beta, *margin)

    def _by_own_function(self, pairs: Pairs) -> PairLoss:
        assert self.own_loss
        found = self.own_loss(pairs)
        rewards = pairs.log_ratios() if self.needs.reference else pairs.log_probabilities() / pairs.lengths()
        result = found if isinstance(found, PairLoss) else PairLoss(found, *rewards.unbind(1))
        checked_losses(result.losses, len(rewards), "pair")
        return result


def _method_of(loss: Any) -> _Method | None:
    return _METHODS.get(loss) if isinstance(loss, str) else None

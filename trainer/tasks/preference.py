"""The pass over pairs of a chosen and a rejected answer, which all preference losses share. dpo.py has those."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.compat.transformers import has_extra_loss
from trainer.errors import UserError
from trainer.interfaces.source import source_traits
from trainer.interfaces.task import Setup
from trainer.protocols import Outcome
from trainer.tasks.language.base import CausalTask
from trainer.tasks.language.dropout import turn_off_dropout
from trainer.tasks.language.packing import TokenBatch


@dataclass
class Pairs:
    """The scored answers of a micro-batch. Each method gives a row for each pair: (chosen, rejected)."""

    batch: TokenBatch
    of_model: Tensor  # each scored token's log-probability
    of_reference: Tensor | None

    def log_probabilities(self) -> Tensor:
        """Return each answer's log-probability under the model."""
        return self._by_answer(self.of_model)

    def log_ratios(self) -> Tensor:
        """Return each answer's log-probability under the model, less that under the reference."""
        if self.of_reference is None:
            raise UserError("the loss asks for log_ratios, and this task has no reference. Leave task.reference out.")
        # Subtracting token by token keeps the digits that two long sums would lose.
        return self._by_answer(self.of_model - self.of_reference)

    def lengths(self) -> Tensor:
        """Return each answer's number of scored tokens."""
        return self._by_answer(torch.ones_like(self.of_model))

    def _by_answer(self, values: Tensor) -> Tensor:
        return self.batch.sums(values).view(-1, 2)


class PairLoss(NamedTuple):
    """Each field has a number for each pair. A pair counts as right if its chosen answer has the higher reward."""

    losses: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor


class PreferenceTask(CausalTask, ABC):
    """Scores both answers of each pair, and leaves the loss to a subclass.

    A batch has two rows for each pair, the chosen and then the rejected. A loss that needs no reference sets
    `needs = replace(PreferenceTask.needs, reference=False)`, and then takes neither its memory nor its pass.
    """

    needs = replace(CausalTask.needs, target="preference", reference=True)

    @abstractmethod
    def loss(self, pairs: Pairs) -> PairLoss:
        """Return each pair's loss, and the rewards that the metrics are made from."""

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        if not source_traits(setup.config.data).gives_chats:
            raise UserError(f"{type(self).__name__} needs the pairs of data=chats. Start from experiment=dpo.")
        super().prepare(model, setup)

    def set_modes(self, model: nn.Module) -> None:
        """Turn dropout off, as a pair's two answers, or the model and its reference, would differ by chance."""
        turn_off_dropout(model, type(self).__name__)

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        rows = self.arrange(batch, model)
        of_reference = self.under_reference(model, rows) if self.needs.reference else None
        of_model, router_loss = self.per_token(model, rows, model.training and has_extra_loss(model))
        losses, chosen, rejected = self.loss(Pairs(rows, of_model, of_reference))
        loss = losses.sum()
        if router_loss is not None:
            loss = loss + router_loss * len(losses)
        margins = chosen.detach() - rejected.detach()
        figures = {"accuracy": margins > 0, "margin": margins, "reward_chosen": chosen, "reward_rejected": rejected}
        return Outcome(loss, len(losses), {name: values.detach().sum() for name, values in figures.items()})

"""The pass over pairs of a chosen and a rejected answer, which all preference losses share.

A new loss is a subclass of `PreferenceTask` with one method, `loss`, and a file in configs/task/. See dpo.py.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.compat.peft import adapter_layers, adapters_off, has_adapters
from trainer.compat.transformers import has_extra_loss
from trainer.errors import UserError
from trainer.interfaces.source import source_traits
from trainer.interfaces.task import Setup
from trainer.protocols import Outcome
from trainer.tasks.language.base import CausalTask, scored_in
from trainer.tasks.language.packing import TokenBatch

_DROPOUT_RATES = ("dropout", "layerdrop", "hidden_dropout", "activation_dropout")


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
        assert self.of_reference is not None, "this task's `needs` ask for no reference"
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
        for module in model.modules():
            # transformers recomputes a block only in training mode.
            module.training = module is model or getattr(module, "gradient_checkpointing", False) is True
            if module.training and _drops_by_itself(module):
                raise UserError(
                    f"{type(self).__name__} cannot turn this model's dropout off under model.gradient_checkpointing. "
                    "Use train.activation_checkpointing=true."
                )

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        rows = self.arrange(batch, model)
        of_reference = self._under_reference(model, rows) if self.needs.reference else None
        of_model, router_loss = self._per_token(model, rows, model.training and has_extra_loss(model))
        losses, chosen, rejected = self.loss(Pairs(rows, of_model, of_reference))
        loss = losses.sum()
        if router_loss is not None:
            loss = loss + router_loss * len(losses)
        margins = chosen.detach() - rejected.detach()
        figures = {"accuracy": margins > 0, "margin": margins, "reward_chosen": chosen, "reward_rejected": rejected}
        return Outcome(loss, len(losses), {name: values.detach().sum() for name, values in figures.items()})

    @torch.no_grad()
    def _under_reference(self, model: nn.Module, rows: TokenBatch) -> Tensor:
        """A model with adapters has no copy. Without them it is its own reference."""
        if self.reference is not None:
            return self._per_token(self.reference, rows)[0]
        layers = adapter_layers(model)
        if has_adapters(model) and not layers:
            raise UserError(
                f"{type(self).__name__} can turn off only adapters that are layers, such as LoRA's. "
                "Use model.lora_rank."
            )
        with adapters_off(layers):
            return self._per_token(model, rows)[0]

    def _per_token(self, model: Any, rows: TokenBatch, with_router: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return each scored token's log-probability, and if asked the loss that balances a mixture's experts."""
        if self._head:
            return self._head.score(model, rows, with_router)
        output = rows.run(model)
        balance = getattr(output, "aux_loss", None) if with_router else None
        weighted = None if balance is None else model.config.get_text_config().router_aux_loss_coef * balance
        return scored_in(output.logits, rows), weighted


def _drops_by_itself(module: nn.Module) -> bool:
    """Whether the module has a rate of dropout of its own, in place of an nn.Dropout that could be in eval mode."""
    rates = (getattr(module, name, None) for name in _DROPOUT_RATES)
    return any(isinstance(rate, float) and rate for rate in rates)

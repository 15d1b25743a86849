"""Stands in for a Head where the model's output layer cannot run on the scored tokens alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from trainer.errors import UserError
from trainer.tasks.language.head import LazyLogits
from trainer.tasks.language.log_probabilities import Scored, scored_by
from trainer.tasks.language.packing import TokenBatch


class AllLogits(NamedTuple):
    """Has the methods of Head, and lets the model compute the logits of all tokens."""

    temperature: float = 1.0

    def at(self, temperature: float) -> "AllLogits":
        return AllLogits(temperature)

    def score(self, model: Any, rows: TokenBatch, with_terms: bool = False) -> tuple[Scored, Any]:
        return self.apply(model, rows, lambda lazy: scored_by(lazy.project(lazy.hidden), rows.targets), with_terms)

    def for_later(self, model: Any, rows: TokenBatch, copies_weights: bool) -> LazyLogits:
        return self.apply(model, rows, lambda lazy: lazy, with_terms=False)[0]

    def apply(self, model: Any, rows: TokenBatch, use: Callable[[LazyLogits], Any], with_terms: bool) -> Any:
        """The terms are the loss that balances a mixture's experts."""
        output = rows.run(model)
        if output.logits.shape[:2] != rows.inputs["input_ids"].shape:
            raise UserError("only task=causal_lm can train a learned prompt. Use model.lora_rank.")
        balance = getattr(output, "aux_loss", None) if with_terms else None
        weighted = None if balance is None else model.config.get_text_config().router_aux_loss_coef * balance
        return use(LazyLogits(output.logits.flatten(0, 1)[rows.places], self._widened)), weighted

    def _widened(self, logits: Tensor) -> Tensor:
        return logits.float() if self.temperature == 1 else logits.float() / self.temperature

"""Next-token prediction for a transformers model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.compat.transformers import has_extra_loss
from trainer.protocols import IGNORED_LABEL, DataInfo, Outcome
from trainer.tasks.language.base import CausalTask
from trainer.tasks.language.functions import checked_losses, require_loss
from trainer.tasks.language.log_probabilities import Scored, scored_by
from trainer.tasks.language.packing import TokenBatch
from trainer.tasks.language.tokens import Tokens
from trainer.tasks.scores import perplexity

_USUAL_LOSS = "cross_entropy"


class CausalLM(CausalTask):
    """task=causal_lm: the cross-entropy of each scored token, for plain text and for chats."""

    def __init__(
        self,
        info: DataInfo,
        ignore_extras: bool = False,
        loss: Any = _USUAL_LOSS,
        rewards: Any = None,
        reward_weights: list[float] | None = None,
    ) -> None:
        super().__init__(info, ignore_extras, rewards, reward_weights)
        require_loss(loss, [_USUAL_LOSS])
        self._loss = loss

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        rows = self.arrange(batch, model)
        with_terms = model.training and has_extra_loss(model)
        if self._head:
            scored, terms = self._head.score(model, rows, with_terms)
        else:
            rows, scored, terms = _from_all_logits(model, rows, with_terms)
        found = scored.log_probabilities
        count = torch.ones_like(rows.targets).sum()
        figures = {"token_accuracy": scored.is_likeliest.sum()}
        if self.own_loss:
            loss = checked_losses(self.own_loss(Tokens(rows, found)), len(found), "token").sum()
            figures["text_loss"] = -found.detach().sum()
        else:
            loss = -found.sum()
        return Outcome(loss if terms is None else loss + terms * count, count, figures)

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(means.get("text_loss", means["loss"]))}


def _from_all_logits(model: nn.Module, rows: TokenBatch, with_terms: bool) -> tuple[TokenBatch, Scored, Tensor | None]:
    """Return the batch as it was scored, its scores, and the terms that the model adds to its own mean loss."""
    output = rows.run(model, **({"labels": _labels_of(rows)} if with_terms else {}))
    logits = output.logits
    width = rows.labels.shape[1]
    if logits.shape[1] > width:  # prompt tuning puts tokens first, whose last predicts the text's first
        logits = logits[:, -width - 1 : -1]
        rows = TokenBatch.of(rows.inputs, rows.labels, rows.labels, None)
    scored = scored_by(logits.flatten(0, 1)[rows.places].float(), rows.targets)
    if not with_terms or not len(rows.targets):
        return rows, scored, None
    return rows, scored, output.loss + scored.log_probabilities.mean()


def _labels_of(rows: TokenBatch) -> Tensor:
    targets = rows.labels.new_full((rows.labels.numel(),), IGNORED_LABEL).index_copy(0, rows.slots, rows.targets)
    return functional.pad(targets.view(rows.labels.shape)[:, :-1], (1, 0), value=IGNORED_LABEL)

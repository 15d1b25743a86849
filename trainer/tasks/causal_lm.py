"""Next-token prediction for a transformers model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.compat.transformers import has_extra_loss
from trainer.protocols import IGNORED_LABEL, Outcome
from trainer.tasks.language.base import CausalTask, scored_in
from trainer.tasks.language.packing import TokenBatch
from trainer.tasks.scores import perplexity


class CausalLM(CausalTask):
    """task=causal_lm: the cross-entropy of each scored token, for plain text and for chats."""

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        rows = self.arrange(batch, model)
        count = torch.ones_like(rows.targets).sum()
        with_terms = model.training and has_extra_loss(model)
        if self._head:
            found, terms = self._head.score(model, rows, with_terms)
            return Outcome(terms * count - found.sum() if with_terms else -found.sum(), count)
        if with_terms:
            return Outcome(_models_own_loss(model, rows, count), count)
        logits = rows.run(model).logits
        width = rows.labels.shape[1]
        if logits.shape[1] > width:  # prompt tuning puts tokens first, whose last predicts the text's first
            logits = logits[:, -width - 1 : -1].flatten(0, 1).float()
            labels = rows.labels.flatten()
            return Outcome(functional.cross_entropy(logits, labels, reduction="sum"), (labels != IGNORED_LABEL).sum())
        return Outcome(-scored_in(logits, rows).sum(), count)

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(means["loss"])}


def _models_own_loss(model: nn.Module, rows: TokenBatch, count: Tensor) -> Tensor:
    """Let the model compute its loss, with the terms that it adds, and turn that mean into a sum."""
    targets = rows.labels.new_full((rows.labels.numel(),), IGNORED_LABEL).index_copy(0, rows.slots, rows.targets)
    labels = functional.pad(targets.view(rows.labels.shape)[:, :-1], (1, 0), value=IGNORED_LABEL)
    return torch.where(count > 0, rows.run(model, labels=labels).loss, 0.0) * count

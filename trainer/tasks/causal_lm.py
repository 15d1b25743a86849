"""Next-token prediction for a transformers model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainer.data.tokens.tokenizer import Tokenizing
from trainer.errors import UserError
from trainer.protocols import IGNORED_LABEL, DataInfo, Outcome, report_progress
from trainer.tasks.scores import perplexity


class CausalLM:
    """As in transformers, a batch's `labels` are aligned with its `input_ids`, and the task shifts them by one."""

    built_in, target_kind = True, "text"

    def __init__(self, info: DataInfo) -> None:
        self._info = info

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise UserError("task=causal_lm needs samples with input_ids. Start from experiment=causal_lm.")
        tokens, mask = batch["input_ids"], batch.get("attention_mask")
        labels = batch.get("labels", tokens)
        labels = labels if mask is None else labels.masked_fill(mask == 0, IGNORED_LABEL)
        # Shifting the labels and not the logits avoids a copy of the largest tensor of the step.
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL).flatten()
        logits = model(input_ids=tokens, attention_mask=mask, use_cache=False).logits
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="sum")
        return Outcome(loss, (targets != IGNORED_LABEL).sum())

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(means["loss"])}

    def continue_text(self, model: Any, prompt: str, count: int, temperature: float, seed: int) -> str:
        """Return the prompt followed by up to `count` generated tokens."""
        tokenizing = Tokenizing.of(self._info, None)
        tokenizer, given = tokenizing.tokenizer, tokenizing.opening + tokenizing.bare([prompt])[0] or tokenizing.closing
        if not 0 < len(given) < (limit := tokenizer.model_max_length):
            raise UserError(f"input has {len(given)} tokens, and a prompt for this model must have 1 to {limit - 1}.")
        tokens = torch.tensor([given], device=next(model.parameters()).device)
        torch.manual_seed(seed)
        (tokens,) = model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=min(count, limit - len(given)),
            pad_token_id=tokenizer.eos_token_id,
            logits_processor=[_as_progress],
            **({"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}),
        )
        # Decoded alone, the first new word could lose the space before it.
        before, after = (tokenizer.decode(part, skip_special_tokens=True) for part in (given, tokens))
        return prompt + after[len(before) :]


def _as_progress(_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    report_progress()
    return scores

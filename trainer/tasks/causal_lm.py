"""Next-token prediction for a transformers model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainer.data.tokenizing import Tokenizing
from trainer.errors import UserError
from trainer.protocols import IGNORED_LABEL, DataInfo, Outcome, report_progress
from trainer.tasks.language_model import draw_token
from trainer.tasks.scores import perplexity


class CausalLM:
    """Batches are as transformers has them: `labels` lie under their own `input_ids`, and are shifted here."""

    def __init__(self, info: DataInfo) -> None:
        self._info = info

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise UserError("task=causal_lm needs samples with input_ids. Start from experiment=causal_lm.")
        tokens, mask = batch["input_ids"], batch.get("attention_mask")
        labels = batch.get("labels", tokens)
        labels = labels if mask is None else labels.masked_fill(mask == 0, IGNORED_LABEL)
        # Shifting the labels and not the logits spares a copy of the largest tensor of the step.
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL).flatten()
        logits = model(input_ids=tokens, attention_mask=mask, use_cache=False).logits
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="sum")
        return Outcome(loss, (targets != IGNORED_LABEL).sum())

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(means["loss"])}

    @torch.no_grad()
    def continue_text(self, model: nn.Module, prompt: str, count: int, temperature: float, seed: int) -> str:
        """The prompt and up to `count` more tokens."""
        tokenizing, generator = Tokenizing.of(self._info, None), torch.Generator().manual_seed(seed)
        tokenizer, device = tokenizing.tokenizer, next(model.parameters()).device
        given = tokenizing.opening + tokenizing.bare([prompt])[0] or tokenizing.closing
        room = tokenizer.model_max_length - len(given)
        if room < 0 or not given:
            raise UserError(f"input has {len(given)} tokens, and the model takes 1 to {tokenizer.model_max_length}.")
        tokens, past = list(given), None
        for _ in range(min(count, room + 1)):
            unseen = torch.tensor([tokens if past is None else tokens[-1:]], device=device)
            output = model(input_ids=unseen, past_key_values=past, use_cache=True)
            token, past = draw_token(output.logits[0, -1], temperature, generator), output.get("past_key_values")
            if token in tokenizing.closing:
                break
            tokens.append(token)
            report_progress()
        # Decoded alone, the first new word could lose the blank before it.
        before, after = (tokenizer.decode(part, skip_special_tokens=True) for part in (given, tokens))
        return prompt + after[len(before) :]

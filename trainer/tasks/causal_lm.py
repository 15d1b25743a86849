"""Next-token prediction for a transformers model."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainer.compat import uncompiled
from trainer.config.schema import RULES
from trainer.data.tokens.collation import LOSS_MASKS
from trainer.data.tokens.tokenizer import Tokenizing
from trainer.errors import UserError, some
from trainer.protocols import IGNORED_LABEL, DataInfo, Outcome, report_progress
from trainer.tasks.notices import WarnsOnce
from trainer.tasks.scores import perplexity

_USUAL_KEYS = {"input_ids", "attention_mask", "labels"}
_PACKING_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "shift_labels")


def has_extra_loss(model: Any) -> bool:
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    return bool(getattr(config, "output_router_logits", False) or getattr(config, "z_loss_coefficient", 0))


class CausalLM(WarnsOnce):
    """As in transformers, a batch's `labels` are aligned with its `input_ids`, and the task shifts them by one."""

    built_in, target_kind = True, "text"
    _rules = 1  # a task that an earlier release pickled has none of its own

    def __init__(self, info: DataInfo, rules: int = RULES) -> None:
        self._info, self._rules = info, rules

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise UserError("task=causal_lm needs samples with input_ids. Start from experiment=causal_lm.")
        batch = self._usable(batch, model)
        tokens, mask = batch.pop("input_ids"), batch.pop("attention_mask", None)
        labels = batch.pop("labels", tokens)
        positions = batch.get("position_ids")  # where they begin again, a text begins that nothing predicts
        for scored in (mask, positions, *(batch.pop(name, None) for name in LOSS_MASKS)):
            if scored is not None and scored.shape == labels.shape:
                labels = labels.masked_fill(scored == 0, IGNORED_LABEL)
        if mask is not None and mask.shape == tokens.shape:  # the pad token may have no embedding
            tokens = tokens.masked_fill(mask == 0, 0)
        # Shifting the labels and not the logits avoids a copy of the largest tensor of the step.
        targets = batch.pop("shift_labels", functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL))
        inputs, count = (
            {**batch, "input_ids": tokens, "attention_mask": mask, "use_cache": False},
            (targets != IGNORED_LABEL).sum(),
        )
        if model.training and self._has_own_terms(model):
            mean = model(**inputs, labels=functional.pad(targets[:, :-1], (1, 0), value=IGNORED_LABEL)).loss
            return Outcome(torch.where(count > 0, mean, 0.0) * count, count)
        logits = model(**inputs).logits
        if logits.shape[1] > tokens.shape[1]:  # prompt tuning puts tokens first, whose last predicts the text's first
            logits, targets = logits[:, -tokens.shape[1] - 1 : -1], labels
            count = (targets != IGNORED_LABEL).sum()
        return Outcome(
            functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum"), count
        )

    def _usable(self, batch: Mapping[str, Any], model: Any) -> dict[str, Any]:
        """Keep the keys that the task or the model reads. A model takes any other without a word, so warn of those."""
        if not (others := batch.keys() - _USUAL_KEYS):
            return dict(batch)
        bare = uncompiled(model)
        bare = bare.get_base_model() if hasattr(bare, "get_base_model") else bare
        known = others & {*inspect.signature(bare.forward).parameters, *LOSS_MASKS, *_PACKING_KEYS}
        if known and self._rules == 1:
            self.warn_once(f"this run goes on without the samples' {some(sorted(known))}. New runs use it.")
        if unused := sorted(key for key in others - known - {"token_type_ids"} if torch.is_tensor(batch[key])):
            self.warn_once(f"the samples' {some(unused)} is not used. If the loss needs it, use task=custom.")
        return {key: value for key, value in batch.items() if key in _USUAL_KEYS or (key in known and self._rules > 1)}

    def _has_own_terms(self, model: Any) -> bool:
        """Whether the model's config adds terms to the cross-entropy, as a router's balancing loss is."""
        if not has_extra_loss(model):
            return False
        if self._rules == 1:
            self.warn_once("this run goes on without the router's loss. New runs add it, as the model's config says.")
        return self._rules > 1

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(means["loss"])}

    def continue_text(self, model: Any, prompt: str, count: int, temperature: float, seed: int) -> str:
        """Return the prompt followed by up to `count` generated tokens."""
        tokenizing = Tokenizing.of(self._info, None, self._rules)
        tokenizer, given = tokenizing.tokenizer, tokenizing.opened(tokenizing.bare([prompt])[0]) or tokenizing.closing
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

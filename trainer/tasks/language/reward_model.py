"""Reads a reward model's score for each text, at the token where transformers reads it for a text alone."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.compat.peft import bare_model
from trainer.errors import UserError
from trainer.interfaces.data_inputs import BadSample
from trainer.protocols import IGNORED_LABEL
from trainer.tasks.language.generation import padded
from trainer.tasks.language.packing import Packing, TokenBatch
from trainer.text.chat.encoding import conversation_tokens
from trainer.text.chat.layouts import Example
from trainer.text.chat.template import ChatTemplate
from trainer.text.tokenizer import Tokenizing

_TOKENS_AT_ONCE = 8192


def token_head(model: Any) -> Any:
    """Return the layer by which a decoder scores every token. An encoder has none, and scores the whole text."""
    return getattr(bare_model(model), "score", None)


def _pad_token(model: Any) -> int | None:
    return bare_model(model).config.get_text_config().pad_token_id


def _last_tokens(model: Any, tokens: Tensor, mask: Tensor) -> Tensor:
    """Mark each row's last token that is not the pad token, which may also be the one that ends a text."""
    pad = _pad_token(model)
    counts = mask.bool() if pad is None else mask.bool() & (tokens != pad)
    places = torch.arange(tokens.shape[1], device=tokens.device)
    return places == (places * counts).amax(1, keepdim=True)


def head_inputs(model: Any, rows: TokenBatch) -> Tensor:
    """Return the hidden state of every token, for the trial of packing."""
    found = []
    with token_head(model).register_forward_hook(lambda _module, inputs, _output: found.append(inputs[0])):
        rows.run(model)
    return found[0]


def scores_of(model: Any, rows: TokenBatch) -> Tensor:
    """Return a score for each sequence. The batch comes from `as_scored`."""
    head = token_head(model)
    if head is None:
        return model(**rows.inputs).logits[:, 0].float()
    found = []
    with head.register_forward_hook(lambda _module, _inputs, output: found.append(output)):
        rows.run(model)
    return found[0].flatten().index_select(0, rows.places).float()


def as_scored(model: Any, inputs: Mapping[str, Tensor], packing: Packing | None) -> TokenBatch:
    """Turn texts that are padded on the right into a batch for `scores_of`."""
    tokens = inputs["input_ids"]
    mask = inputs["attention_mask"]
    targets = torch.where(_last_tokens(model, tokens, mask), 0, IGNORED_LABEL)
    tokens = tokens.masked_fill(mask == 0, _pad_token(model) or 0)
    return TokenBatch.of({"input_ids": tokens, "attention_mask": mask}, tokens, targets, packing)


class TextScorer:
    """Scores prompts with their answers, tokenised as experiment=reward tokenises them."""

    def __init__(self, model: Any, tokenizer: Any, name: str) -> None:
        if (outputs := bare_model(model).config.num_labels) != 1:
            raise UserError(f"{name} has {outputs} outputs, and a reward model has one. Wrap it in a function.")
        self.model = model
        self._tokenizing = Tokenizing(tokenizer, tokenizer.model_max_length)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not self._tokenizing.tokenizer.chat_template:
            raise BadSample("it is a conversation, and the reward model has no chat template.")
        return ChatTemplate(self._tokenizing.tokenizer)

    def tokens(self, prompt: Example, answer: str) -> list[int]:
        if "messages" in prompt:
            return self.tokens_of(
                {**prompt, "messages": [*prompt["messages"], {"role": "assistant", "content": answer}]}
            )
        return self.tokens_of({"text": prompt["prompt"] + answer})

    def tokens_of(self, example: Example) -> list[int]:
        """A text that is too long for the model loses its beginning, as the answer is at its end."""
        tokenizing = self._tokenizing
        if "messages" in example:
            tokens = conversation_tokens(self._template, example)
        else:
            text = example["text"] if "text" in example else example["prompt"] + example["completion"]
            tokens = tokenizing.closed(tokenizing.opened(tokenizing.bare([text])[0]))
        if (excess := len(tokens) - tokenizing.max_length) > 0:
            del tokens[len(tokenizing.opening) : len(tokenizing.opening) + excess]
        return tokens

    def scores(self, texts: list[list[int]]) -> list[float]:
        device = next(self.model.parameters()).device
        # With no pad token, transformers refuses a batch.
        rows = max(_TOKENS_AT_ONCE // max(map(len, texts)), 1) if _pad_token(self.model) is not None else 1
        found = []
        for start in range(0, len(texts), rows):
            inputs = {name: each.to(device) for name, each in padded(texts[start : start + rows], 0, "right").items()}
            found += scores_of(self.model, as_scored(self.model, inputs, None)).tolist()
        return found

"""Makes a model's embeddings, its padding and its end of generation agree with its tokenizer."""

import copy
import logging
import re
from typing import Any

import torch

from trainer import deferred
from trainer.compat.transformers import end_tokens
from trainer.errors import UserError
from trainer.models.hub.configuring import context_of
from trainer.text.tokenizer import added_around

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 1024
_ALIKE = 0.25  # of the usual distance between a row and the mean row
# Models come with spare tokens in these forms, which no text has. Training a row slows every step.
_PLACEHOLDER = re.compile(r"<\|.*\|>|.*\d\W*")


def fit_tokenizer(tokenizer: Any, config: Any, is_classifier: bool) -> None:
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # missing files give an empty tokenizer
        raise UserError(f"{tokenizer.name_or_path} has no tokenizer. Save one there: tokenizer.save_pretrained.")
    text = config.get_text_config()
    if positions := context_of(config):
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
    # On the left, padding would shift the positions, and a sample's result would depend on its neighbours.
    if getattr(config, "summary_type", None) != "last":
        tokenizer.padding_side = "right"
    if is_classifier:
        _choose_padding(tokenizer, config)
    # A language model never looks at its padding, so that token alone needs no row.
    needed = len(tokenizer)
    if not is_classifier and _pads_with_last_token(tokenizer):
        needed -= 1
    size = getattr(text, "vocab_size", None) or needed
    if needed > size:
        log.info(
            "the tokenizer has %d more tokens than the model, which gets a new row for each", len(tokenizer) - size
        )
        text.vocab_size = len(tokenizer)


def _pads_with_last_token(tokenizer: Any) -> bool:
    return tokenizer.pad_token_id == len(tokenizer) - 1 != tokenizer.eos_token_id


def _choose_padding(tokenizer: Any, config: Any) -> None:
    """A decoder's head reads the last token that is not padding, so the pad token must not be what ends a text."""
    text = config.get_text_config()
    ending = added_around(tokenizer)[1][-1:]
    published = getattr(text, "pad_token_id", None)
    chosen = tokenizer.pad_token_id
    if chosen is None and isinstance(published, int) and 0 <= published < len(tokenizer):
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(published)
    elif chosen is None or (published is None and [chosen] == ending):
        choices = (tokenizer.eos_token_id, tokenizer.unk_token_id, *tokenizer.all_special_ids, 0, 1)
        chosen = next(token for token in choices if token is not None and [token] != ending)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(chosen)
    config.pad_token_id = text.pad_token_id = tokenizer.pad_token_id


def with_size(config: Any, size: Any) -> Any:
    """Return a copy of the config for a vocabulary of this size."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    text.vocab_size = size
    if (getattr(text, "pad_token_id", None) or 0) >= size:
        text.pad_token_id = None
    return config


@torch.no_grad()
def resize_embeddings(model: Any, config: Any) -> list[int]:
    """Give the model the config's vocabulary, and return the new tokens. Each begins as the mean of the old ones."""
    own = model.config.get_text_config()
    wanted = config.get_text_config()
    old = own.vocab_size
    size = wanted.vocab_size
    own.pad_token_id = getattr(wanted, "pad_token_id", None)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        deferred.fill(layer.weight)
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for parameter in layer.parameters():
            parameter[old:] = parameter[:old].mean(0, dtype=torch.float64)
    return list(range(old, size))


@torch.no_grad()
def untrained_tokens(model: Any, tokenizer: Any, of_template: list[int]) -> list[int]:
    """Return the tokens that training will meet and pretraining has not: the template's, the end, and added words.

    Such a token's row is all but zero, or the mean, or that of another unused token, as all those get the same updates.
    """
    added = tokenizer.added_tokens_decoder
    words = [token for token, entry in added.items() if not entry.special and not _PLACEHOLDER.fullmatch(entry.content)]
    found = set()
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        table = layer.weight.deferred_values if deferred.is_placeholder(layer.weight) else layer.weight
        asked = [token for token in {*of_template, *words, tokenizer.eos_token_id} if token in range(len(table))]
        spare = [token for token in {*added, *asked, *range(len(tokenizer), len(table))} if token < len(table)]
        usual = table[:: len(table) // _SAMPLED_ROWS + 1].float()
        mean = usual.mean(0, keepdim=True)
        others = torch.cat([table[spare].float(), mean, torch.zeros_like(mean)])
        nearest = torch.cdist(table[asked].float(), others).topk(2, largest=False).values[:, 1]  # the first is itself
        limit = _ALIKE * (usual - mean).norm(dim=1).quantile(0.75)
        found |= {token for token, distance in zip(asked, nearest, strict=True) if distance < limit}
    return sorted(found)


def stop_at_end_of_text(generation: Any, tokenizer: Any, of_turns: list[int]) -> bool:
    """Make generation stop at the tokens that training ends a text or a turn with. Return whether that is a change."""
    known = end_tokens(generation)
    if new := [token for token in dict.fromkeys([*of_turns, tokenizer.eos_token_id]) if token not in (None, *known)]:
        generation.eos_token_id = [*new, *known]
    return bool(new)

"""model.tokenizer: a tokenizer from another place than the model."""

import os
from contextlib import suppress
from typing import Any

from trainer.errors import UserError, first_line
from trainer.models.hub.pretrained import Pretrained

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOS>", "[SEP]")
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def open_tokenizer(name: str, allows_code: bool) -> Any:
    """`name` is a name on the hub, a folder, or the one file that the tokenizers package saves."""
    import transformers

    try:
        if not os.path.isfile(name):
            return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=allows_code)
        folder = os.path.dirname(name)
        if os.path.basename(name) == "tokenizer.json" and os.path.exists(os.path.join(folder, "tokenizer_config.json")):
            return open_tokenizer(folder, allows_code)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=name)
    except UserError:
        raise
    except Exception as error:  # the tokenizers package raises a bare Exception
        raise UserError(
            f"cannot load model.tokenizer={name} ({first_line(error)[:200]}). Name a model on the hub, a folder that "
            "save_pretrained wrote, or a tokenizer.json."
        ) from None
    known = tokenizer.get_vocab()
    tokenizer.add_special_tokens({"eos_token": next((end for end in _USUAL_ENDS if end in known), _USUAL_ENDS[0])})
    return tokenizer


def refuse_other_numbers(tokenizer: Any, hub: Pretrained) -> None:
    """Published weights know each token by its number, so the tokenizer may only add to the model's own."""
    import transformers

    own: dict[str, int] = {}
    with suppress(OSError, ValueError, TypeError):  # the model may have none
        published = transformers.AutoTokenizer.from_pretrained(hub.folder, trust_remote_code=hub.origin.allows_code)
        own = published.get_vocab() if len(published) > len(published.all_special_ids) + 1 else {}
    given = tokenizer.get_vocab()
    if moved := sum(given.get(token) != number for token, number in own.items()):
        raise UserError(
            f"model.tokenizer lacks {moved:,} of the model's {len(own):,} tokens or gives them other numbers, so the "
            "published weights would read nonsense. To train from the start, set model.pretrained=false."
        )


def fit_config(config: Any, tokenizer: Any, keeps_size: bool) -> None:
    """Make the config of a model that begins at random describe this tokenizer."""
    text = config.get_text_config()
    if not keeps_size:
        text.vocab_size = len(tokenizer)
    starts_with = getattr(config, "decoder_start_token_id", None)
    for name in _SPECIAL_IDS:
        if starts_with is not None and getattr(text, name, None) == starts_with:
            own = getattr(tokenizer, name)
            config.decoder_start_token_id = tokenizer.eos_token_id if own is None else own
    for name in _SPECIAL_IDS:
        # An embedding's row for padding is never trained, and the end of a text must be.
        is_end = name == "pad_token_id" and tokenizer.pad_token_id == tokenizer.eos_token_id and starts_with is None
        if hasattr(text, name):
            setattr(text, name, None if is_end else getattr(tokenizer, name))

"""Gives a tokenizer the chat template that a run trains with, and the tokens that it needs."""

import logging
import re
from typing import Any

from trainer.data.chat.template import DEFAULT, ChatTemplate
from trainer.data.tokens.tokenizer import added_around

log = logging.getLogger(__name__)


def install_template(tokenizer: Any, text: str) -> list[int]:
    """`text` is the user's template, or empty for the model's. Return the tokens that end a turn."""
    is_new = bool(text) or not tokenizer.chat_template
    if is_new and not text:
        log.info("the model has no chat template, so it learns ChatML. To choose another, set data.chat_template.")
    if is_new:
        begins = tokenizer.bos_token_id is not None and added_around(tokenizer)[0] == [tokenizer.bos_token_id]
        tokenizer.chat_template = text or "{{- bos_token }}" * begins + DEFAULT
    template = ChatTemplate(tokenizer)
    wanted = [*(token for token in template.control_tokens() if re.fullmatch(r"<\|.+\|>", token)), *template.ends]
    missing = [token for token in dict.fromkeys(wanted) if token not in tokenizer.added_tokens_encoder]
    if is_new and missing:
        tokenizer.add_tokens(missing, special_tokens=True)
    if tokenizer.pad_token is None:  # generating in a batch needs one
        tokenizer.pad_token = tokenizer.eos_token
    return template.stop_tokens()


def stop_strings(tokenizer: Any) -> list[str]:
    """Return what ends a turn in the template and is no token, so that generation can know it only as text."""
    known = tokenizer.get_vocab()
    return [end for end in ChatTemplate(tokenizer).ends if end not in known]


def template_tokens(tokenizer: Any) -> list[int]:
    """Return the tokens by which the template marks its turns."""
    template, added = ChatTemplate(tokenizer), tokenizer.added_tokens_encoder
    return [added[token] for token in (*template.control_tokens(), *template.ends) if token in added]

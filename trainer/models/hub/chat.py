"""Gives a tokenizer the chat template that a run trains with, and the tokens that it needs."""

import logging
import re
from typing import Any

from trainer.text.chat.template import DEFAULT, ChatTemplate
from trainer.text.tokenizer import added_around

log = logging.getLogger(__name__)


def install_template(tokenizer: Any, text: str, will_learn: bool) -> list[int]:
    """`text` is the user's template, or empty for the model's. Return the tokens that end a turn.

    `will_learn` says that a run begins, which can teach the model a new token.
    """
    is_new = bool(text) or not tokenizer.chat_template
    if is_new and not text:
        log.info("the model has no chat template, so it learns ChatML. To choose another, set data.chat_template.")
    if is_new:
        begins = tokenizer.bos_token_id is not None and added_around(tokenizer)[0] == [tokenizer.bos_token_id]
        opening = "{{- bos_token }}" if begins else ""
        tokenizer.chat_template = text or opening + DEFAULT
    template = ChatTemplate(tokenizer)
    wanted = [*(token for token in template.control_tokens() if re.fullmatch(r"<\|.+\|>", token)), *template.ends]
    missing = [token for token in dict.fromkeys(wanted) if token not in tokenizer.added_tokens_encoder]
    if is_new and missing:
        tokenizer.add_tokens(missing, special_tokens=True)
    elif will_learn and not template.stop_tokens():  # an export can stop only at a single token
        tokenizer.add_tokens(template.ends, special_tokens=True)
    if tokenizer.pad_token is None:  # generating in a batch needs one
        tokenizer.pad_token = tokenizer.eos_token
    return template.stop_tokens()


def template_tokens(tokenizer: Any) -> list[int]:
    """Return the tokens by which the template marks its turns."""
    template = ChatTemplate(tokenizer)
    added = tokenizer.added_tokens_encoder
    return [added[token] for token in (*template.control_tokens(), *template.ends) if token in added]

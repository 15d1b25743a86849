"""Keeps a message's text from opening or ending a turn.

Before a conversation is rendered, each control token within it gets a stand-in for its first character. Whatever still
reads as a control token afterwards is the template's. No length changes, so a place in the text stays the same.
"""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from trainer.interfaces.data_inputs import BadSample

_PRIVATE_USE = 0x10FF00
_STAND_IN_AS_JSON = "\\udbff\\udf"  # as a template writes it that escapes all but ASCII
_REASONING_TAG = re.compile(r"(?i)[<\[]/?([a-z]+:)?(think|thinking|thought|reasoning)[>\]]")
_TOOL_TAG = re.compile(r"</?([a-z]+:)?(tool_calls?|tool_response|arg_key|arg_value)>")


class Controls:
    """The control tokens of a template and its tokenizer."""

    def __init__(self, tokenizer: Any, ends: list[str]) -> None:
        self._tokenizer = tokenizer
        self._added = {
            number: token
            for number, token in self._tokenizer.added_tokens_decoder.items()
            if token.content in ends or _is_control(token, str(tokenizer.chat_template))
        }
        texts = sorted({*ends, *(token.content for token in self._added.values())}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, texts)))
        firsts = sorted({text[0] for text in texts})
        self._stand_ins = {first: chr(_PRIVATE_USE + number) for number, first in enumerate(firsts)}
        self._originals = str.maketrans({stand_in: first for first, stand_in in self._stand_ins.items()})

    def escaped(self, value: Any) -> Any:
        """Return a copy of messages or tools in which no text reads as a control token."""
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self._disguised(found[0]), value)
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list) else value

    def has_disguises(self, text: str) -> bool:
        return any(stand_in in text for stand_in in self._stand_ins.values())

    def _disguised(self, token: str) -> str:
        return self._stand_ins[token[0]] + token[1:]

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the tokens of a text that was rendered from `escaped` values, and each one's start and stop."""
        if _STAND_IN_AS_JSON in text:
            raise BadSample("a tool or a tool call has a control token of the model's within it. Remove that.")
        if not self.has_disguises(text):
            encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            return encoded["input_ids"], encoded["offset_mapping"]
        # The disguises change sides: the template's tokens get them, and the messages' become what they were.
        backend, real = self._literal_tokenizer
        names = {token.content for token in self._added.values()}
        pieces = re.split(f"({self._pattern.pattern})", text)
        swapped = "".join(self._disguised(p) if p in names else p.translate(self._originals) for p in pieces)
        encoded = backend.encode(swapped, add_special_tokens=False)
        if kept := (set(encoded.ids) - real.keys()) & (self._added.keys() - {self._tokenizer.unk_token_id}):
            name = self._added[kept.pop()].content
            raise BadSample(f"a message has {name}, which this tokenizer can read only as a control token. Remove it.")
        return [real.get(number, number) for number in encoded.ids], encoded.offsets

    @functools.cached_property
    def _literal_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows the control tokens only in disguise, and the real number of each."""
        from tokenizers import Tokenizer

        names = {token.content: number for number, token in self._added.items()}
        described = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in described["added_tokens"]:
            if token["content"] in names:
                token["content"] = self._disguised(token["content"])
        backend: Any = Tokenizer.from_str(json.dumps({**described, "truncation": None, "padding": None}))
        # Added tokens are numbered anew as they are loaded.
        return backend, {backend.token_to_id(token["content"]): token["id"] for token in described["added_tokens"]}


def _is_control(token: Any, source: str) -> bool:
    """Tags that belong within a message, such as <think>, are no control tokens."""
    text = token.content
    if not text.strip() or _REASONING_TAG.fullmatch(text):
        return False
    if text not in source:
        return token.special
    is_looked_for = re.search(rf"""(split|with)\(\\?['"]{re.escape(text)}\\?['"]""", source)
    return not (is_looked_for or _TOOL_TAG.fullmatch(text)) and (token.special or not text[0].isalnum())

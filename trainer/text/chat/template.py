"""A model's own chat template, and what a few trial conversations tell about it."""

import datetime
import functools
import json
import re
from contextlib import suppress
from typing import Any

from trainer.errors import UserError, first_line
from trainer.interfaces.data_inputs import BadSample
from trainer.text.chat.controls import Controls
from trainer.text.chat.messages import IMAGE, REASONING_KEYS, Message

_LIKE_A_TOKEN = r"<[^<>\s]+>|\[/?[A-Z_]+\]|\[\|\w+\|\]"
_LIKE_AN_END = re.compile(r"(?i)end|eo[stm]|</s>|turn\|>")
_QUESTION = "Qqqq"
_ANSWER = "Aaaa"
_NEXT = "Nnnn"
_THOUGHT = "Tttt"
_TRIAL = [
    {"role": role, "content": text} for role, text in (("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT))
]
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"x": _ANSWER}}}
_RESULT = {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": _NEXT}
ANOTHER = "Name another template in data.chat_template."

# ChatML, for a model that has no template.
DEFAULT = """\
{%- if tools %}{{ '<|im_start|>system\\nYou can call these tools:\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>\\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


@functools.cache
def _clock_stopped_at(date: str) -> str:
    """Return a macro that takes the place of `strftime_now`. transformers passes no function to a template."""
    day = datetime.datetime.fromisoformat(date)
    codes = [f"%{flag}{letter}" for letter in "aAbBcdDeFHIjmMpSTUwWxXyYzZ" for flag in ("", "-")]
    filters = "".join(f"|replace('{code}', {json.dumps(day.strftime(code))})" for code in codes)
    return "{% macro strftime_now(pattern) %}{{ pattern" + filters + " }}{% endmacro %}{{ '' }}"


class ChatTemplate:
    """Renders conversations with the tokenizer's template, and knows the tokens that open and end a turn."""

    def __init__(self, tokenizer: Any, date: str | None = None) -> None:
        """A template that prints today's date is given `date`, so that a continued run gets the same tokens."""
        if not tokenizer.chat_template:
            raise UserError("the model's tokenizer has no chat template. Give it one: tokenizer.chat_template = ...")
        self.tokenizer = tokenizer
        self.source = json.dumps(tokenizer.chat_template)
        self._date = date
        self._takes_parts = self._takes_json = False
        self._takes_parts = _ANSWER not in self._trial(_TRIAL)  # templates for images want a list of parts
        try:
            self.render(_TRIAL, {})
        except BadSample as error:
            raise UserError(f"the chat template cannot render a plain conversation: {error} {ANOTHER}") from None
        self._takes_json = not self._trial(self._calling)

    def render(self, messages: list[Message], options: dict[str, Any], opens_answer: bool = False) -> str:
        if self._date:
            source = self.tokenizer.get_chat_template(None, options.get("tools"))
            options = {**options, "chat_template": _clock_stopped_at(self._date) + source}
        adapted = list(map(self._adapted, messages))
        try:
            return self.tokenizer.apply_chat_template(
                adapted, tokenize=False, add_generation_prompt=opens_answer, **options
            )
        except Exception as error:  # a template can raise anything
            raise BadSample(f"the chat template refuses it ({first_line(error)[:200]}).") from None

    def _adapted(self, message: Message) -> Message:
        if "images" in message:
            message = _with_image_parts(message)
        elif self._takes_parts:
            message = {**message, "content": [{"type": "text", "text": message["content"]}]}
        if self._takes_json and "tool_calls" in message:
            message = {**message, "tool_calls": list(map(_with_json_arguments, message["tool_calls"]))}
        return message

    def _trial(self, messages: list[Message], **options: Any) -> str:
        with suppress(BadSample):
            return self.render(messages, options)
        return ""

    @property
    def _calling(self) -> list[Message]:
        return [_TRIAL[0], {"role": "assistant", "content": "", "tool_calls": [_CALL]}]

    @functools.cached_property
    def _reasoning_key(self) -> str | None:
        trials = {key: self._trial([_TRIAL[0], {**_TRIAL[1], key: _THOUGHT}]) for key in REASONING_KEYS}
        return next((key for key, text in trials.items() if _THOUGHT in text), None)

    def with_own_reasoning_key(self, message: Message) -> Message:
        """Formats and templates each have their own name for an answer's reasoning."""
        thoughts = dict.fromkeys(filter(None, map(message.get, REASONING_KEYS)))
        if len(thoughts) != 1 or not self._reasoning_key:
            return message
        others = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        return {**others, self._reasoning_key: next(iter(thoughts))}

    @functools.cached_property
    def header(self) -> str:
        """What the template adds to ask for an answer."""
        return self.render(_TRIAL[:1], {}, True).removeprefix(self.render(_TRIAL[:1], {}))

    @functools.cached_property
    def _token(self) -> str:
        used = [token for token in self.tokenizer.added_tokens_encoder if token.strip() and token in self.source]
        known = sorted(filter(None, {*used, self.tokenizer.eos_token}), key=len, reverse=True)
        return "|".join([*map(re.escape, known), _LIKE_A_TOKEN])

    def control_tokens(self) -> list[str]:
        """Return what looks like a token of its own in a rendered conversation."""
        return list(dict.fromkeys(re.findall(self._token, self.render(_TRIAL, {}, True))))

    def _leading_tokens(self, text: str) -> list[str]:
        run: Any = re.match(rf"(\s*(?:{self._token}))*", text)
        return re.findall(self._token, run[0])

    def _is_end(self, token: str) -> bool:
        return token == self.tokenizer.eos_token or bool(_LIKE_AN_END.search(token))

    @functools.cached_property
    def ends(self) -> list[str]:
        """The tokens that end a turn of the assistant's. They may differ for the last turn, and for a tool call."""
        last, middle = (self._leading_tokens(self._trial(each).partition(_ANSWER)[2]) for each in (_TRIAL[:2], _TRIAL))
        shared = [token for token, other in zip(last, middle, strict=False) if token == other]
        ends = list(filter(self._is_end, shared))[-1:] or shared[:1] or (last and [*last[:1], *middle[:1]])
        if not ends and middle:
            return list(dict.fromkeys([middle[0], self.next_role(after_call=True)]))
        if not ends:
            raise UserError(
                f"the chat template puts no token after an answer, so the model could not learn to stop. {ANOTHER}"
            )
        after_call = re.findall(self._token, self._trial(self._calling).partition(_ANSWER)[2])
        return list(dict.fromkeys([*ends, *(after_call[-1:] if set(ends).isdisjoint(after_call) else ())]))

    @functools.cached_property
    def ends_with_next_role(self) -> bool:
        """GLM has no token that ends a turn. It stops by writing the token that opens the next one."""
        return not self._leading_tokens(self._trial(_TRIAL[:2]).partition(_ANSWER)[2])

    def next_role(self, after_call: bool) -> str:
        """Return the token that opens a tool's result, or else the user's turn."""
        called = self._trial(self._calling)
        answered = self._trial([*self._calling, _RESULT]) if after_call and called else ""
        of_result = self._leading_tokens(answered[len(called) :]) if answered.startswith(called) else []
        return (of_result or self._leading_tokens(self._trial(_TRIAL).partition(_ANSWER)[2]))[0]

    @functools.cached_property
    def controls(self) -> Controls:
        return Controls(self.tokenizer, self.ends)

    def stop_tokens(self) -> list[int]:
        rows = self.tokenizer(self.ends, add_special_tokens=False)["input_ids"]
        return [row[0] for row in rows if len(row) == 1 and row[0] != self.tokenizer.unk_token_id]


def _with_image_parts(message: Message) -> Message:
    if not isinstance(message["images"], int):  # nobody has read them
        raise BadSample("it has an image, which this task cannot take.")
    pieces = [piece for piece in re.split(f"({IMAGE})", message["content"]) if piece]
    if all(piece == IMAGE for piece in pieces):  # the turn is found by a marker in its text
        pieces.append("")
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return {**{key: value for key, value in message.items() if key != "images"}, "content": parts}


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}

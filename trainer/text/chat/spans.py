"""Finds the assistant's turns in a rendered conversation, for any template.

The conversation is rendered a second time, with a marker at the end of each text in it. Where the markers land shows
where each message is, and a missing marker shows that the template drops a part. A turn begins where the template's
prompt for an answer ends, and it ends with the first end token after its last marker.
"""

import bisect
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.interfaces.data_inputs import BadSample
from trainer.text.chat.messages import IMAGE, REASONING_KEYS, Message
from trainer.text.chat.template import ANOTHER, ChatTemplate
from trainer.text.tokenizer import shared_length

_MARKER = re.compile(r"qzqz(\d+)zqzq")
_UNIT = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)
_THOUGHT_ENDS = "</think>"
_UNCLEAR = f"so the assistant's turns cannot be found. {ANOTHER}"


class Part(NamedTuple):
    """One text within a message, which gets a marker of its own."""

    message: int
    kind: str  # content, reasoning or tool call
    text: str


class Marking:
    """A copy of the messages in which each text ends with a numbered marker."""

    def __init__(self, messages: list[Message]) -> None:
        self.parts: list[Part] = []
        self.messages = [self._marked(number, message) for number, message in enumerate(messages)]

    def _marked(self, number: int, message: Message) -> Message:
        marked = dict(message)
        if "images" in message:  # a template may move them, so each text between them has a marker
            texts = message["content"].split(IMAGE)
            has_text = any(text.strip() for text in texts)
            last = self._text(number, "content", texts[-1], is_needed=not has_text)
            return {**marked, "content": IMAGE.join([*(self._text(number, "content", t) for t in texts[:-1]), last])}
        is_answer = message["role"] == "assistant"
        for key in filter(message.get, REASONING_KEYS):
            marked[key] = self._text(number, "reasoning", message[key])
        *thoughts, content = message["content"].split(_THOUGHT_ENDS) if is_answer else [message["content"]]
        pieces = [self._text(number, "reasoning", thought) for thought in thoughts]
        is_needed = message["role"] in ("user", "tool")  # even if it is empty, the next answer is found from it
        marked["content"] = _THOUGHT_ENDS.join([*pieces, self._text(number, "content", content, is_needed)])
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(number, call) for call in message["tool_calls"]]
        return marked

    def _call(self, number: int, call: dict[str, Any]) -> dict[str, Any]:
        name = self._text(number, "tool call", call["function"]["name"])
        arguments = {
            key: self._text(number, "tool call", value) if isinstance(value, str) else value
            for key, value in call["function"]["arguments"].items()
        }
        return {**call, "function": {"name": name, "arguments": arguments}}

    def _text(self, number: int, kind: str, text: str, is_needed: bool = False) -> str:
        # Templates trim blanks, and look at a closing tag, so the marker goes before both.
        body = text.rstrip()
        if (tag := re.search(r"</\w+>$", body)) and tag.start():
            body = body[: tag.start()].rstrip()
        if not is_needed and not body.replace("<think>", "").strip():
            return text
        self.parts.append(Part(number, kind, body))
        return f"{body}qzqz{len(self.parts) - 1}zqzq{text[len(body) :]}"


def _without_markers(marked: str) -> tuple[str, list[tuple[int, int]]]:
    """Return the text, and each marker's place in it with the number of its part."""
    pieces = _MARKER.split(marked)
    places = itertools.accumulate(map(len, pieces[::2]))
    return "".join(pieces[::2]), list(zip(places, map(int, pieces[1::2]), strict=False))


def check_nothing_is_dropped(
    template: ChatTemplate, messages: list[Message], options: dict[str, Any], turns: Sequence[int] = ()
) -> tuple[str, Marking, list[tuple[int, int]], dict[int, list[int]]]:
    """Return the rendered text, its marking, its markers, and for each message the indices of its own among them."""
    text = template.render(messages, options)
    marking = Marking(messages)
    unmarked, markers = _without_markers(template.render(marking.messages, options))
    if unmarked != text:
        raise BadSample(f"the chat template treats it differently when its texts change, {_UNCLEAR}")
    firsts = {part: index for index, (_, part) in reversed(list(enumerate(markers)))}
    own: dict[int, list[int]] = {}
    for number, part in enumerate(marking.parts):
        if number in firsts and (part.kind != "content" or _is_whole(part, messages, text, markers[firsts[number]][0])):
            own.setdefault(part.message, []).append(firsts[number])
        elif part.kind != "reasoning" or part.message in turns:  # when it answers, a model sees no earlier reasoning
            is_earlier = part.kind == "reasoning" and part.message != turns[-1]
            remedy = "Give each answer a row, and set data.train_on=last." if is_earlier else ANOTHER
            if part.kind == "reasoning":
                remedy += " Or remove the reasoning; data.ignore_extras=true ignores a column of it."
            role = messages[part.message]["role"]
            raise BadSample(f"the chat template drops the {part.kind} of message {part.message + 1} ({role}). {remedy}")
    return text, marking, markers, own


def find_spans(
    template: ChatTemplate, messages: list[Message], options: dict[str, Any], turns: list[int]
) -> tuple[str, list[tuple[int, int]]]:
    """Return the rendered text, and the start and the stop in it of each message that `turns` lists."""
    text, marking, markers, own = check_nothing_is_dropped(template, messages, options, turns)
    if template.ends_with_next_role:
        text += template.next_role(after_call="tool_calls" in messages[-1])
    spans = []
    places = [place for place, _ in markers]
    end = re.compile("|".join(map(re.escape, template.ends)))
    for turn in turns:
        if turn not in own:
            raise BadSample(f"message {turn + 1} has only empty tags.")
        first = min(own[turn])
        last = max(own[turn])
        start = _start(template, marking, options, turn=turn, text=text, near=markers[max(first - 1, 0) : first + 1])
        found = end.search(text, places[last])
        stop = found.end() if found else None
        within = markers[first : bisect.bisect_left(places, stop or 0)]
        if stop is None or any(marking.parts[part].message != turn for _, part in within):
            raise BadSample(f"the chat template does not end message {turn + 1} with a token of its own, {_UNCLEAR}")
        spans.append((start, stop))
    return text, spans


def _is_whole(part: Part, messages: list[Message], text: str, place: int) -> bool:
    if messages[part.message]["role"] not in ("user", "assistant") or text.endswith(part.text.lstrip(), 0, place):
        return True
    return "".join(text[:place].split()).endswith("".join(part.text.split()))


def _start(
    template: ChatTemplate, marking: Marking, options: dict[str, Any], turn: int, text: str, near: list[tuple[int, int]]
) -> int:
    """`near` has the marker before the turn, if there is one, and then the turn's first."""
    place, part = near[-1]
    before = near[:-1]
    first_text = marking.parts[part].text.lstrip()
    latest = place - len(first_text) if text.endswith(first_text, 0, place) else place
    if all(message["role"] != "user" for message in marking.messages[:turn]):  # the assistant greets
        earliest = before[0][0] if before else 0
        found = text.rfind(template.header, earliest, latest) if template.header else -1
        if found >= 0:
            return found + len(template.header)
    elif before:
        prompt, markers = _without_markers(template.render(_context(marking.messages, turn), options, True))
        if markers and markers[-1][1] == before[0][1]:
            # The prompt may go on with an opening, such as <think>, which this turn does not have.
            asked = _UNIT.findall(prompt, markers[-1][0])
            given = _UNIT.findall(text, before[0][0], latest)
            return before[0][0] + sum(map(len, asked[: shared_length(asked, given)]))
    raise BadSample(f"the chat template puts no prompt for an answer before message {turn + 1}, {_UNCLEAR}")


def _context(messages: list[Message], turn: int) -> list[Message]:
    """Return the few messages that decide how an answer is asked for. Rendering all would take quadratic time."""
    question, answer = (
        next((n for n in reversed(range(turn)) if messages[n]["role"] == role), -1) for role in ("user", "assistant")
    )
    return messages[question:turn] if question > answer else [messages[question], *messages[answer:turn]]

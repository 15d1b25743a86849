"""Turns examples into tokens and labels."""

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.interfaces.data_inputs import BadSample
from trainer.protocols import IGNORED_LABEL
from trainer.text.chat.layouts import Example, scored_turns
from trainer.text.chat.messages import Message, is_marked_off
from trainer.text.chat.spans import check_nothing_is_dropped, find_spans
from trainer.text.chat.template import ANOTHER, ChatTemplate
from trainer.text.chat.tools import with_shown_tools
from trainer.text.chat.vision import Sequence, Vision
from trainer.text.tokenizer import CHARACTERS_OF_A_TOKEN, Tokenizing, in_words, shared_length

SHORTENED = "shortened"
LEFT_OUT = "left out"


@dataclass
class Encoder:
    """Tokenises examples and labels what is scored. `counts` has how many were shortened or left out."""

    tokenizing: Tokenizing
    train_on: str
    date: str | None = None
    window: int | None = None  # of a long text, if that is less than the longest sample
    vision: Vision | None = None  # if the data has images
    counts: Counter[str] = field(default_factory=Counter)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        if not getattr(self.tokenizing.tokenizer, "is_fast", False):
            raise UserError("the model's tokenizer cannot tell where in a text a token is. Convert it to a fast one.")
        return ChatTemplate(self.tokenizing.tokenizer, self.date)

    def __call__(self, example: Example, sizes: Iterable[tuple[int, int]] = ()) -> list[list[Sequence]]:
        """Return the example's samples: each a sequence, or a chosen and a rejected one. `sizes` are its images'."""
        if sizes and self.vision is None:
            raise BadSample("it has an image, and the run was trained on text alone.")
        growths = list(map(self.vision.growth, sizes)) if self.vision else []
        if "text" in example:
            return [[window] for window in self._windows(example["text"])]
        is_pair = "chosen" in example
        sides = [example["chosen"], example["rejected"]] if is_pair else [example]
        sequences = list(filter(None, [self._sequence(side, is_pair, growths) for side in sides]))
        self.counts[LEFT_OUT] += len(sequences) < len(sides)
        if "margin" in example:
            sequences = [{**sequence, "margin": example["margin"]} for sequence in sequences]
        return [sequences] if len(sequences) == len(sides) else []

    def prompt(self, example: Example) -> list[int]:
        """Return the tokens that the model goes on from."""
        most_characters = CHARACTERS_OF_A_TOKEN * self.tokenizing.max_length
        if "messages" in example:
            return prompt_tokens(self.template, example, most_characters)
        return self.tokenizing.opened(self.tokenizing.bare([example["prompt"][:most_characters]])[0])

    def _sequence(self, example: Example, is_side: bool, growths: list[int]) -> Sequence | None:
        if "expected" in example:
            tokens = self.prompt(example)
            fits = 0 < len(tokens) < self.tokenizing.max_length  # an answer needs room for one token
            return _as_sequence(tokens, [IGNORED_LABEL] * len(tokens)) if fits else None
        if "messages" in example:
            return self._conversation(example, is_side, growths)
        tokens, labels = self._ready(example) if "input_ids" in example else self._completion(example)
        return _as_sequence(tokens, labels) if 0 < len(tokens) <= self.tokenizing.max_length else None

    def _ready(self, example: Example) -> tuple[list[int], list[int]]:
        tokens = example["input_ids"]
        labels = example["labels"]
        size = len(self.tokenizing.tokenizer)
        if odd := [t for t in (*tokens, *(label for label in labels if label != IGNORED_LABEL)) if not 0 <= t < size]:
            raise BadSample(f"it has the token {odd[0]}, and the model's tokenizer has only {size}.")
        return tokens, labels

    def _completion(self, example: Example) -> tuple[list[int], list[int]]:
        tokenizing = self.tokenizing
        text = example["prompt"] + example["completion"]
        if len(text) > CHARACTERS_OF_A_TOKEN * tokenizing.max_length:
            return [], []
        prompt, whole = map(tokenizing.opened, tokenizing.bare([example["prompt"], text]))
        # A token that spans the boundary belongs to the completion.
        shared = 0 if self.train_on == "all" else shared_length(prompt, whole)
        tokens = tokenizing.closed(whole)
        return tokens, [IGNORED_LABEL] * shared + tokens[shared:]

    def _windows(self, text: str) -> list[Sequence]:
        """The windows overlap by one token, so every token but the first is scored once."""
        tokenizing = self.tokenizing
        width = self.window or self.tokenizing.max_length
        tokens = tokenizing.closed(tokenizing.opened([*itertools.chain(*tokenizing.in_passages(in_words(text)))]))
        windows = (tokens[start : start + width] for start in range(0, len(tokens) - 1, width - 1))
        return [_as_sequence(window, window) for window in windows]

    def _conversation(self, chat: Example, is_side: bool, growths: list[int]) -> Sequence | None:
        turns = scored_turns(chat, self.train_on)
        limit = self.tokenizing.max_length
        messages = chat["messages"][: turns[-1] + 1]
        if self.train_on == "all" and any(map(is_marked_off, messages)):
            raise BadSample("a message is marked as not to be learned, and data.train_on=all would score it.")
        if self.train_on == "all" and growths:
            raise BadSample("it has an image, and data.train_on=all would score that. Leave the key out.")
        text, spans = find_spans(self.template, *_prepared(self.template, messages, chat["options"]), turns)
        if is_side:  # DPO's usual sum runs to the end of the text, over the blanks after the end token
            spans[-1] = spans[-1][0], len(text)
        spans = [span for span in spans if span[1] <= CHARACTERS_OF_A_TOKEN * limit]
        if not spans:
            return None
        tokens, offsets = self.template.controls.encode(text[: spans[-1][1]])
        added = np.zeros(0, np.int64)  # up to each token, by the images before it
        if self.vision:
            opened = self.tokenizing.opened(tokens)  # as the processor does
            offsets = [(0, 0)] * (len(opened) - len(tokens)) + list(offsets)
            tokens = opened
        if self.vision and growths:
            is_whole = len(spans) == len(turns)
            count = sum(message.get("images", 0) for message in messages) if is_whole else None
            added = tokens_of_images(self.vision, self.template, text, tokens, growths, count)
        starts, stops = zip(*offsets, strict=True)
        labels = [IGNORED_LABEL] * len(tokens)
        ends = []
        for start, stop in spans:
            first = bisect.bisect_right(stops, start)
            end = bisect.bisect_left(starts, stop)
            if starts[first] < start and tokens[first] in self._added:  # a header that swallows blanks
                first += 1
            labels[first:end] = tokens[first:end]
            if end + added[end - 1 : end].sum() <= limit:
                ends.append(end)
        if not ends or (is_side and len(ends) < len(turns)):
            return None
        self.counts[SHORTENED] += len(ends) < len(turns)
        end = ends[-1]
        sequence = _as_sequence(tokens[:end], (tokens if self.train_on == "all" else labels)[:end])
        return {**sequence, "text": text[: stops[end - 1]], "length": end + added[end - 1]} if growths else sequence

    @functools.cached_property
    def _added(self) -> set[int]:
        return {number for text, number in self.tokenizing.tokenizer.added_tokens_encoder.items() if text.strip()}


def tokens_of_images(
    vision: Vision, template: ChatTemplate, text: str, tokens: list[int], growths: list[int], count: int | None
) -> np.ndarray:
    """Return how many tokens the images add up to each of the template's tokens. `count` images must be among them."""
    if template.controls.has_disguises(text):
        raise BadSample("it has an image, and a control token of the model's within a message. Remove that token.")
    places = vision.places(tokens)
    if len(places) > len(growths) or count not in (None, len(places)):
        raise BadSample(f"it has {count or len(growths)} images, and the chat template shows {len(places)}. {ANOTHER}")
    added = np.zeros(len(tokens), np.int64)
    added[places] = growths[: len(places)]
    return added.cumsum()


def prompt_tokens(template: ChatTemplate, chat: Example, most_characters: int) -> list[int]:
    """Return the tokens that ask for the conversation's next answer."""
    return template.controls.encode(prompt_text(template, chat)[:most_characters])[0]


def prompt_text(template: ChatTemplate, chat: Example) -> str:
    messages, options = _prepared(template, chat["messages"], chat["options"])
    check_nothing_is_dropped(template, messages, options)
    return template.render(messages, options, opens_answer=True)


def conversation_tokens(template: ChatTemplate, chat: Example) -> list[int]:
    """Return the tokens of the whole conversation, as a side of a pair has them."""
    return template.controls.encode(template.render(*_prepared(template, chat["messages"], chat["options"])))[0]


def _prepared(
    template: ChatTemplate, messages: list[Message], options: dict[str, Any]
) -> tuple[list[Message], dict[str, Any]]:
    messages = template.controls.escaped(list(map(template.with_own_reasoning_key, messages)))
    texts: dict[str, Any] = {
        key: template.controls.escaped(options[key]) for key in ("tools", "documents") if key in options
    }
    return messages, with_shown_tools(template, messages, {**options, **texts})


def _as_sequence(tokens: Any, labels: Any) -> Sequence:
    return {"input_ids": np.array(tokens, np.int32), "labels": np.array([IGNORED_LABEL, *labels[1:]], np.int32)}


def describe_counts(counts: dict[str, int], max_length: int) -> list[str]:
    texts = {
        SHORTENED: f"cut after a whole turn to fit data.max_length={max_length}",
        LEFT_OUT: f"left out, since no whole answer fits in data.max_length={max_length}",
    }
    return [f"{counts[key]} {text}" for key, text in texts.items() if counts.get(key)]

"""A language model's answers to conversations, and its continuations of texts."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from trainer.compat.transformers import end_tokens
from trainer.formats.media import File
from trainer.images.decoder import decode_whole, has_image_extension
from trainer.interfaces.data_inputs import BadSample
from trainer.interfaces.task import Setup
from trainer.protocols import IGNORED_LABEL, UnreadableSample
from trainer.tasks.language.generation import Generation, padded, until_stop
from trainer.text.chat.encoding import prompt_text, prompt_tokens, tokens_of_images
from trainer.text.chat.images import images_in_columns, with_images
from trainer.text.chat.layouts import Example, Row, read_question
from trainer.text.chat.template import ChatTemplate
from trainer.text.chat.vision import Sequence, Vision
from trainer.text.questions import folder_of
from trainer.text.tokenizer import CHARACTERS_OF_A_TOKEN, Tokenizing

_SHOWN_TOKENS = 64
_OPENING_TOKENS = 8


@dataclass
class Answers:
    """Turns prompts into tokens and generates what follows, for command=predict and for what a run shows."""

    tokenizing: Tokenizing
    is_chat: bool
    generation: Generation
    columns: tuple[str, ...] = ()
    setup: Setup | None = None
    vision: Vision | None = None  # if the model sees images
    opens: bool = False  # whether a chat with no image begins as the processor would begin it

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizing.tokenizer)

    def ask(self, question: str | Mapping[str, Any]) -> Sequence:
        """Return the prompt for a text, or for a row of a table."""
        tokenizing = self.tokenizing
        limit = self.tokenizing.tokenizer.model_max_length
        is_row = not isinstance(question, str)
        row = Row(question if is_row else {"prompt": question})
        if self.vision and not is_row and has_image_extension(str(question)) and os.path.isfile(str(question)):
            raise BadSample(
                "it is an image with no question. Put both into a table, in the columns image and question."
            )
        given = images_in_columns(row, self.vision is not None, self.columns)
        example = read_question(row, self.columns if is_row else (), self.is_chat, may_be_empty=bool(given))
        example, files = with_images(example, given, folder_of(question))
        if files:
            return self._with_images(example, files)
        text = example.get("prompt") or example.get("messages")
        if not text and (is_row or self.is_chat):
            raise BadSample("it has no prompt.")
        most_characters = CHARACTERS_OF_A_TOKEN * limit
        if self.is_chat:
            tokens = prompt_tokens(self._template, example, most_characters)
            tokens = tokenizing.opened(tokens) if self.opens else tokens
        else:
            tokens = tokenizing.opened(tokenizing.bare([(text or "")[:most_characters]])[0]) or tokenizing.closing
        return self._within_limit(_text_prompt(tokens))

    def _with_images(self, chat: Example, files: list[File]) -> Sequence:
        if self.vision is None:
            raise BadSample("it has an image, and this model takes only text.")
        try:
            images = list(map(decode_whole, files))
        except UnreadableSample as error:
            raise BadSample(str(error)) from None
        text = prompt_text(self._template, chat)
        tokens = self.tokenizing.opened(self._template.controls.encode(text)[0])
        growths = [self.vision.growth(image.size) for image in images]
        added = tokens_of_images(self.vision, self._template, text, tokens, growths, count=len(images))
        length = len(tokens) + int(added[-1])
        return self._within_limit({"input_ids": tokens, "length": length, "text": text, "images": images})

    def _within_limit(self, prompt: Sequence) -> Sequence:
        limit = self.tokenizing.tokenizer.model_max_length
        if not 0 < prompt["length"] < limit:
            raise BadSample(
                f"it has {prompt['length']} tokens, and a prompt for this model must have 1 to {limit - 1}."
            )
        return prompt

    def stop_tokens(self, model: Any) -> list[int]:
        return [*(self._template.stop_tokens() if self.is_chat else ()), *end_tokens(model.generation_config)]

    def answer(self, model: Any, prompts: list[Sequence], seeds: list[int]) -> list[dict[str, Any]]:
        work = functools.partial(self._answer_all, model, prompts, seeds)
        return self.setup.at_own_pace(model, work) if self.setup else work()

    def _answer_all(self, model: Any, prompts: list[Sequence], seeds: list[int]) -> list[dict[str, Any]]:
        """A prompt that leaves the model little room must not cut the answers to the others short."""
        limit = self.tokenizing.tokenizer.model_max_length
        rooms = [min(self.generation.tokens, limit - prompt["length"]) for prompt in prompts]
        found: dict[int, dict[str, Any]] = {}
        for room in dict.fromkeys(rooms):
            places = [place for place, own in enumerate(rooms) if own == room]
            rows = self._answer_batch(model, [prompts[n] for n in places], [seeds[n] for n in places], room)
            found.update(zip(places, rows, strict=True))
        return [found[place] for place in range(len(prompts))]

    def _answer_batch(self, model: Any, prompts: list[Sequence], seeds: list[int], room: int) -> list[dict[str, Any]]:
        tokens = [prompt["input_ids"] for prompt in prompts]
        stops = self.stop_tokens(model)
        # A pad token may have no embedding, and an end token always has one.
        filler = stops[0] if stops else 0
        inputs = self.vision.batch(prompts, "left", filler) if self.vision else padded(tokens, filler, "left")
        width = inputs["input_ids"].shape[1]
        rows = self.generation.at_most(room).generate(
            model, inputs, seeds, pad_token_id=filler, eos_token_id=stops or None
        )
        return [self._row(prompt, *until_stop(row[width:], stops)) for prompt, row in zip(tokens, rows, strict=True)]

    def _row(self, prompt: list[int], new: list[int], is_finished: bool) -> dict[str, Any]:
        decode = self.tokenizing.tokenizer.decode
        if self.is_chat:  # special tokens stay, as they may enclose a tool call or the reasoning
            text, *rest = re.split("|".join(map(re.escape, self._template.ends)), decode(new), maxsplit=1)
            return {"output": text.strip(), "finished": is_finished or bool(rest)}
        # Decoded alone, the first new word could lose the space before it.
        before, after = (decode(part, skip_special_tokens=True) for part in (prompt, prompt + new))
        return {"output": after[len(before) :], "finished": is_finished}

    def show(self, model: Any, prompts: list[list[int]]) -> str:
        greedy = replace(self, generation=replace(self.generation.at_most(_SHOWN_TOKENS), temperature=0.0))
        answers = zip(prompts, greedy.answer(model, list(map(_text_prompt, prompts)), [0] * len(prompts)), strict=True)
        return "\n\n".join(f"{self.tokenizing.tokenizer.decode(asked)}⟦{row['output']}⟧" for asked, row in answers)


def _text_prompt(tokens: list[int]) -> Sequence:
    return {"input_ids": tokens, "length": len(tokens)}


def prompts_in(batch: Mapping[str, Any]) -> list[list[int]]:
    """Return what comes before each sequence's first scored token, or a few tokens if all of it is scored."""
    if "questions" in batch:
        asked = (tuple(question.tokens.tolist()) for question in batch["questions"] if question)
        return list(map(list, dict.fromkeys(asked)))
    firsts = (batch["labels"] != IGNORED_LABEL).int().argmax(1)
    counts = torch.where(firsts > 1, firsts, batch["attention_mask"].sum(1).sub(1).clamp(1, _OPENING_TOKENS))
    prompts = (tuple(row[:count]) for row, count in zip(batch["input_ids"].tolist(), counts.tolist(), strict=True))
    return list(map(list, dict.fromkeys(prompts)))

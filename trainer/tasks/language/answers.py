"""A language model's answers to conversations, and its continuations of texts."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from trainer.compat.transformers import end_tokens
from trainer.interfaces.data_inputs import BadSample
from trainer.interfaces.task import Setup
from trainer.protocols import IGNORED_LABEL
from trainer.tasks.language.generation import Generation, padded, until_stop
from trainer.text.chat.encoding import prompt_tokens
from trainer.text.chat.layouts import Row, read_question
from trainer.text.chat.template import ChatTemplate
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

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizing.tokenizer)

    def ask(self, question: str | Mapping[str, Any]) -> list[int]:
        """Return the tokens of the prompt for a text, or for a row of a table."""
        tokenizing = self.tokenizing
        limit = self.tokenizing.tokenizer.model_max_length
        is_row = not isinstance(question, str)
        row = Row(question if is_row else {"prompt": question})
        example = read_question(row, self.columns if is_row else (), self.is_chat)
        text = example.get("prompt") or example.get("messages")
        if not text and (is_row or self.is_chat):
            raise BadSample("it has no prompt.")
        most_characters = CHARACTERS_OF_A_TOKEN * limit
        if self.is_chat:
            tokens = prompt_tokens(self._template, example, most_characters)
        else:
            tokens = tokenizing.opened(tokenizing.bare([(text or "")[:most_characters]])[0]) or tokenizing.closing
        if not 0 < len(tokens) < limit:
            raise BadSample(f"it has {len(tokens)} tokens, and a prompt for this model must have 1 to {limit - 1}.")
        return tokens

    def stop_tokens(self, model: Any) -> list[int]:
        return [*(self._template.stop_tokens() if self.is_chat else ()), *end_tokens(model.generation_config)]

    def answer(self, model: Any, prompts: list[list[int]], seeds: list[int]) -> list[dict[str, Any]]:
        work = functools.partial(self._answer_all, model, prompts, seeds)
        return self.setup.at_own_pace(model, work) if self.setup else work()

    def _answer_all(self, model: Any, prompts: list[list[int]], seeds: list[int]) -> list[dict[str, Any]]:
        """A prompt that leaves the model little room must not cut the answers to the others short."""
        limit = self.tokenizing.tokenizer.model_max_length
        rooms = [min(self.generation.tokens, limit - len(prompt)) for prompt in prompts]
        found: dict[int, dict[str, Any]] = {}
        for room in dict.fromkeys(rooms):
            places = [place for place, own in enumerate(rooms) if own == room]
            rows = self._answer_batch(model, [prompts[n] for n in places], [seeds[n] for n in places], room)
            found.update(zip(places, rows, strict=True))
        return [found[place] for place in range(len(prompts))]

    def _answer_batch(self, model: Any, prompts: list[list[int]], seeds: list[int], room: int) -> list[dict[str, Any]]:
        width = max(map(len, prompts))
        stops = self.stop_tokens(model)
        # A pad token may have no embedding, and an end token always has one.
        filler = stops[0] if stops else 0
        rows = self.generation.at_most(room).generate(
            model, padded(prompts, filler, "left"), seeds, pad_token_id=filler, eos_token_id=stops or None
        )
        return [self._row(prompt, *until_stop(row[width:], stops)) for prompt, row in zip(prompts, rows, strict=True)]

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
        answers = zip(prompts, greedy.answer(model, prompts, [0] * len(prompts)), strict=True)
        return "\n\n".join(f"{self.tokenizing.tokenizer.decode(asked)}⟦{row['output']}⟧" for asked, row in answers)


def prompts_in(batch: Mapping[str, Any]) -> list[list[int]]:
    """Return what comes before each sequence's first scored token, or a few tokens if all of it is scored."""
    if "questions" in batch:
        asked = (tuple(question.tokens.tolist()) for question in batch["questions"] if question)
        return list(map(list, dict.fromkeys(asked)))
    firsts = (batch["labels"] != IGNORED_LABEL).int().argmax(1)
    counts = torch.where(firsts > 1, firsts, batch["attention_mask"].sum(1).sub(1).clamp(1, _OPENING_TOKENS))
    prompts = (tuple(row[:count]) for row, count in zip(batch["input_ids"].tolist(), counts.tolist(), strict=True))
    return list(map(list, dict.fromkeys(prompts)))

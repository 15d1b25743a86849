"""Tokenises text with a model's own tokenizer, and caches the tokens."""

import functools
import hashlib
import itertools
import json
import logging
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.config.schema import require_int
from trainer.errors import UserError
from trainer.interfaces.source import USUAL_TEXT_LENGTH
from trainer.protocols import DataInfo
from trainer.splits.records import Records
from trainer.storage.arrays import ArrayWriter, CacheDir, MappedArrays, cached_arrays

log = logging.getLogger(__name__)

USUAL_LENGTH = USUAL_TEXT_LENGTH
_LONGEST_SAMPLE = 8192  # where the rest would be lost
_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1 << 20  # a tokenizer needs up to 200 bytes for each
CHARACTERS_OF_A_TOKEN = 100
_CONTEXT = 200


def added_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the special tokens that the tokenizer puts before a text, and those that it puts after it."""
    whole, bare = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (True, False))
    start = next((place for place in range(len(whole)) if whole[place : place + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]


def shared_length(first: Iterable[Any], second: Iterable[Any]) -> int:
    """Return how many items the two have in common at their start."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


@dataclass
class Tokenizing:
    """A tokenizer with the run's limit on a sample's length."""

    tokenizer: Any
    max_length: int

    @classmethod
    def of(cls, info: DataInfo, max_length: int | None, usual: int = _LONGEST_SAMPLE) -> "Tokenizing":
        if info.tokenizer is None:
            raise UserError(
                "the input is text, and the model has no tokenizer. Choose model=transformers; if the column holds "
                "paths of images, set data.root to their folder."
            )
        limit = info.tokenizer.model_max_length
        if max_length is not None:
            require_int("data.max_length", max_length, 4)
            if max_length > limit:
                raise UserError(f"data.max_length={max_length} is more than the model's {limit} tokens. Lower it.")
        return cls(info.tokenizer, max_length or min(limit, getattr(info.tokenizer, "usual_length", usual)))

    @functools.cached_property
    def identity(self) -> str:
        """A hash of the tokenizer's rules, which names its caches."""
        tokenizer = self.tokenizer
        if hasattr(tokenizer, "backend_tokenizer"):  # it keeps its last call's truncation and padding
            rules = {**json.loads(tokenizer.backend_tokenizer.to_str()), "truncation": None, "padding": None}
        else:
            rules = {"vocabulary": tokenizer.get_vocab(), "probe": tokenizer("Été, SUMMER  42.")["input_ids"]}
        facts = [rules, type(tokenizer).__name__, tokenizer.model_input_names, tokenizer.truncation_side, self.closing]
        facts.append(self.opening)
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    @functools.cached_property
    def opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        return added_around(self.tokenizer)[0]

    @functools.cached_property
    def closing(self) -> list[int]:
        if self.tokenizer.eos_token_id is not None:
            return [self.tokenizer.eos_token_id]
        return added_around(self.tokenizer)[1]

    def opened(self, tokens: list[int]) -> list[int]:
        """Add the opening, unless the text has its own, as one from a chat template does."""
        return tokens if tokens[: len(self.opening)] == self.opening else self.opening + tokens

    def closed(self, tokens: list[int]) -> list[int]:
        ends_in_blank = tokens[-2:-1] == self.closing and self.tokenizer.decode(tokens[-1:]).isspace()  # as ChatML does
        is_closed = ends_in_blank or tokens[-len(self.closing) :] == self.closing
        return tokens if is_closed else tokens + self.closing

    def bare(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def in_passages(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """Tokenise a long text bit by bit. It is cut where no token spans the cut, and each bit sees the one before."""
        held: list[str] = []
        size = 0
        context = ""
        for piece in pieces:
            if size >= _CHARACTERS_AT_ONCE:
                end = "".join(held[-_CONTEXT:])[-_CONTEXT:]
                alone, joined = self.bare([end, end + piece[:_CONTEXT]])
                if (piece.strip() and joined[: len(alone)] == alone) or size >= 1.1 * _CHARACTERS_AT_ONCE:
                    yield self._after(context, "".join(held))
                    held = []
                    size = 0
                    context = end
            held.append(piece)
            size += len(piece)
        yield self._after(context, "".join(held))

    def _after(self, context: str, text: str) -> list[int]:
        alone, joined = self.bare([context, context + text])
        return joined[len(alone) :] if joined[: len(alone)] == alone else self.bare([text])[0]

    def for_classifier(self, *texts: list[str]) -> dict[str, list[list[int]]]:
        """Tokenise one list of texts, or two lists as pairs."""
        from_start = self.tokenizer.truncation_side == "right"
        needed = ([self.enough_of(text, from_start) for text in column] for column in texts)
        return dict(self.tokenizer(*needed, truncation=True, max_length=self.max_length, return_attention_mask=False))

    def one_for_classifier(self, texts: list[str]) -> dict[str, list[int]]:
        return {name: rows[0] for name, rows in self.for_classifier(*([text] for text in texts)).items()}

    def is_cut(self, *texts: str) -> bool:
        """Whether `for_classifier` leaves out a part of this text or pair."""
        needed = (self.enough_of(text, from_start=True) for text in texts)
        return len(self.tokenizer(*needed, verbose=False)["input_ids"]) > self.max_length

    def enough_of(self, text: str, from_start: bool) -> str:
        """Shorten a text that is far longer than `max_length`, since all of it would be tokenised only to be cut."""
        size = self.max_length * CHARACTERS_OF_A_TOKEN
        while size < len(text):
            if len(self.bare([part := text[:size] if from_start else text[-size:]])[0]) > 2 * self.max_length:
                return part
            size *= 4
        return text

    def cached(self, folder: CacheDir, name: Any, version: Any, write: Callable[[ArrayWriter], None]) -> MappedArrays:
        return cached_arrays(folder, ("tokens", name, self.identity, self.max_length), version, write)

    def of_records(self, records: Records, cache_dir: CacheDir) -> MappedArrays:
        write = functools.partial(self._write, records)
        tokens = self.cached(cache_dir, (records.files, records.columns), records.version, write)
        if cut := tokens.facts["cut"]:
            samples = f"{cut} of the {len(records)} samples of {records.files[0].name}"
            log.warning("%s reach data.max_length=%d, and are cut there", samples, self.max_length)
        return tokens

    def _write(self, records: Records, writer: ArrayWriter) -> None:
        writer.facts["cut"] = 0
        for texts in _texts_of(records):
            fields = self._fields(records, texts)
            if prompts := fields.pop("prompt lengths", None):
                writer.add("prompt lengths", prompts, np.int32)
            for name, values in fields.items():
                writer.add_rows(name, values, np.int32)
            writer.facts["fields"] = list(fields)
            if records.columns.targets:
                writer.facts["cut"] += sum(len(row) >= self.max_length for row in fields["input_ids"])

    def _fields(self, records: Records, texts: list[list[str]]) -> dict[str, Any]:
        if records.columns.kind != "text":
            return self.for_classifier(*texts)
        if not records.columns.targets:
            (column,) = texts
            is_long = len(column[-1]) > _CHARACTERS_AT_ONCE  # it is the last of its batch
            rows: Any = self.bare([*column[:-1], "" if is_long else column[-1]])
            if is_long:
                rows[-1] = [token for part in self.in_passages(in_words(column[-1])) for token in part]
            return {"input_ids": [self.closed(self.opened(row)) for row in rows]}
        prompts = [self.enough_of(text, from_start=False) for text in texts[0]]
        completions = [self.enough_of(text, from_start=True) for text in texts[1]]
        wholes = list(map(operator.add, prompts, completions))
        rows, lengths = zip(*map(self._completed, self.bare(prompts), self.bare(wholes)), strict=True)
        return {"input_ids": list(rows), "prompt lengths": lengths}

    def _completed(self, prompt: list[int], whole: list[int]) -> tuple[list[int], int]:
        """Return the tokens of a prompt with its completion, and how many are the prompt's.

        If they are too long, the prompt loses its start but keeps half of the room. Then the completion loses its end.
        """
        # A token that spans the boundary, as " blue" does after "Answer: ", belongs to the completion.
        shared = shared_length(prompt, whole)
        prompt = self.opened(whole[:shared])[len(self.opening) :]
        completion = self.closed(whole[shared:])
        room = self.max_length - len(self.opening)
        prompt = self.opening + prompt[-max(room - len(completion), room // 2) :]
        return (prompt + completion)[: self.max_length], len(prompt)


def in_words(text: str) -> Iterator[str]:
    """Yield a text in short pieces, most of which begin with a blank."""
    return (found[0] for found in re.finditer(r"(?s).{1,1000}?(?= \S)|.{1,1000}", text))


def _texts_of(records: Records) -> Iterator[list[list[str]]]:
    """Yield the records' texts in batches, column by column."""
    names = [f"text {number}" for number in range(len(records.columns.texts))]
    columns = [records.arrays.ragged(name) for name in (*names, "completions") if name in records.arrays]
    batch = []
    size = 0
    for row in range(len(records)):
        batch.append([column.text(row) for column in columns])
        size += sum(map(len, batch[-1]))
        if len(batch) == _AT_ONCE or size > _CHARACTERS_AT_ONCE or row == len(records) - 1:
            yield [list(texts) for texts in zip(*batch, strict=True)]
            batch = []
            size = 0

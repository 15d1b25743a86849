"""Tokenises text with a model's own tokenizer, caches the tokens, and pads them into batches."""

import functools
import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from trainer.config.schema import require_int
from trainer.data.cache import ArrayWriter, CacheDir, MappedArrays, cached_arrays
from trainer.data.records.index import Records
from trainer.errors import UserError
from trainer.protocols import IGNORED_LABEL, DataInfo

log = logging.getLogger(__name__)

_USUAL_LENGTH = 512
_AT_ONCE = 256


@dataclass
class Tokenizing:
    tokenizer: Any
    max_length: int

    @classmethod
    def of(cls, info: DataInfo, max_length: int | None) -> "Tokenizing":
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
        return cls(info.tokenizer, max_length or min(limit, _USUAL_LENGTH))

    @functools.cached_property
    def identity(self) -> str:
        """A hash of the tokenizer's rules, which names its caches."""
        tokenizer = self.tokenizer
        if hasattr(tokenizer, "backend_tokenizer"):  # it keeps its last call's truncation and padding
            rules = {**json.loads(tokenizer.backend_tokenizer.to_str()), "truncation": None, "padding": None}
        else:
            rules = {"vocabulary": tokenizer.get_vocab(), "probe": tokenizer("Été, SUMMER  42.")["input_ids"]}
        facts = [rules, type(tokenizer).__name__, tokenizer.model_input_names, tokenizer.truncation_side, self.closing]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    @functools.cached_property
    def opening(self) -> list[int]:
        """The start token, if the tokenizer puts one before a text."""
        first = self.tokenizer("a")["input_ids"][:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    @property
    def closing(self) -> list[int]:
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def bare(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def for_classifier(self, *texts: list[str]) -> dict[str, list[list[int]]]:
        """Tokenise one list of texts, or two lists as pairs."""
        return dict(self.tokenizer(*texts, truncation=True, max_length=self.max_length, return_attention_mask=False))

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
        columns, writer.facts["cut"] = records.columns, 0
        names = [f"text {number}" for number in range(len(columns.texts))]
        cells = [records.arrays.ragged(name) for name in (*names, "completions") if name in records.arrays]
        is_packed = columns.kind == "text" and not columns.targets
        for start in range(0, len(records), _AT_ONCE):
            texts = [
                [column.text(row) for row in range(start, min(start + _AT_ONCE, len(records)))] for column in cells
            ]
            if is_packed:
                fields = {"input_ids": [self.opening + text + self.closing for text in self.bare(*texts)]}
            elif columns.kind == "text":
                rows, prompts = zip(*map(self._completed, *map(self.bare, texts)), strict=True)
                fields = {"input_ids": list(rows)}
                writer.add("prompt lengths", prompts, np.int32)
            else:
                fields = self.for_classifier(*texts)
            for name, values in fields.items():
                writer.add_rows(name, values, np.int32)
            writer.facts["fields"] = list(fields)
            writer.facts["cut"] += 0 if is_packed else sum(len(row) >= self.max_length for row in fields["input_ids"])

    def _completed(self, prompt: list[int], completion: list[int]) -> tuple[list[int], int]:
        """Join a prompt and its completion, and return the tokens and the prompt's length.

        If they are too long, the prompt loses its start but keeps half of the room. Then the completion loses its end.
        """
        completion, room = completion + self.closing, self.max_length - len(self.opening)
        prompt = self.opening + prompt[-max(room - len(completion), room // 2) :]
        return (prompt + completion)[: self.max_length], len(prompt)


class Padding:
    """Collates dicts with `input_ids`, padding to the longest. Other samples go to torch's default_collate."""

    def __init__(self, tokenizer: Any) -> None:
        self._fillers = {"input_ids": tokenizer.pad_token_id or 0, "token_type_ids": tokenizer.pad_token_type_id}
        self._fillers |= {"attention_mask": 0, "labels": IGNORED_LABEL}
        self._on_the_left = tokenizer.padding_side == "left"

    def __call__(self, samples: list[Any]) -> Any:
        if not isinstance(samples[0], Mapping) or np.ndim(samples[0].get("input_ids", 0)) != 1:
            return default_collate(samples)
        samples = [{"attention_mask": np.ones(len(sample["input_ids"]), np.int64), **sample} for sample in samples]
        return {name: self._joined(name, [sample[name] for sample in samples]) for name in samples[0]}

    def _joined(self, name: str, rows: Sequence[Any]) -> Any:
        if not isinstance(rows[0], list | np.ndarray | torch.Tensor) or np.ndim(rows[0]) != 1:
            return default_collate(list(rows))
        if name not in self._fillers or (np.asarray(rows[0][:1]).dtype.kind == "f" and len(rows[0])):
            return default_collate([torch.as_tensor(row) for row in rows])
        padded = np.full((len(rows), max(1, *map(len, rows))), self._fillers[name], np.int64)
        for target, row in zip(padded, rows, strict=True):
            target[len(target) - len(row) if self._on_the_left else 0 :][: len(row)] = row
        return torch.from_numpy(padded)

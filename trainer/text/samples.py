"""Datasets of tokenised text."""

from typing import Any

import numpy as np
import torch

from trainer.interfaces.split import BuiltInSplit
from trainer.protocols import IGNORED_LABEL
from trainer.splits.records import Records, RecordSamples
from trainer.splits.selection import Selection
from trainer.storage.arrays import MappedArrays
from trainer.text.collation import PadCollator


class TextSamples(RecordSamples):
    """A sample is a text with its target, or a prompt with its completion."""

    def __init__(self, selection: Selection, records: Records, tokens: MappedArrays, tokenizer: Any) -> None:
        super().__init__(selection, records)
        self._tokens = tokens
        self.collate_samples = PadCollator(tokenizer)
        self.sample_lengths = tokens.ragged("input_ids").lengths(selection.rows).astype(np.int32)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.row(index)
        tokens = self._tokens
        sample = {name: tokens.ragged(name)[row] for name in tokens.facts["fields"]}
        if "prompt lengths" not in tokens:
            return {**sample, "labels": self.target(index)}
        labels = sample["input_ids"].copy()
        labels[: tokens["prompt lengths"][row]] = IGNORED_LABEL
        return {**sample, "labels": labels}


class TextWindows(RecordSamples):
    """Each row is a text of its own. A long one is cut into windows that overlap by one token."""

    def __init__(self, rows: Selection, records: Records, tokens: MappedArrays, tokenizer: Any, window: int) -> None:
        lengths = tokens.ragged("input_ids").lengths(np.arange(len(records)))
        counts = -(-(lengths - 1) // (window - 1))
        self._owners = np.repeat(np.arange(len(records)), counts)
        self._starts = (np.arange(counts.sum()) - (counts.cumsum() - counts)[self._owners]) * (window - 1)
        super().__init__(rows, records, self._owners)
        self._tokens = tokens
        self.collate_samples = PadCollator(tokenizer)
        left = lengths[self._owners] - self._starts
        self.sample_lengths: np.ndarray = np.minimum(left, window)[self.selection.rows].astype(np.int32)

    def __getitem__(self, index: int) -> dict[str, Any]:
        window = self.row(index)
        text = self._tokens.ragged("input_ids")[self._owners[window]]
        tokens = text[self._starts[window] :][: self.sample_lengths[index]]
        labels = tokens.copy()
        labels[0] = IGNORED_LABEL
        return {"input_ids": tokens, "labels": labels}


class JoinedWindows(BuiltInSplit):
    """Joins spans of tokens and cuts them into windows.

    The windows overlap by one token, so every token but the first is a target exactly once.
    """

    is_quick_to_read = True

    def __init__(
        self, tokens: MappedArrays, starts: np.ndarray, lengths: np.ndarray, window: int, checksum: int
    ) -> None:
        self._checksum = checksum
        self._tokens = tokens
        self._ends = np.cumsum(lengths)
        self._window = window
        self._shifts = starts - (self._ends - lengths)
        self._size = int(self._ends[-1])

    def text_checksum(self) -> int:
        return self._checksum

    def __len__(self) -> int:
        return -(-(self._size - 1) // (self._window - 1))

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        places = index * (self._window - 1) + np.arange(min(self._window, self._size))
        inside = np.minimum(places, self._size - 1)
        spans = np.searchsorted(self._ends, inside, side="right")
        ids = torch.from_numpy(self._tokens["input_ids"][inside + self._shifts[spans]].astype(np.int64))
        # The last window's padding follows every scored token, so it needs no attention mask.
        return {"input_ids": ids, "labels": ids.masked_fill(torch.from_numpy(places >= self._size), IGNORED_LABEL)}

"""The splits that records and tokens are read through."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainer.data.cache import MappedArrays
from trainer.data.image.augmentation import Augmentation
from trainer.data.image.decoder import decode, read_for_evaluation
from trainer.data.image.pixels import Normalizer
from trainer.data.records.index import Records
from trainer.data.tokens.tokenizer import Padding, Tokenizing
from trainer.protocols import IGNORED_LABEL


@dataclass
class Chosen:
    """The records that make up a split."""

    records: Records
    rows: np.ndarray
    name: Callable[[Records, int], str]
    class_numbers: np.ndarray  # the model's, for each of the records' labels
    class_count: int
    interleave: int | None = None

    def target(self, row: int) -> Any:
        arrays, columns = self.records.arrays, self.records.columns
        if columns.kind == "number":
            return torch.tensor(arrays["numbers"].reshape(-1, len(columns.targets))[row])
        numbers = self.class_numbers[arrays.ragged("labels")[row]]
        if columns.kind == "class":
            return int(numbers[0])
        return torch.zeros(self.class_count).index_fill_(0, torch.from_numpy(numbers), 1.0)


class Samples:
    """Each is what `read` makes of a record."""

    def __init__(self, chosen: Chosen, read: Callable[[Chosen, int], Any] | None = None) -> None:
        self._chosen, self._read, self.interleave = chosen, read, chosen.interleave

    def __len__(self) -> int:
        return len(self._chosen.rows)

    def sample_name(self, index: int) -> str:
        return self._chosen.name(self._chosen.records, int(self._chosen.rows[index]))

    def __getitem__(self, index: int) -> Any:
        assert self._read
        return self._read(self._chosen, int(self._chosen.rows[index]))


class PictureSamples(Samples):
    def __init__(
        self,
        chosen: Chosen,
        locate: Callable[[Records, int], tuple[str, bytes | None]],
        preprocessing: Mapping[str, Any],
        augmentation: Augmentation | None,
    ) -> None:
        """`locate` gives a picture's path, or its name and its content."""
        super().__init__(chosen)
        self._locate, self._preprocessing, self._augmentation = locate, preprocessing, augmentation
        self.finish_on_device = Normalizer(preprocessing)

    def without_augmentation(self) -> None:
        self._augmentation = None

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        row, augmentation = int(self._chosen.rows[index]), self._augmentation
        name, content = self._locate(self._chosen.records, row)
        if augmentation:
            pixels = augmentation.of_image(decode(name, self._preprocessing, augmentation.least_side, content))
        else:
            pixels = torch.tensor(read_for_evaluation(name, self._preprocessing, content))
        return pixels, self._chosen.target(row)


class TextSamples(Samples):
    """A text with its target, or a prompt with its completion."""

    def __init__(self, chosen: Chosen, tokens: MappedArrays, tokenizing: Tokenizing) -> None:
        super().__init__(chosen)
        self._tokens, self.collate_samples = tokens, Padding(tokenizing.tokenizer)
        self.sample_lengths = tokens.ragged("input_ids").lengths(chosen.rows).astype(np.int32)

    def sample_keys(self, indices: np.ndarray) -> np.ndarray:
        return self._chosen.records.keys[self._chosen.rows[indices], 1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        row, tokens = int(self._chosen.rows[index]), self._tokens
        sample = {name: tokens.ragged(name)[row] for name in tokens.facts["fields"]}
        if "prompt lengths" not in tokens:
            return {**sample, "labels": self._chosen.target(row)}
        labels = sample["input_ids"].copy()
        labels[: tokens["prompt lengths"][row]] = IGNORED_LABEL
        return {**sample, "labels": labels}


class Packed:
    """Spans of tokens, end to end, cut into windows that overlap by one: each token but the first is a target once."""

    def __init__(self, tokens: MappedArrays, starts: np.ndarray, lengths: np.ndarray, window: int) -> None:
        self._tokens, self._ends, self._window = tokens, np.cumsum(lengths), window
        self._shifts = starts - (self._ends - lengths)
        self._size = int(self._ends[-1])

    def __len__(self) -> int:
        return -(-(self._size - 1) // (self._window - 1))

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        places = index * (self._window - 1) + np.arange(min(self._window, self._size))
        inside = np.minimum(places, self._size - 1)
        spans = np.searchsorted(self._ends, inside, side="right")
        ids = torch.from_numpy(self._tokens["input_ids"][inside + self._shifts[spans]].astype(np.int64))
        # What pads the last window comes after all that is scored, so it needs no mask.
        return {"input_ids": ids, "labels": ids.masked_fill(torch.from_numpy(places >= self._size), IGNORED_LABEL)}

"""Pads tokenised samples into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from trainer.interfaces.split import LOSS_MASKS
from trainer.protocols import IGNORED_LABEL


class PadCollator:
    """Collates dicts with `input_ids`, padding to the longest. Other samples go to torch's default_collate."""

    def __init__(self, tokenizer: Any) -> None:
        self._fillers = {"input_ids": tokenizer.pad_token_id or 0, "token_type_ids": tokenizer.pad_token_type_id}
        self._fillers |= dict.fromkeys(("attention_mask", "position_ids", *LOSS_MASKS), 0) | {"labels": IGNORED_LABEL}
        self._on_the_left = tokenizer.padding_side == "left"

    def __call__(self, samples: list[Any]) -> Any:
        if not isinstance(samples[0], Mapping) or np.ndim(samples[0].get("input_ids", 0)) != 1:
            return default_collate(samples)
        # transformers keeps the texts of a row apart by their positions, but only if there is no attention mask.
        if not self._on_the_left and any(0 in sample.get("position_ids", ())[1:] for sample in samples):
            samples = [{"labels": sample["input_ids"], **sample} for sample in samples]
        else:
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

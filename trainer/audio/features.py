"""Has a speech model's own feature extractor prepare clips."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import UserError
from trainer.protocols import DataInfo


class Features:
    """A feature extractor, with its rate and the most that its model hears at once."""

    def __init__(self, info: DataInfo) -> None:
        self._extractor: Any = getattr(info.processor, "feature_extractor", None)
        if self._extractor is None or info.tokenizer is None:
            raise UserError("speech needs a model with a processor. Choose model=transformers, or set model.processor.")
        self.rate: int = self._extractor.sampling_rate
        self._most_frames = getattr(self._extractor, "n_samples", None)  # Whisper pads or cuts each clip to this

    @property
    def most_seconds(self) -> float:
        return self._most_frames / self.rate if self._most_frames else math.inf

    def is_long(self, wave: np.ndarray) -> bool:
        return len(wave) > self.most_seconds * self.rate

    def __call__(self, waves: list[np.ndarray]) -> dict[str, Tensor]:
        """No clip is cut. A batch with a long one is only for generating, which goes through it window by window."""
        fits = self._most_frames and not any(map(self.is_long, waves))
        options = {"padding": "max_length" if fits else "longest", "truncation": False, "return_attention_mask": True}
        with torch.autocast("cpu", enabled=False):  # predicting calls this within the model's precision
            return dict(self._extractor(waves, sampling_rate=self.rate, return_tensors="pt", **options))

"""data=linear: synthetic samples of a random linear map, with a little noise."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import TensorDataset

from trainer.config.schema import require_int
from trainer.interfaces.source import BuiltInSource
from trainer.protocols import DataInfo

_NOISE = 0.01


class LinearData(BuiltInSource):
    """The source of data=linear. It needs no files, and its samples are the same in every run."""

    def __init__(self, features: int, train_size: int, val_size: int) -> None:
        for key, value in (("features", features), ("train_size", train_size), ("val_size", val_size)):
            require_int(f"data.{key}", value, 1)
        generator = torch.Generator().manual_seed(0)
        matrix = torch.randn(features, features, generator=generator)
        self._features = features
        self._splits = {}
        for name, size in (("train", train_size), ("val", val_size)):
            inputs, noise = torch.randn(2, size, features, generator=generator)
            self._splits[name] = TensorDataset(inputs, inputs @ matrix + _NOISE * noise)

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        return DataInfo(input_shape=[self._features])

    def open(self, split: str, info: DataInfo) -> TensorDataset | None:
        return self._splits.get(split)

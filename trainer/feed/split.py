"""A dataset with its optional members looked up once. `trainer.protocols.Split` describes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from trainer.protocols import Rows


def unchanged(item: Any) -> Any:
    return item


@dataclass
class OpenSplit:
    dataset: Any
    fetch_batch: Callable[[np.ndarray, np.ndarray], Any] | None
    rows: Rows | None
    collate_samples: Callable[[list[Any]], Any]
    finish_on_device: Callable[[Any], Any]
    sample_weights: Any
    stream_count: int | None
    without_augmentation: Callable[[], object]
    sample_name: Callable[[int], str]

    @classmethod
    def of(cls, dataset: Any) -> "OpenSplit":
        fetch_batch = getattr(dataset, "fetch_batch", None)
        return cls(
            dataset,
            fetch_batch,
            dataset.as_rows() if hasattr(dataset, "as_rows") else _tensor_rows(dataset),
            getattr(dataset, "collate_samples", default_collate),
            getattr(dataset, "finish_on_device", unchanged),
            getattr(dataset, "sample_weights", None),
            getattr(dataset, "stream_count", None),
            getattr(dataset, "without_augmentation", bool),
            getattr(dataset, "sample_name", str),
        )

    def __len__(self) -> int:
        return len(self.dataset)


def _tensor_rows(dataset: Any) -> Rows | None:
    """Of a TensorDataset, or of a Subset of one, unless a subclass changes what a sample is."""
    getitem = getattr(type(dataset), "__getitem__", None)
    if getitem is TensorDataset.__getitem__:
        return Rows(dataset.tensors) if all(tensor.layout == torch.strided for tensor in dataset.tensors) else None
    if getitem is Subset.__getitem__ and (whole := _tensor_rows(dataset.dataset)):
        chosen = torch.as_tensor(np.asarray(dataset.indices, np.int64)) % max(len(dataset.dataset), 1)
        return whole._replace(order=chosen if whole.order is None else whole.order[chosen])
    return None

"""torch's Subset, ConcatDataset and ChainDataset hide the optional members of what they wrap. These pass them on."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import ChainDataset, ConcatDataset, Dataset, Subset

from trainer.errors import UserError
from trainer.interfaces.split import owners, wrapped

# These change what is trained on, unlike those that only make loading faster.
_TREATING_BATCHES = ("collate_samples", "finish_on_device", "decode_on_device")
_DECISIVE = (*_TREATING_BATCHES, "sample_weights", "stream_count", "epoch_order")


def hidden_members(dataset: Any) -> list[str]:
    return [name for name in _DECISIVE if not hasattr(dataset, name) and any(True for _ in owners(dataset, name))]


def with_members(key: str, dataset: Any) -> Any:
    """Return the dataset, or a view of it that has the members which its wrappers hide."""
    if not (hidden := hidden_members(dataset)):
        return dataset
    if (
        isinstance(dataset, Subset)
        and type(dataset).__getitem__ is Subset.__getitem__
        and {"stream_count", "epoch_order"}.isdisjoint(hidden)
    ):
        return View(with_members(key, dataset.dataset), dataset.indices)
    parts = [with_members(key, part) for part in wrapped(dataset)]
    joined: Any = ChainDataset(parts) if isinstance(dataset, ChainDataset) else View(dataset, range(len(dataset)))
    for name in hidden:
        members: list[Any] = [getattr(part, name, None) for part in parts]
        is_concatenated = isinstance(dataset, ConcatDataset | ChainDataset) and all(m is not None for m in members)
        if is_concatenated and name == "sample_weights":
            joined.sample_weights = np.concatenate(members)
        elif is_concatenated and name in _TREATING_BATCHES and len({getattr(m, "__func__", m) for m in members}) == 1:
            setattr(joined, name, members[0])
        else:
            raise UserError(
                f"{key} is a {type(dataset).__name__}, which cannot pass on the {name} of a dataset within it. "
                f"Derive a class from it that has a {name} of its own."
            )
    return joined


class View(Subset):
    """A Subset that also passes on the dataset's optional members, such as `fetch_batch`."""

    def __init__(self, dataset: Dataset, indices: Any, collate: Callable[[list[Any]], Any] | None = None) -> None:
        super().__init__(dataset, indices)
        if collate:
            self.collate_samples = collate
        if (weights := getattr(dataset, "sample_weights", None)) is not None:
            self.sample_weights = np.asarray(weights)[indices]
        if hasattr(dataset, "epoch_order"):
            if not isinstance(indices, range):
                raise UserError(
                    "a dataset that has epoch_order cannot be divided by data.val_fraction. Name a data.val."
                )
            self.epoch_order = dataset.epoch_order
        if hasattr(dataset, "sample_name"):
            self.sample_name = self._name
        if hasattr(dataset, "fetch_batch") and not collate:
            self.fetch_batch = self._fetch

    def _name(self, index: int) -> str:
        return self.dataset.sample_name(int(self.indices[index]))  # type: ignore[attr-defined]

    def _fetch(self, indices: np.ndarray, seeds: np.ndarray) -> Any:
        return self.dataset.fetch_batch(np.asarray(self.indices)[indices], seeds)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name in ("stream_count", *_TREATING_BATCHES):
            return getattr(self.dataset, name)
        raise AttributeError(name)

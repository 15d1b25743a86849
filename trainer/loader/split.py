"""A dataset with its optional members looked up once. `trainer.protocols.Split` describes them."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

from trainer.device.cuda import map_tensors
from trainer.errors import UserError
from trainer.loader.order import MixedOrder, OwnOrder
from trainer.protocols import Resident, take_rows
from trainer.splits.mixture import Mixture
from trainer.splits.selection import Samples
from trainer.splits.wrappers import owners

_last_told: list[tuple[Any, int]] = []  # the split whose datasets were last given an epoch, and that epoch


def unchanged(item: Any) -> Any:
    return item


@dataclass(eq=False)
class OpenSplit:
    dataset: Any
    fetch_batch: Callable[[np.ndarray, np.ndarray], Any] | None
    get_samples: Callable[[list[int]], Any] | None  # torch's __getitems__, where there is no __getitem__
    resident: Resident | None
    collate_samples: Callable[[list[Any]], Any]
    decode_on_device: Callable[[Any, torch.device], tuple[Any, dict[int, str]]] | None
    finish_on_device: Callable[[Any], Any]
    sample_weights: Any
    stream_count: int | None
    without_augmentation: Callable[[], object]
    sample_name: Callable[[int], str]
    is_stream: bool
    epoch_listeners: list[Any]  # the map-style datasets within it that have set_epoch
    # Only built-in splits have these: a user's dataset may mean something else by such a name.
    sample_lengths: np.ndarray | None  # in tokens, for samples that are padded
    sample_keys: Callable[[np.ndarray], np.ndarray] | None  # hashes of the samples, which no padding changes
    interleave: int | None  # shuffle so that this many places are read forward at a time
    is_packed: bool = False  # the task lays its samples end to end
    plain_layout: bool = False  # built-in images arrive as channels_last, which activations would inherit

    @classmethod
    def of(cls, dataset: Any) -> "OpenSplit":
        fetch_batch = getattr(dataset, "fetch_batch", None)
        built_in = dataset if isinstance(dataset, Samples) else None
        return cls(
            dataset,
            fetch_batch,
            None if has_single_samples(dataset) else getattr(dataset, "__getitems__", None),
            dataset.as_tensors() if hasattr(dataset, "as_tensors") else _as_tensors(dataset),
            getattr(dataset, "collate_samples", _collate),
            getattr(dataset, "decode_on_device", None),
            getattr(dataset, "finish_on_device", unchanged),
            getattr(dataset, "sample_weights", None),
            getattr(dataset, "stream_count", None),
            functools.partial(_call_on_owners, dataset, "without_augmentation"),
            getattr(dataset, "sample_name", str),
            isinstance(dataset, IterableDataset),
            [] if isinstance(dataset, IterableDataset) else list(owners(dataset, "set_epoch")),
            getattr(built_in, "sample_lengths", None),
            getattr(built_in, "sample_keys", None),
            getattr(built_in, "interleave", None),
        )

    def order(self, seed: int) -> MixedOrder | OwnOrder | None:
        """Return the order of the training samples, if it is not a plain shuffle."""
        dataset = self.dataset
        if isinstance(dataset, Mixture):
            return MixedOrder(dataset.sizes, dataset.shares, seed, dataset.widths)
        if self.is_stream or not hasattr(dataset, "epoch_order"):
            return None
        if self.sample_weights is not None or self.stream_count:
            raise UserError("the dataset has epoch_order, and also sample_weights or stream_count. Keep one.")
        return OwnOrder(dataset.epoch_order, len(self), seed)

    def __len__(self) -> int:
        """Return the number of samples, or 0 for a stream."""
        return 0 if self.is_stream else len(self.dataset)

    def __bool__(self) -> bool:
        return True

    def enter_epoch(self, epoch: int) -> None:
        """Call set_epoch in the process that reads. Splits may share a dataset, so a change of split calls it again."""
        if _last_told[:] != [(weakref.ref(self), epoch)]:
            size = len(self)
            for listener in self.epoch_listeners:
                listener.set_epoch(epoch)
            if len(self) != size:
                raise UserError(
                    f"set_epoch({epoch}) changed the dataset's length from {size} to {len(self)}. Keep the length "
                    "fixed, or make the dataset a stream."
                )
            _last_told[:] = [(weakref.ref(self), epoch)]

    def finish(self, batch: Any) -> Any:
        batch = self.finish_on_device(batch)
        is_relaid = self.plain_layout and self.finish_on_device is not unchanged
        return map_tensors(_in_plain_layout, batch) if is_relaid else batch


def _collate(samples: list[Any]) -> Any:
    if isinstance(samples[0], Mapping) and "input_ids" in samples[0]:
        rows = [sample["input_ids"] for sample in samples]
        if isinstance(rows[0], list) or len(set(map(np.shape, rows))) > 1:
            raise UserError(
                "the samples' input_ids are lists, or differ in length, and the model has no tokenizer to pad them "
                "with. Give it one, as in model.tokenizer = tokenizer, or name a collate function."
            )
    try:
        return default_collate(samples)
    except RuntimeError as error:
        if "equal size" not in str(error):
            raise
        raise UserError(
            f"the samples of a batch differ in size ({error}). Make them alike, or name a collate function."
        ) from None


def _call_on_owners(dataset: Any, method: str) -> None:
    for owner in owners(dataset, method):
        getattr(owner, method)()


def _in_plain_layout(tensor: Tensor) -> Tensor:
    # Unlike contiguous(), this also resets the strides of an image with one channel.
    return tensor.flatten().view(tensor.shape) if tensor.ndim == 4 else tensor


def has_single_samples(dataset: Any) -> bool:
    getitem = getattr(type(dataset), "__getitem__", Dataset.__getitem__)
    return has_single_samples(dataset.dataset) if getitem is Subset.__getitem__ else getitem is not Dataset.__getitem__


def _as_tensors(dataset: Any) -> Resident | None:
    """Return the tensors of a TensorDataset or a Subset of one, unless a subclass changes its samples or batches."""
    getitem = getattr(type(dataset), "__getitem__", None)
    if any(hasattr(dataset, name) for name in ("fetch_batch", "collate_samples", "set_epoch")):
        return None
    if getitem is TensorDataset.__getitem__:
        plain = all(tensor.layout == torch.strided and tensor.is_cpu for tensor in dataset.tensors)
        return Resident(dataset.tensors) if plain else None
    if getitem is Subset.__getitem__ and (whole := _as_tensors(dataset.dataset)):
        chosen = torch.as_tensor(np.asarray(dataset.indices, np.int64)) % max(len(dataset.dataset), 1)
        if whole.take is take_rows:
            return Resident([chosen, *whole.tensors], _take_chosen)
        return Resident([whole.tensors[0][chosen], *whole.tensors[1:]], _take_chosen)
    return None


def _take_chosen(tensors: Sequence[Tensor], indices: Tensor, seeds: Tensor) -> Any:
    return take_rows(tensors[1:], tensors[0].index_select(0, indices), seeds)

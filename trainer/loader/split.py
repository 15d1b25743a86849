"""A dataset with its optional members looked up once. `trainer.protocols.Split` describes them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

from trainer.device.cuda import map_tensors
from trainer.errors import UserError
from trainer.interfaces.split import KeyedSplit, built_in_members, owners
from trainer.loader.mixture import Mixture
from trainer.loader.order import MixedOrder, OwnOrder
from trainer.protocols import Resident, take_rows


def unchanged(item: Any) -> Any:
    return item


@dataclass(eq=False)
class OpenSplit:
    """A split as the loaders and the sampler see it. A member that the dataset lacks is None or a default."""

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
    is_quick_to_read: bool  # loader workers would cost more than they save
    media_bytes: int = 0  # the most that a sample's images or sound take in a batch
    is_packed: bool = False  # the task lays its samples end to end
    plain_layout: bool = False  # built-in images arrive as channels_last, which activations would inherit

    @classmethod
    def of(cls, dataset: Any) -> "OpenSplit":
        built_in = built_in_members(dataset)
        is_stream = isinstance(dataset, IterableDataset)
        return cls(
            dataset=dataset,
            fetch_batch=getattr(dataset, "fetch_batch", None),
            get_samples=None if has_single_samples(dataset) else getattr(dataset, "__getitems__", None),
            resident=dataset.as_tensors() if hasattr(dataset, "as_tensors") else _as_tensors(dataset),
            collate_samples=getattr(dataset, "collate_samples", _collate),
            decode_on_device=getattr(dataset, "decode_on_device", None),
            finish_on_device=getattr(dataset, "finish_on_device", unchanged),
            sample_weights=getattr(dataset, "sample_weights", None),
            stream_count=getattr(dataset, "stream_count", None),
            without_augmentation=functools.partial(_call_on_owners, dataset, "without_augmentation"),
            sample_name=getattr(dataset, "sample_name", str),
            is_stream=is_stream,
            epoch_listeners=[] if is_stream else list(owners(dataset, "set_epoch")),
            sample_lengths=built_in.sample_lengths,
            sample_keys=built_in.sample_keys if isinstance(built_in, KeyedSplit) else None,
            interleave=built_in.interleave,
            is_quick_to_read=built_in.is_quick_to_read,
            media_bytes=built_in.media_bytes,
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

    def finish(self, batch: Any) -> Any:
        batch = self.finish_on_device(batch)
        is_relaid = self.plain_layout and self.finish_on_device is not unchanged
        return map_tensors(_in_plain_layout, batch) if is_relaid else batch


class EpochTeller:
    """Calls the datasets' set_epoch in the process that reads them.

    Splits may share a dataset, so all splits of a job share one teller, and a change of split calls set_epoch again.
    """

    def __init__(self) -> None:
        self._last: tuple[OpenSplit, int] | None = None

    def enter(self, split: OpenSplit, epoch: int) -> None:
        if self._last == (split, epoch):
            return
        size = len(split)
        for listener in split.epoch_listeners:
            listener.set_epoch(epoch)
        if len(split) != size:
            raise UserError(
                f"set_epoch({epoch}) changed the dataset's length from {size} to {len(split)}. Keep the length "
                "fixed, or make the dataset a stream."
            )
        self._last = split, epoch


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

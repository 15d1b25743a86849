"""What a built-in split can tell the loader, beyond `trainer.protocols.Split`.

The loader goes by these classes and not by the members' names, by which a user's dataset may mean something else.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sized
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, StackDataset, Subset

from trainer.protocols import Resident

LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # in a sample, a 1 for each token that is scored


class BuiltInSplit:
    """The base of the map-style datasets that built-in sources open. Its defaults promise nothing."""

    sample_lengths: np.ndarray | None = None  # in tokens, for samples that are padded
    interleave: int | None = None  # shuffle so that this many places are read forward at a time
    media_bytes: int = 0  # the most that a sample's images or sound take in a batch; preparing them is worth workers
    is_quick_to_read: ClassVar[bool] = False  # loader workers would cost more than they save
    is_stored: ClassVar[bool] = False  # the samples lie ready, so a look at them draws nothing and changes nothing

    def text_checksum(self) -> int | None:
        """Return a checksum of the text that the samples are cut from, if they are."""
        return None

    def origin(self, index: int) -> dict[str, Any]:
        """Return where a sample comes from, as plain values: its `path`, or its `file`, `row` and `cells`."""
        return {}


class KeyedSplit(BuiltInSplit, Sized):
    """A split that knows each sample by a hash of its content."""

    @abstractmethod
    def sample_keys(self, indices: np.ndarray) -> np.ndarray:
        """Return the samples' hashes, which no padding changes."""


class FileSplit(BuiltInSplit, Sized):
    """A split whose samples are files, which are too many to hash."""

    @abstractmethod
    def probe(self, index: int, size: int) -> tuple[bytes, Any]:
        """Return the first `size` bytes of a sample's file, and its target or None."""


class EncodedSplit(BuiltInSplit, ABC):
    """Images that workers only read, and that `decode_on_device` decodes."""

    @abstractmethod
    def difference_from_pillow(self, device: torch.device) -> str | None:
        """Decode a few photos on the device and with Pillow. Return what is wrong, or None if they agree."""


class ImageSplit(BuiltInSplit, ABC):
    """Images that the device may prepare in place of the workers, as data.decode decides."""

    is_cached: bool  # the decoded pixels lie in a file

    @property
    @abstractmethod
    def is_augmented(self) -> bool:
        """Whether the images are cropped at random. Only such images are prepared on the device."""

    @abstractmethod
    def why_only_on_cpu(self) -> str | None:
        """Return the reason if the device cannot prepare these images."""

    @abstractmethod
    def cache_as_tensors(self) -> Resident | None:
        """Return the cache in a form that the device can crop from, or None if an image is unreadable."""

    @abstractmethod
    def encoded(self) -> EncodedSplit:
        """Return the same samples as files that are not yet decoded."""


def built_in_members(dataset: Any) -> BuiltInSplit:
    """Return the dataset if it is built in, and otherwise the defaults."""
    return dataset if isinstance(dataset, BuiltInSplit) else BuiltInSplit()


def are_one_function(members: list[Any]) -> bool:
    """Whether these are one function, one method of several objects, or objects of one class."""
    return len({getattr(each, "__func__", each) if inspect.isroutine(each) else type(each) for each in members}) == 1


def wrapped(dataset: Any) -> list[Any]:
    """Return the datasets within one of torch's wrappers, which hide their optional members."""
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    if isinstance(dataset, ConcatDataset | ChainDataset | StackDataset):
        return list(dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets)
    return []


def owners(dataset: Any, member: str) -> Iterator[Any]:
    """Yield the outermost datasets that have the member."""
    if getattr(dataset, member, None) is not None:
        yield dataset
    else:
        for part in wrapped(dataset):
            yield from owners(part, member)

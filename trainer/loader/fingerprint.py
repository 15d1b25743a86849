"""Tells whether a continued run's training data is still the data that it began with.

A fingerprint has a checksum, which must stay the same, and hashes of a few evenly spaced samples, of which most must.
So a damaged image may be replaced. Neither depends on a path or a file's time, and no code of the user's runs for them.
"""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from trainer.interfaces.split import FileSplit, KeyedSplit, built_in_members
from trainer.loader.mixture import Mixture

_PROBES = 32
_PROBED_VALUES = 16
_PROBED_BYTES = 1 << 16


class Fingerprint(TypedDict):
    """What a checkpoint stores of the training data."""

    checksum: str
    probes: list[str]


def fingerprint(dataset: Any) -> Fingerprint | None:
    """Return None for a stream, and for a dataset whose samples only its own code can give."""
    if isinstance(dataset, Mixture):
        parts = [part for part in map(fingerprint, dataset.parts) if part]
        probes = [probe for part in parts for probe in part["probes"]]
        return Fingerprint(checksum=_hash([part["checksum"] for part in parts]), probes=probes)
    if (checksum := built_in_members(dataset).text_checksum()) is not None:
        return Fingerprint(checksum=str(checksum), probes=[])
    if isinstance(dataset, KeyedSplit):
        keys = dataset.sample_keys(np.arange(len(dataset)))
        return Fingerprint(checksum=_hash(keys.tobytes()), probes=[])
    if isinstance(dataset, FileSplit):
        files = (dataset.probe(index, _PROBED_BYTES) for index in _spaced(len(dataset)))
        return Fingerprint(checksum="", probes=[_hash([content, *_values(target)]) for content, target in files])
    if _is_stored(dataset):
        samples = (_stored(dataset, index) for index in _spaced(len(dataset)))
        return Fingerprint(checksum="", probes=[_hash(list(_values(sample))) for sample in samples])
    return None


def differs(before: Fingerprint | None, now: Fingerprint | None) -> bool:
    if not before or not now:
        return False
    changed = sum(old != new for old, new in zip(before["probes"], now["probes"], strict=False))
    return before["checksum"] != now["checksum"] or 2 * changed > len(before["probes"])


def _is_stored(dataset: Any) -> bool:
    """Whether the samples lie ready, so that a look at them draws nothing and changes nothing."""
    getitem: Any = getattr(type(dataset), "__getitem__", None)
    if getitem is Subset.__getitem__:
        return _is_stored(dataset.dataset)
    if getitem is ConcatDataset.__getitem__:
        return all(map(_is_stored, dataset.datasets))
    if type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None):
        return dataset.format["type"] != "custom"
    return getitem is TensorDataset.__getitem__ or type(dataset) in (list, tuple) or built_in_members(dataset).is_stored


def _stored(dataset: Any, index: int) -> Any:
    with suppress(OSError, ValueError):  # the loader reports a sample that cannot be read, and says why
        return dataset[index]
    return None


def _values(sample: Any) -> Iterator[Any]:
    """Yield what is sure to be the same in another process, on another machine and in another folder."""
    if isinstance(sample, Mapping):
        sample = [sample[key] for key in sorted(sample, key=str)]
    if isinstance(sample, float) or (isinstance(sample, np.ndarray | np.number) and sample.dtype.kind in "biuf"):
        sample = torch.from_numpy(_thinned(np.reshape(sample, -1)).astype(np.float64))
    if isinstance(sample, list | tuple):
        for part in _thinned(sample):
            yield from _values(part)
    elif isinstance(sample, torch.Tensor) and sample.layout == torch.strided and not sample.is_complex():
        values = _thinned(sample.detach().reshape(-1))
        # Rounded, since features that a script computes anew may differ in their last bits.
        yield (values.bfloat16() if values.is_floating_point() else values).tolist()
    elif isinstance(sample, int) or (isinstance(sample, str) and not _is_like_a_path(sample)):
        yield sample


def _is_like_a_path(text: str) -> bool:
    return os.sep in text and (" " not in text or os.path.exists(text))


def _thinned(values: Any) -> Any:
    return values[:: len(values) // _PROBED_VALUES + 1]


def _spaced(size: int) -> list[int]:
    return np.linspace(0, size - 1, min(size, _PROBES)).astype(int).tolist()


def _hash(value: Any) -> str:
    content = value if isinstance(value, bytes) else ascii(value).encode()
    return hashlib.blake2b(content, digest_size=8).hexdigest()

"""Which samples a run holds out of its training data, and whether that still holds when the data has changed.

Files and rows are divided class by class and remembered by their content. A user's dataset is divided at random, and a
text loses its end. Stored runs depend on these rules and on the records' keys, so neither may ever change.
"""

import functools
import logging
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from trainer.config.schema import require, require_int
from trainer.errors import UserError
from trainer.protocols import Purpose

log = logging.getLogger(__name__)


def require_val_fraction(fraction: Any) -> None:
    usable = isinstance(fraction, int | float) and 0 <= fraction < 1
    require(usable, "data.val_fraction", fraction, "a number that is at least 0 and less than 1")


def report_leak(problem: str, remedy: str, purpose: Purpose, is_same_data: bool = False) -> None:
    """Refuse held-out data that may have been trained on. A new run is only warned where its data may be other data."""
    if purpose != "start" or is_same_data:
        raise UserError(f"{problem}. {remedy}")
    log.warning("%s", problem)


def random_rows(size: int, fraction: float, seed: int, split: str) -> np.ndarray:
    order = np.random.RandomState(seed % 2**32).permutation(size)
    held = max(round(size * fraction), 1)
    return np.sort(order[held:] if split == "train" else order[:held])


@dataclass
class PublishedSplits:
    """For a dataset that is published as training and test images. The test images must not choose best.pt."""

    val_fraction: float
    validate_on_test: bool

    def __post_init__(self) -> None:
        require_val_fraction(self.val_fraction)
        is_switch = isinstance(self.validate_on_test, bool)
        require(is_switch, "data.validate_on_test", self.validate_on_test, "true or false")

    def part(self, split: str) -> str | None:
        """Return which published part the split is taken from, or None if the run has no such split."""
        if self.validate_on_test:
            return {"train": "train", "val": "test"}.get(split)
        if split == "val":
            return "train" if self.val_fraction else None
        return split

    def rows(self, split: str, size: int) -> np.ndarray | slice:
        if self.validate_on_test or split == "test" or not self.val_fraction:
            return slice(None)
        return random_rows(size, self.val_fraction, 0, split)


def text_spans(size: int, fraction: float, least: int, held_out: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Return each split's start and stop in a text. The `held_out` splits each take `fraction` of it from its end."""
    held = max(round(size * fraction), least)
    end = size - held * len(held_out)
    return {"train": (0, end), **{split: (end + n * held, end + (n + 1) * held) for n, split in enumerate(held_out)}}


def review_text(before: dict[str, Any], now: dict[str, Any], checksum_key: str, purpose: Purpose) -> None:
    """Compare two records of a text, each with its `file`, its checksum and the number of tokens `trained` on."""
    is_same = before[checksum_key] == now[checksum_key]
    is_related = is_same or before["file"] == now["file"] or purpose == "continue"
    if is_related and not (is_same and now["trained"] >= before["trained"]):
        problem = f"{now['file']} or its held-out share has changed, so its end may have been trained on"
        report_leak(problem, "Restore it, or validate on a text that the run never saw.", purpose, is_same)


class Items(NamedTuple):
    """The files or rows that the training data has now."""

    root: str
    classes: list[str]
    labels: np.ndarray
    keys: np.ndarray  # two hashes for each: of its content, and of its name or target
    groups: np.ndarray | None = None  # items with the same hash here stay on one side, as copies do


class Division(NamedTuple):
    """Which of the Items are trained on, and which are held out."""

    train: np.ndarray  # indices into the Items
    val: np.ndarray
    is_own_data: bool = True  # false when a run is evaluated on other data than it was trained on


@dataclass
class ContentHoldout:
    """Holds out a share of each class. The run remembers its samples by content, so renaming them changes nothing."""

    fraction: float
    seed: int
    lacks_val: bool  # the source has training data and no validation data
    find_items: Callable[[], Items]
    record: dict[str, Any] | None = None
    purpose: Purpose = "start"
    seen: np.ndarray | None = None  # the contents that the recalled weights were trained on, if that is known

    def __post_init__(self) -> None:
        require_int("data.split_seed", self.seed, 0)

    def divides(self, split: str) -> bool:
        """Whether this split is a part of the training data."""
        return split != "test" and self.lacks_val and bool(self.fraction or self.record)

    def rows(self, split: str, size: int) -> np.ndarray:
        """Return the split's part of the training data, or all `size` rows of a split that has data of its own."""
        return getattr(self.division, split) if self.divides(split) else np.arange(size)

    def remember(self) -> dict[str, Any] | None:
        if not self.divides("val"):
            return None
        items = self._items
        train, val, _ = self.division
        return {"root": items.root, "train": torch.tensor(items.keys[train]), "val": torch.tensor(items.keys[val])}

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        self.purpose = purpose
        if "val" in record:
            self.record = record
            self.seen = record["train"].numpy()[:, 0]
        elif "seen" in record and (purpose == "start" or not self.divides("val")):
            self.seen = record["seen"].numpy()
        elif record.get("trained_on_all") and self.divides("val"):
            problem = "these weights were trained with nothing held out, so they may have seen the validation samples"
            report_leak(problem, "Name a data.val, or set data.val_fraction=0.", purpose)

    @functools.cached_property
    def _items(self) -> Items:
        return self.find_items()

    @functools.cached_property
    def division(self) -> Division:
        items = self._items
        record = self.record
        if not record:
            is_seen = np.isin(items.keys[:, 0], [] if self.seen is None else self.seen)
            if is_seen.all():
                raise UserError(
                    "these weights were trained on all of data.train, so nothing is left to validate on. Name a "
                    "data.val, or set data.val_fraction=0."
                )
            return self._with_new(np.flatnonzero(is_seen), np.zeros(0, np.int64), np.flatnonzero(~is_seen))
        known = np.concatenate([record["train"].numpy(), record["val"].numpy()])
        is_own = record["root"] == items.root or np.isin(known[:, 0], items.keys[:, 0]).mean() >= 0.5
        trained, held = np.split(_find(known, items.keys, by_name=is_own), [len(record["train"])])
        new = np.setdiff1d(np.arange(len(items.labels)), np.concatenate([trained, held]))
        held = held[held >= 0]
        if self.purpose == "continue":  # new samples take the places of those that are gone, which keeps the order
            gaps = np.flatnonzero(trained < 0)[: len(new)]
            trained[gaps] = new[: len(gaps)]
            new = new[len(gaps) :]
            return Division(np.concatenate([trained[trained >= 0], new]), held)
        copies = np.isin(items.keys[new, 0], known[: len(record["train"]), 0])  # these count as trained on
        trained = np.concatenate([trained[trained >= 0], new[copies]])
        new = new[~copies]
        if self.purpose == "start":
            return self._with_new(trained, held, new)
        if is_own and len(new):
            log.info("%d samples are new since the run began, and are not scored", len(new))
        elif len(trained) and not is_own:
            log.info("%d samples were trained on, and are not scored", len(trained))
        return Division(np.sort(trained), np.sort(held if is_own else np.concatenate([held, new])), is_own)

    def _with_new(self, trained: np.ndarray, held: np.ndarray, new: np.ndarray) -> Division:
        """Divide the `new` samples, and add them to those that are already divided. A group stays on one side."""
        items = self._items
        is_grouped = items.groups is not None and len(np.unique(items.groups)) > 1
        groups: Any = items.groups if is_grouped else items.keys[:, 0]
        contents = groups[new]
        is_held = np.isin(contents, groups[held])
        _, firsts, sizes = np.unique(contents, return_index=True, return_counts=True)
        # A group that is larger than the whole share, as that of all chats that open with "Hi", is trained on.
        firsts = np.sort(firsts[sizes <= max(self.fraction * len(new), np.median(sizes) if len(new) else 0)])
        firsts = firsts[~is_held[firsts] & ~np.isin(contents[firsts], groups[trained])]
        drawn = _stratified(items.classes, items.labels[new[firsts]], self.fraction, self.seed)
        chosen = is_held | np.isin(contents, contents[firsts[drawn]])
        return Division(np.sort(np.concatenate([trained, new[~chosen]])), np.sort(np.concatenate([held, new[chosen]])))


def _stratified(classes: list[str], labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask that holds out the same share of each class, and leaves each at least one training sample."""
    held_out = np.zeros(len(labels), bool)
    order = np.argsort(labels, kind="stable")
    starts = np.searchsorted(labels[order], np.arange(len(classes) + 1))
    for name, start, stop in zip(classes, starts, starts[1:], strict=False):
        share = min(max(round((stop - start) * fraction), fraction > 0), stop - start - 1)
        generator = np.random.RandomState([seed % 2**32, zlib.crc32(os.fsencode(name))])
        held_out[order[start + generator.permutation(stop - start)[: max(share, 0)]]] = True
    return held_out


def _find(known: np.ndarray, present: np.ndarray, by_name: bool) -> np.ndarray:
    """Return the present index of each known sample, or -1 if it is gone.

    Samples are matched by content and name first, then by content alone, and last, for edited ones, by name alone.
    """
    found = np.full(len(known), -1)
    free = np.ones(len(present), bool)
    rounds = [[0, 1], [0], [1]] if by_name else [[0, 1], [0]]
    for columns in rounds:
        known_keys, present_keys = (np.bitwise_xor.reduce(keys[:, columns], 1).tolist() for keys in (known, present))
        candidates = defaultdict(list)
        for number in np.flatnonzero(free)[::-1].tolist():
            candidates[present_keys[number]].append(number)
        for place in np.flatnonzero(found < 0).tolist():
            if numbers := candidates.get(known_keys[place]):
                found[place] = number = numbers.pop()
                free[number] = False
    return found

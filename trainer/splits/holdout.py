"""Which samples a run holds out of its training data, and whether that still holds when the data has changed.

Files and rows are divided class by class and remembered by their content. A user's dataset is divided at random, and a
text loses its end. Stored runs depend on the last two rules and on the records' keys, so those may never change.
"""

import functools
import logging
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from trainer.config.schema import require, require_int
from trainer.errors import UserError
from trainer.protocols import Purpose

log = logging.getLogger(__name__)

_SAMPLED_TOKENS = 1024


def require_val_fraction(fraction: Any) -> None:
    usable = isinstance(fraction, int | float) and 0 <= fraction < 1
    require(usable, "data.val_fraction", fraction, "a number that is at least 0 and less than 1")


def report_leak(problem: str, remedy: str, purpose: Purpose, is_likely: bool = False) -> None:
    """Refuse held-out data that may have been trained on. A new run is only warned if nothing points to an overlap."""
    if purpose != "start" or is_likely:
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


def text_sample(tokens: np.ndarray, trained: int) -> int:
    """Return a checksum of tokens from all over the `trained` start of a text, which any insertion there changes."""
    stop = trained * 99 // 100  # the last words may be tokenised in another way when more text follows
    return zlib.crc32(tokens[: stop : stop // _SAMPLED_TOKENS + 1].tobytes())


def review_text(
    before: dict[str, Any], now: dict[str, Any], checksum_key: str, tokens: np.ndarray, purpose: Purpose
) -> None:
    """Compare two records of a text, each with its `file`, its checksum and the number of tokens `trained` on."""
    is_same = before[checksum_key] == now[checksum_key]
    if not (is_same or before["file"] == now["file"] or purpose == "continue"):
        return
    # A new run may add text at the end, since all that it holds out then lies behind what was trained on.
    has_grown = purpose == "start" and before.get("sample") == text_sample(tokens, before["trained"])
    if now["trained"] < before["trained"] or not (is_same or has_grown):
        raise UserError(
            f"{now['file']} or its held-out share has changed, so its end may have been trained on. Restore it, or "
            "validate on a text that the run never saw. If it is another text, rename it."
        )


class Items(NamedTuple):
    """The files or rows that the training data has now."""

    root: str
    classes: list[str]
    labels: np.ndarray
    keys: np.ndarray  # two hashes for each: of its content, and of its name or target
    gists: np.ndarray | None = None  # of texts: a hash that blanks and letter case do not change
    questions: np.ndarray | None = None  # such hashes of the first question, of the first two and so on, and of all


def likenesses(items: Items, trained: np.ndarray) -> dict[str, torch.Tensor]:
    """Return the entries of a record by which later jobs know near copies of the `trained` items."""
    record = {}
    if items.gists is not None:
        record["gists"] = torch.from_numpy(np.unique(items.gists[trained]))
    if items.questions is not None:
        record["questions"] = torch.from_numpy(np.unique(items.questions[trained, -1]))
    return record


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
        self.seen_gists = np.zeros(0, np.int64)
        self._seen_questions = np.zeros(0, np.int64)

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
        record = {
            "root": items.root,
            "train": torch.tensor(items.keys[train]),
            "val": torch.tensor(items.keys[val]),
            **likenesses(items, train),
        }
        if items.gists is not None:
            record["held_gists"] = torch.from_numpy(np.unique(items.gists[val]))
        return record

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        """The record may be that of any kind of source. What does not concern files and rows is passed over."""
        self.purpose = purpose
        if "sets" in record and purpose != "continue":
            record = _as_one_set(record["sets"].values())
        if "gists" in record:
            self.seen_gists = record["gists"].numpy()
        if "questions" in record:
            self._seen_questions = record["questions"].numpy()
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
            is_seen = self._is_seen()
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
        copies = self._is_seen()[new]  # these count as trained on
        trained = np.concatenate([trained[trained >= 0], new[copies]])
        new = new[~copies]
        if self.purpose == "start":
            if items.gists is not None and "held_gists" in record:  # near copies of what was held out stay out too
                stays_out = np.isin(items.gists[new], record["held_gists"].numpy())
                held = np.union1d(held, new[stays_out])
                new = new[~stays_out]
            return self._with_new(trained, held, new)
        if is_own and len(new):
            log.info("%d samples are new since the run began, and are not scored", len(new))
        elif len(trained) and not is_own:
            log.info("%d samples were trained on, and are not scored", len(trained))
        return Division(np.sort(trained), np.sort(held if is_own else np.concatenate([held, new])), is_own)

    def _is_seen(self) -> np.ndarray:
        """Return for each item whether the recalled weights were trained on it, or on a copy."""
        items = self._items
        if self.seen is None:
            return np.zeros(len(items.keys), bool)
        is_seen = np.isin(items.keys[:, 0], self.seen)
        return is_seen if items.gists is None else is_seen | np.isin(items.gists, self.seen_gists)

    def _with_new(self, trained: np.ndarray, held: np.ndarray, new: np.ndarray) -> Division:
        """Divide the `new` samples, and add them to those that are already divided. A group stays on one side."""
        items = self._items
        groups = _groups(items, self.fraction)
        is_held = np.isin(groups[new], groups[held])
        free = new[~is_held & ~np.isin(groups[new], groups[trained])]
        is_held |= np.isin(groups[new], self._draw_groups(free, groups))
        division = Division(np.union1d(trained, new[~is_held]), np.union1d(held, new[is_held]))
        self._review_share(len(division.val), len(free) + len(held))
        return division

    def _draw_groups(self, free: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return the groups to hold out of the `free` items: of each class, as near to its share as they allow."""
        items = self._items
        if not len(free) or not self.fraction:
            return groups[:0]
        _, firsts, sizes = np.unique(groups[free], return_index=True, return_counts=True)
        in_order = np.argsort(firsts)
        firsts = free[firsts[in_order]]
        sizes = sizes[in_order]
        # A group that is larger than the whole share, as that of all rows that only ask "Hi", is trained on.
        is_small = sizes <= max(self.fraction * len(free), np.median(sizes))
        may_be_held = is_small
        if items.questions is not None:
            # Questions that an earlier stage has answered make a poor test, as long as there are enough others.
            is_unasked = may_be_held & ~np.isin(items.questions[firsts, -1], self._seen_questions)
            if sizes[is_unasked].sum() >= self.fraction * len(free) / 2:
                may_be_held = is_unasked
        by_class = np.argsort(items.labels[firsts], kind="stable")
        starts = np.searchsorted(items.labels[firsts][by_class], np.arange(len(items.classes) + 1))
        drawn = []
        for name, start, stop in zip(items.classes, starts, starts[1:], strict=False):
            members = by_class[start:stop]
            candidates = members[may_be_held[members]]
            generator = np.random.RandomState([self.seed % 2**32, zlib.crc32(os.fsencode(name))])
            candidates = candidates[generator.permutation(len(candidates))]
            if len(candidates) == len(members):
                candidates = candidates[:-1]  # each class keeps something to train on
            # Beside a very large group, the share must not take most of the others away from training.
            most = sizes[members[is_small[members]]].sum() * max(self.fraction, 0.5)
            wanted = max(round(min(sizes[members].sum() * self.fraction, most)), 1)
            drawn.append(candidates[_adding_up_to(wanted, sizes[candidates])])
        return groups[firsts[np.concatenate(drawn)]]

    def _review_share(self, held: int, divisible: int) -> None:
        """`divisible` leaves out the samples that the recalled weights were trained on."""
        asked = self.fraction * divisible
        least_possible = len(self._items.classes)  # each class gives at least one sample
        if self.fraction and not held:
            cause = "it has too few different samples"
            if self.seen is not None:
                cause += " that the starting weights were not trained on"
            log.warning(
                f"nothing can be held out of data.train, since {cause}, so this run has no validation. Name a "
                "data.val, or set data.val_fraction=0."
            )
        elif self.fraction and not asked / 2 - 1 <= held <= 2 * asked + least_possible:
            log.warning(
                f"{held} samples are held out, and data.val_fraction={self.fraction} asks for {round(asked)}. Copies, "
                "and rows that ask the same, stay on one side. To choose the samples yourself, name a data.val."
            )


def _groups(items: Items, fraction: float) -> np.ndarray:
    """Return a hash for each item. Those with the same hash stay on one side: copies, and rows that ask the same."""
    copies = items.keys[:, 0] if items.gists is None else items.gists
    if items.questions is None:
        return copies
    groups = items.questions[:, 0]
    # Many different chats may open with "Hi". Such a large group is told apart by its later questions.
    for depth, finer in enumerate(items.questions.T[1:-1], start=2):
        _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        _, firsts = np.unique(finer, return_index=True)
        branches = np.bincount(members[firsts], minlength=len(sizes))
        # One chat that has a row for each of its answers makes a branch for each question so far, and stays whole.
        is_divided = (sizes > fraction * len(groups) / 2) & (branches > depth)
        groups = np.where(is_divided[members], finer, groups)
    return groups if len(np.unique(groups)) > 1 else copies


def _adding_up_to(wanted: int, sizes: np.ndarray) -> list[int]:
    """Go through the sizes, and return the places of those that bring their sum nearer to `wanted`, at least one."""
    places = []
    for place, size in enumerate(sizes.tolist()):
        if wanted <= 0:
            break
        if size < 2 * wanted:
            places.append(place)
            wanted -= size
    return places if places or not len(sizes) else [int(sizes.argmin())]


def _as_one_set(records: Iterable[dict[str, Any] | None]) -> dict[str, Any]:
    """Join the records of a mixture's sets into one that says what was trained on."""
    parts = defaultdict(list)
    joined: dict[str, Any] = {}
    for record in filter(None, records):
        if "val" in record:
            parts["seen"].append(record["train"][:, 0])
        for key in record.keys() & {"seen", "gists", "questions"}:
            parts[key].append(record[key])
        if record.get("trained_on_all"):
            joined["trained_on_all"] = True
    return joined | {key: torch.cat(tensors) for key, tensors in parts.items()}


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

"""Which files a run trains on and which it holds out, remembered by content, so that it outlasts any renaming."""

import logging
import os
import zlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

log = logging.getLogger(__name__)


def stratified(classes: list[str], labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Each class gives the same share. Stored runs depend on this rule, so it may never change."""
    held_out, order = np.zeros(len(labels), bool), np.argsort(labels, kind="stable")
    starts = np.searchsorted(labels[order], np.arange(len(classes) + 1))
    for name, start, stop in zip(classes, starts, starts[1:], strict=False):
        share = min(max(round((stop - start) * fraction), fraction > 0), stop - start - 1)
        generator = np.random.RandomState([seed % 2**32, zlib.crc32(os.fsencode(name))])
        held_out[order[start + generator.permutation(stop - start)[: max(share, 0)]]] = True
    return held_out


@dataclass
class Items:
    """The samples that are there now."""

    root: str
    classes: list[str]
    labels: np.ndarray
    keys: np.ndarray  # for each, a hash of its content and one of its name


@dataclass
class Holdout:
    train: np.ndarray  # the items' numbers
    val: np.ndarray
    is_own_data: bool = True

    def record(self, items: Items) -> dict[str, Any]:
        parts = {"train": self.train, "val": self.val}
        return {"root": items.root, **{name: torch.from_numpy(items.keys[part]) for name, part in parts.items()}}


def divide(items: Items, fraction: float, seed: int, record: dict[str, Any] | None, purpose: str) -> Holdout:
    trained = held = np.zeros(0, np.int64)
    is_own = True
    if record:
        known = np.concatenate([record["train"].numpy(), record["val"].numpy()])
        is_own = record["root"] == items.root or np.isin(known[:, 0], items.keys[:, 0]).mean() >= 0.5
        trained, held = np.split(_find(known, items.keys, by_name=is_own), [len(record["train"])])
    new = np.setdiff1d(np.arange(len(items.labels)), np.concatenate([trained, held]))
    held = held[held >= 0]
    if record and purpose == "continue":  # new files fill the places of those that are gone, which keeps the order
        gaps = np.flatnonzero(trained < 0)[: len(new)]
        trained[gaps], new = new[: len(gaps)], new[len(gaps) :]
        return Holdout(np.concatenate([trained[trained >= 0], new]), held)
    trained = trained[trained >= 0]
    if record:  # a copy of a training sample is none that was never trained on
        copies = np.isin(items.keys[new, 0], known[: len(record["train"]), 0])
        trained, new = np.concatenate([trained, new[copies]]), new[~copies]
    if record and purpose == "evaluate":
        if is_own and len(new):
            log.info("%d samples are new since the run began, and are not scored", len(new))
        elif len(trained) and not is_own:
            log.info("%d samples were trained on, and are not scored", len(trained))
        return Holdout(np.sort(trained), np.sort(held if is_own else np.concatenate([held, new])), is_own)
    chosen = stratified(items.classes, items.labels[new], fraction, seed)
    holdout = Holdout(np.sort(np.concatenate([trained, new[~chosen]])), np.sort(np.concatenate([held, new[chosen]])))
    if twins := int(np.isin(items.keys[holdout.val, 0], items.keys[holdout.train, 0]).sum()):
        log.warning("%d held-out samples are exact copies of training samples, so the scores will be too good", twins)
    return holdout


def _find(known: np.ndarray, present: np.ndarray, by_name: bool) -> np.ndarray:
    """Each known sample's number now, or -1: by content and name, else by content, else (edited) by name."""
    found, free = np.full(len(known), -1), np.ones(len(present), bool)
    for columns in ([0, 1], [0], [1])[: 2 + by_name]:
        candidates = defaultdict(list)
        numbers = np.flatnonzero(free)[::-1]
        for number, key in zip(
            numbers.tolist(), np.bitwise_xor.reduce(present[numbers][:, columns], 1).tolist(), strict=True
        ):
            candidates[key].append(number)
        places = np.flatnonzero(found < 0)
        for place, key in zip(
            places.tolist(), np.bitwise_xor.reduce(known[places][:, columns], 1).tolist(), strict=True
        ):
            if candidates.get(key):
                found[place] = number = candidates[key].pop()
                free[number] = False
    return found

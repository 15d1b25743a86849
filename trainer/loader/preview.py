"""The first samples as the model gets them, with the scored tokens marked."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.interfaces.split import LOSS_MASKS
from trainer.loader.base import Loader
from trainer.loader.sampler import MicroBatch
from trainer.protocols import IGNORED_LABEL, DataInfo


def first_batch(loader: Loader, count: int) -> Any:
    return loader.peek(MicroBatch(0, 0, np.arange(min(count, len(loader.split) or count)), 0))


def preview(batch: Any, info: DataInfo, kind: str) -> str | None:
    """`kind` is that of the target. Return None if the batch has no tokens."""
    if info.tokenizer is None or not isinstance(batch, Mapping) or getattr(batch.get("input_ids"), "ndim", 0) != 2:
        return None
    shown = ["The loss falls on what stands between ⟦ and ⟧."]
    for number in range(len(batch["input_ids"])):
        row = {name: values[number].tolist() for name, values in batch.items() if hasattr(values, "tolist")}
        name = f"pair {number // 2 + 1}, {('chosen', 'rejected')[number % 2]}" if kind == "preference" else None
        text, count, scored = _shown(row, info, kind)
        shown.append(f"--- {name or f'sample {number + 1}'}: {count} tokens, {scored} scored\n{text}")
    return "\n".join(shown)


def _shown(row: dict[str, Any], info: DataInfo, kind: str) -> tuple[str, int, int]:
    decode, real = info.tokenizer.decode, row.get("attention_mask") or itertools.repeat(1)
    tokens, labels = list(itertools.compress(row["input_ids"], real)), row.get("labels", row["input_ids"])
    if kind == "sequence":
        targets = [label for label in labels if label != IGNORED_LABEL]
        return f"{decode(tokens)}\n⟦{decode(targets)}⟧", len(tokens) + len(targets), len(targets)
    if kind not in ("text", "preference", "tags"):
        return (
            f"{decode(tokens)} ⟦{info.classes[labels] if info.classes and type(labels) is int else labels}⟧",
            len(tokens),
            0,
        )
    for mask in filter(None, map(row.get, LOSS_MASKS)):
        labels = [label if is_scored else IGNORED_LABEL for label, is_scored in zip(labels, mask, strict=True)]
    labels = list(itertools.compress(labels, real))
    if kind == "tags":
        names = [f"⟦{(info.classes or [])[label]}⟧" if label != IGNORED_LABEL else "" for label in labels]
        pieces = map(str.__add__, info.tokenizer.convert_ids_to_tokens(tokens), names)
        return " ".join(pieces), len(tokens), sum(map(bool, names))
    marks, text, done, stop = [False, *(label != IGNORED_LABEL for label in labels[1:])], "", 0, 0
    for is_scored, run in itertools.groupby(marks):
        whole = decode(tokens[: (stop := stop + len(list(run)))])  # decoded alone, a part could lose its first blank
        text, done = text + (f"⟦{whole[done:]}⟧" if is_scored else whole[done:]), len(whole)
    return text, len(tokens), sum(marks)

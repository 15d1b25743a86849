"""The first samples as the model gets them, with the scored tokens marked."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from trainer.config.schema import LANGUAGE_KINDS, PAIR_KINDS
from trainer.interfaces.split import LOSS_MASKS
from trainer.loader.base import Loader
from trainer.loader.sampler import MicroBatch
from trainer.protocols import IGNORED_LABEL, DataInfo

_HEADINGS = {
    "prompt": "The model goes on from the end of each prompt, and the loss falls on what it writes.",
    "ranking": "The model reads each text whole, and its answer stands between ⟦ and ⟧.",
}
_SHOWN_KEYS = ("input_ids", "attention_mask", "labels", *LOSS_MASKS)
_REPEATED = re.compile(r"(<[^<>]+>)\1{3,}")


def first_batch(loader: Loader, count: int) -> Any:
    return loader.peek(MicroBatch(0, 0, np.arange(min(count, len(loader.split) or count)), 0))


def preview(batch: Any, info: DataInfo, kind: str) -> str | None:
    """`kind` is that of the target. Return None if the batch has no tokens."""
    leading = "labels" if kind == "speech" else "input_ids"
    if info.tokenizer is None or not isinstance(batch, Mapping) or getattr(batch.get(leading), "ndim", 0) != 2:
        return None
    lines = [_HEADINGS.get(kind, "The loss falls on what stands between ⟦ and ⟧.")]
    for number in range(len(batch[leading])):
        row = {name: values[number].tolist() for name, values in batch.items() if name in _SHOWN_KEYS}
        name = f"sample {number + 1}"
        if kind in PAIR_KINDS:
            name = f"pair {number // 2 + 1}, {'rejected' if number % 2 else 'chosen'}"
        shown = _shown(row, info, kind)
        text = _REPEATED.sub(_counted, shown.text) if "images" in info.preprocessing else shown.text
        lines.append(f"--- {name}: {shown.tokens} tokens, {shown.scored} scored\n{text}")
    return "\n".join(lines)


def _counted(run: re.Match[str]) -> str:
    return f"{run[1]}\N{MULTIPLICATION SIGN}{len(run[0]) // len(run[1])}"


class _Shown(NamedTuple):
    text: str
    tokens: int
    scored: int


def _shown(row: dict[str, Any], info: DataInfo, kind: str) -> _Shown:
    decode = info.tokenizer.decode
    if kind == "speech":
        targets = [label for label in row["labels"] if label != IGNORED_LABEL]
        return _Shown(f"⟦{decode(targets)}⟧", len(targets), len(targets))
    is_real = row.get("attention_mask") or itertools.repeat(1)
    tokens = list(itertools.compress(row["input_ids"], is_real))
    labels = row.get("labels", row["input_ids"])
    if kind == "sequence":
        targets = [label for label in labels if label != IGNORED_LABEL]
        return _Shown(f"{decode(tokens)}\n⟦{decode(targets)}⟧", len(tokens) + len(targets), len(targets))
    if kind not in (*LANGUAGE_KINDS, *PAIR_KINDS, "tags"):
        target = info.classes[labels] if info.classes and type(labels) is int else labels
        return _Shown(f"{decode(tokens)} ⟦{target}⟧", len(tokens), 0)
    for mask in filter(None, map(row.get, LOSS_MASKS)):
        labels = [label if is_scored else IGNORED_LABEL for label, is_scored in zip(labels, mask, strict=True)]
    labels = list(itertools.compress(labels, is_real))
    if kind == "tags":
        return _with_tags(tokens, labels, info)
    return _with_scored_runs(tokens, labels, decode)


def _with_tags(tokens: list[int], labels: list[int], info: DataInfo) -> _Shown:
    classes = info.classes or []
    tags = ["" if label == IGNORED_LABEL else f"⟦{classes[label]}⟧" for label in labels]
    pieces = info.tokenizer.convert_ids_to_tokens(tokens)
    text = " ".join(piece + tag for piece, tag in zip(pieces, tags, strict=False))
    return _Shown(text, len(tokens), sum(map(bool, tags)))


def _with_scored_runs(tokens: list[int], labels: list[int], decode: Callable[[list[int]], str]) -> _Shown:
    marks = [False, *(label != IGNORED_LABEL for label in labels[1:])]  # nothing predicts the first token
    text = ""
    stop = 0
    characters_done = 0
    for is_scored, run in itertools.groupby(marks):
        stop += len(list(run))
        whole = decode(tokens[:stop])  # decoded alone, a part could lose its first blank
        part = whole[characters_done:]
        text += f"⟦{part}⟧" if is_scored else part
        characters_done = len(whole)
    return _Shown(text, len(tokens), sum(marks))

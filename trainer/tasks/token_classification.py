"""A tag for each word, as in the recognition of named entities."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainer.data.records.questions import cell_of
from trainer.data.tokens.alignment import Aligner, Window, listed
from trainer.data.tokens.tokenizer import Tokenizing
from trainer.errors import UserError
from trainer.protocols import IGNORED_LABEL, DataInfo, Outcome
from trainer.tasks.language.generation import padded
from trainer.tasks.setup import Setup

_OUTSIDE = "O"
_PREFIXES = {"B": "B", "I": "I", "E": "E", "L": "E", "S": "S", "U": "S"}


def entities(tags: list[str]) -> list[tuple[str, int, int]]:
    """Return each entity's type, start and stop. As in CoNLL's script, an I- tag that follows no B- begins one."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(tags):
        prefix, kind = (_PREFIXES[tag[0]], tag[2:]) if tag[1:2] == "-" and tag[0] in _PREFIXES else ("I", tag)
        if tag != _OUTSIDE:
            goes_on = is_open and prefix in "IE" and found[-1][0] == kind
            found.append((kind, found.pop()[1] if goes_on else place, place + 1))
        is_open = tag != _OUTSIDE and prefix in "BI"
    return found


def _has_entities(classes: list[str]) -> bool:
    return _OUTSIDE in classes or any(name.startswith("B-") for name in classes)


@dataclass
class Tags:
    align: Aligner
    info: DataInfo
    column: Any

    def ask(self, question: str | Mapping[str, Any]) -> tuple[list[str], list[Window]]:
        words = listed("input", cell_of(question, self.column))
        return words, self.align(words)

    def answer(self, model: Any, sentences: list[tuple[list[str], list[Window]]]) -> list[dict[str, Any]]:
        windows, classes = [window for _, own in sentences for window in own], self.info.classes or []
        inputs = padded([window.tokens for window in windows], self.info.tokenizer.pad_token_id or 0, "right")
        device = next(model.parameters()).device
        best = model(**{name: value.to(device) for name, value in inputs.items()}).logits.argmax(-1).tolist()
        tags = (classes[row[first]] for row, window in zip(best, windows, strict=True) for first in window.firsts)
        return [self._row(words, list(itertools.islice(tags, len(words)))) for words, _ in sentences]

    def _row(self, words: list[str], tags: list[str]) -> dict[str, Any]:
        found = [{"type": kind, "text": " ".join(words[start:stop])} for kind, start, stop in entities(tags)]
        return {"output": tags, **({"entities": found} if _has_entities(self.info.classes or []) else {})}


class TokenClassification:
    built_in, reads_texts, target_kind = True, True, "tags"
    answers: Tags

    def __init__(self, info: DataInfo) -> None:
        self._info = info

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        data = setup.config.data
        self.answers = Tags(Aligner(Tokenizing.of(self._info, data.get("max_length"))), self._info, data.get("input"))

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        if not isinstance(batch, Mapping) or not {"input_ids", "labels"} <= batch.keys():
            raise UserError(
                "this task needs samples with input_ids and labels. Start from experiment=token_classifier."
            )
        labels = batch["labels"]
        logits = model(**{name: value for name, value in batch.items() if name not in ("labels", "continues")}).logits
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        best = logits.argmax(-1)
        outcome = Outcome(loss, (labels != IGNORED_LABEL).sum(), {"accuracy": (best == labels).sum()})
        if model.training:
            return outcome
        pairs = [row[row[:, 0] != IGNORED_LABEL].tolist() for row in torch.stack([labels, best], -1).cpu()]
        continues = batch["continues"].tolist() if "continues" in batch else [False] * len(pairs)
        return outcome._replace(per_sample={"pairs": pairs, "continues": continues})

    def summarize(self, means: dict[str, float], per_sample: dict[str, Any]) -> dict[str, float]:
        """An entity counts as found only with its type and both of its ends."""
        if not _has_entities(classes := self._info.classes or []):
            return {}
        true, given = list[str](), list[str]()
        for pairs, continues in zip(per_sample["pairs"], per_sample["continues"], strict=True):
            for tags, side in ((true, 0), (given, 1)):
                tags += [_OUTSIDE] * (not continues) + [classes[pair[side]] for pair in pairs]
        wanted, found = set(entities(true)), set(entities(given))
        right = len(wanted & found)
        return {
            "f1": 2 * right / max(len(wanted) + len(found), 1),
            "precision": right / max(len(found), 1),
            "recall": right / max(len(wanted), 1),
        }

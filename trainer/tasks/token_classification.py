"""A tag for each word, as in the recognition of named entities."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainer.errors import UserError
from trainer.interfaces.task import BuiltInTask, Setup, TaskNeeds
from trainer.protocols import IGNORED_LABEL, DataInfo, Outcome
from trainer.tasks.entities import entities, read_scheme
from trainer.tasks.language.generation import padded
from trainer.text.alignment import Aligner, Piece, Window, listed, pieces_of_text, pieces_of_words
from trainer.text.questions import cell_of
from trainer.text.tokenizer import USUAL_LENGTH, Tokenizing


@dataclass
class Sentence:
    """A text to tag. The model sees `pieces`, in which the punctuation around a word stands apart from it."""

    text: str
    pieces: list[Piece]
    windows: list[Window]


@dataclass
class Tags:
    """Answers command=predict with a tag for each word, and with the entities and their places in the text."""

    align: Aligner
    info: DataInfo
    column: Any

    def ask(self, question: str | Mapping[str, Any]) -> Sentence:
        cell = cell_of(question, self.column)
        words = listed("input", cell)
        is_running_text = isinstance(cell, str) and words == cell.split()
        text = cell if is_running_text else " ".join(words)
        pieces = pieces_of_text(text) if is_running_text else pieces_of_words(words)
        return Sentence(text, pieces, self.align([text[piece.start : piece.stop] for piece in pieces]))

    def answer(self, model: Any, sentences: list[Sentence], seeds: list[int]) -> list[dict[str, Any]]:
        windows = [window for sentence in sentences for window in sentence.windows]
        classes = self.info.classes or []
        inputs = padded([window.tokens for window in windows], self.info.tokenizer.pad_token_id or 0, "right")
        device = next(model.parameters()).device
        best = model(**{name: value.to(device) for name, value in inputs.items()}).logits.argmax(-1).tolist()
        tags = (classes[row[first]] for row, window in zip(best, windows, strict=True) for first in window.firsts)
        return [self._row(sentence, list(itertools.islice(tags, len(sentence.pieces)))) for sentence in sentences]

    def _row(self, sentence: Sentence, tags: list[str]) -> dict[str, Any]:
        row: dict[str, Any] = {
            "output": [tag for tag, piece in zip(tags, sentence.pieces, strict=True) if piece.is_word],
            "output_words": [sentence.text[piece.start : piece.stop] for piece in sentence.pieces if piece.is_word],
        }
        scheme = read_scheme(self.info.classes or [])
        if not scheme:
            return row
        row["entities"] = []
        for kind, first, end in entities(tags, scheme):
            if words := [piece for piece in sentence.pieces[first:end] if piece.is_word]:
                start = words[0].start
                stop = words[-1].stop
                row["entities"].append({"type": kind, "text": sentence.text[start:stop], "start": start, "end": stop})
        return row


class TokenClassification(BuiltInTask):
    """task=token_classification: the cross-entropy of each word's tag, and the F1 score of whole entities."""

    needs = TaskNeeds(target="tags", raw_inputs=True)
    monitor = "f1"
    predictor: Tags

    def __init__(self, info: DataInfo) -> None:
        self._info = info
        read_scheme(info.classes or [])  # refuses unclear tags before training

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        data = setup.config.data
        tokenizing = Tokenizing.of(self._info, data.get("max_length"), USUAL_LENGTH)
        self.predictor = Tags(Aligner(tokenizing), self._info, data.get("input"))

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
        classes = self._info.classes or []
        scheme = read_scheme(classes)
        if not scheme:
            return {}
        true: list[str] = []
        given: list[str] = []
        for pairs, continues in zip(per_sample["pairs"], per_sample["continues"], strict=True):
            if not continues:  # no entity reaches from one sentence into the next
                true.append("")
                given.append("")
            true += [classes[label] for label, _ in pairs]
            given += [classes[best] for _, best in pairs]
        wanted = set(entities(true, scheme))
        found = set(entities(given, scheme))
        right = len(wanted & found)
        return {
            "f1": 2 * right / max(len(wanted) + len(found), 1),
            "precision": right / max(len(found), 1),
            "recall": right / max(len(wanted), 1),
        }

"""What a classifier gets right and wrong: per class, per pair of classes, and per sample."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from trainer.protocols import IGNORED_LABEL
from trainer.report import pictures
from trainer.report.board import Board
from trainer.report.tables import aligned, write_csv
from trainer.storage.files import replacing

_MOST_MISTAKES = 100
_WEAKEST_CLASSES = 10


class Mistake(NamedTuple):
    """A sample that a classifier got wrong."""

    probability: float
    sample: int
    true: int
    predicted: int


@dataclass
class Tally:
    """Counts a classifier's decisions by true and predicted class, and keeps some of its mistakes."""

    counts: Counter[tuple[int, int]] = field(default_factory=Counter)  # by (true, predicted)
    mistakes: list[Mistake] = field(default_factory=list)  # the most confident first
    classes: int = 0

    def add(self, logits: Tensor, labels: Tensor, samples: list[Any]) -> None:
        probabilities = logits.float().softmax(1).amax(1).tolist()
        rows = map(Mistake, probabilities, map(int, samples), labels.tolist(), logits.argmax(1).tolist())
        scored = [row for row in rows if row.true != IGNORED_LABEL]
        wrong = [row for row in scored if row.true != row.predicted]
        self.merge(Tally(Counter((row.true, row.predicted) for row in scored), wrong, logits.shape[1]))

    def merge(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.mistakes = heapq.nlargest(_MOST_MISTAKES, self.mistakes + other.mistakes)
        self.classes = max(self.classes, other.classes)

    def per_class(self, names: list[str]) -> list[list[Any]]:
        rows = []
        actual = Counter[int]()
        predicted = Counter[int]()
        for (true, predicted_class), count in self.counts.items():
            actual[true] += count
            predicted[predicted_class] += count
        for number, name in enumerate(names[: self.classes]):
            right = self.counts[number, number]
            totals = (predicted[number], actual[number])
            rows.append([name, *(right / total if total else None for total in totals), *reversed(totals), right])
        return rows


def write_report(
    tally: Tally,
    split: str,
    classes: list[str],
    sample_names: list[str],
    images: list[Image.Image],
    folder: Path,
    board: Board,
) -> str:
    """`sample_names` and `images` belong to the tally's mistakes. Returns a short table for the console."""
    names = [*classes, *map(str, range(len(classes), tally.classes))]
    header = ["class", "precision", "recall", "count", "predicted", "correct"]
    rows = tally.per_class(names)
    write_csv(folder / f"{split}-classes.csv", [header, *rows])
    pairs = ([names[true], names[guess], count] for (true, guess), count in sorted(tally.counts.items()))
    write_csv(folder / f"{split}-confusion.csv", [["true", "predicted", "count"], *pairs])
    mistakes: list[list[Any]] = [
        [name, names[m.true], names[m.predicted], m.probability]
        for name, m in zip(sample_names, tally.mistakes, strict=True)
    ]
    write_csv(folder / f"{split}-mistakes.csv", [["sample", "true", "predicted", "probability"], *mistakes])
    drawn = {"confusion": pictures.confusion(tally.counts, names)}
    if images:
        captions = [
            [f"label: {true}", f"model: {chance:.0%} {predicted_class}", Path(name).name]
            for name, true, predicted_class, chance in mistakes
        ]
        drawn["mistakes"] = pictures.sheet(images, captions)
    (folder / f"{split}-mistakes.png").unlink(missing_ok=True)
    for name, picture in drawn.items():
        with replacing(folder / f"{split}-{name}.png") as aside:
            picture.save(aside, "PNG")
        board.picture(0, f"{split}/{name}", picture)
    weakest = sorted((row for row in rows if row[3]), key=lambda row: row[2])
    board.text(0, f"{split}/classes_by_recall", aligned([header, *weakest]))
    rest = f"\n... and {len(weakest) - _WEAKEST_CLASSES} better classes" if len(weakest) > _WEAKEST_CLASSES else ""
    return aligned([header, *weakest[:_WEAKEST_CLASSES]]) + rest

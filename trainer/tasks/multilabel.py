"""Multi-label classification. A sample's loss is its mean binary cross-entropy over the labels."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainer.config.schema import require_fraction
from trainer.errors import UserError
from trainer.interfaces.model_io import rounded, split_output
from trainer.interfaces.task import SupervisedTask, TaskNeeds
from trainer.protocols import DataInfo, Outcome
from trainer.tasks import scores
from trainer.tasks.batches import BatchReader, shape_mismatch


class Multilabel(SupervisedTask):
    """task=multilabel: each label is a yes or a no of its own."""

    reader: BatchReader
    needs = TaskNeeds(target="labels")

    def __init__(
        self,
        info: DataInfo,
        threshold: float = 0.5,
        input_key: str | None = None,
        target_key: str | None = None,
        ignore_extras: bool = False,
    ) -> None:
        require_fraction("task.threshold", threshold)
        self.reader = BatchReader(input_key, target_key, ignore_extras)
        self._threshold = threshold
        self._names = info.classes or []

    def check(self, batch: Any) -> None:
        targets = self.reader.target(batch)
        if not ((targets >= 0) & (targets <= 1)).all():
            raise UserError("task=multilabel needs a 0 or a 1 for each label, not the labels' numbers.")

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        targets = self.reader.target(batch)
        arguments, keywords = self.reader.inputs(batch, model)
        logits = self.reader.outputs(model(*arguments, **keywords))[0].float()
        if logits.shape != targets.shape or logits.ndim != 2:
            raise shape_mismatch(logits, targets, "task=multilabel needs (batch, labels) for both.")
        loss = functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum") / logits.shape[1]
        if model.training:
            return Outcome(loss, len(targets))
        chances = logits.sigmoid()
        truth = targets >= 0.5
        chosen = chances >= self._threshold
        counts = {"_labels": torch.stack([chosen & truth, chosen, truth]).sum(1)}
        return Outcome(
            loss, len(targets), counts, scored=(chances, truth.long()), per_sample={"logits": logits, "truth": truth}
        )

    def summarize(self, means: dict[str, Any], per_sample: dict[str, Any]) -> dict[str, float]:
        """The mean average precision counts only the labels that occur in the split."""
        columns = zip(per_sample["logits"].T, per_sample["truth"].T, strict=True)
        precisions = [scores.average_precision(logits, truth) for logits, truth in columns if truth.any()]
        counts = means["_labels"]
        return {
            "map": sum(precisions) / max(len(precisions), 1),
            "f1": scores.macro_f1(counts.sum(1, keepdims=True)),
            "macro_f1": scores.macro_f1(counts),
        }

    def predict(self, output: Any, top_k: int) -> list[dict[str, Any]]:
        chances = split_output(output)[0].float().sigmoid()
        names = [*self._names, *map(str, range(len(self._names), chances.shape[1]))]
        rows = (dict(zip(names, row, strict=False)) for row in chances.tolist())
        return [
            {
                "labels": [name for name, chance in row.items() if chance >= self._threshold],
                **{f"probability_{name}": rounded(chance) for name, chance in row.items()},
            }
            for row in rows
        ]

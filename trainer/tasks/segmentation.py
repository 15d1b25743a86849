"""Semantic segmentation: cross-entropy over the labelled pixels, and the mean intersection over union."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import UserError
from trainer.interfaces.model_io import split_output
from trainer.interfaces.task import SupervisedTask
from trainer.protocols import IGNORED_LABEL, Outcome
from trainer.tasks import scores
from trainer.tasks.batches import BatchReader, shape_mismatch


class Segmentation(SupervisedTask):
    """task=segmentation: one class for each pixel. The logits are enlarged to the size of the mask."""

    reader: BatchReader

    def __init__(
        self,
        ignore_index: int | None = 255,
        aux_weight: float = 0.5,
        input_key: str | None = None,
        target_key: str | None = None,
        ignore_extras: bool = False,
    ) -> None:
        self.reader = BatchReader(input_key, target_key, ignore_extras, more_targets=("mask", "masks"))
        self._aux_weight = aux_weight
        self._ignored = IGNORED_LABEL if ignore_index is None else ignore_index
        self._classes = 0  # the model's number of classes, known after its first call

    def check(self, batch: Any) -> None:
        """Check the labels on the host. On a GPU, one that is out of range trips an assertion that explains nothing."""
        mask = self.reader.target(batch)
        if mask.is_floating_point() and not mask.equal(mask.round()):
            raise UserError("the masks are not class numbers. ToTensor divides them by 255; use PILToTensor.")
        labels = self._labels(batch)
        wrong = labels[((labels < 0) | (labels >= self._classes)) & (labels != IGNORED_LABEL)]
        if self._classes and len(wrong):
            raise UserError(
                f"a mask has the label {int(wrong[0])}, and the model has {self._classes} classes. Give the model more "
                "outputs, or set task.ignore_index."
            )

    def _labels(self, batch: Any) -> Tensor:
        labels = self.reader.target(batch).long()
        return labels.masked_fill(labels == self._ignored, IGNORED_LABEL)

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        labels = self._labels(batch)
        arguments, keywords = self.reader.inputs(batch, model)
        logits, auxiliary = self.reader.outputs(model(*arguments, **keywords))
        auxiliary = auxiliary if model.training else []
        labels = labels.squeeze(1) if labels.ndim == logits.ndim else labels
        if logits.ndim != labels.ndim + 1 or logits.shape[1] < 2:
            remedy = "Segmentation needs (batch, two or more classes, height, width) and (batch, height, width)."
            raise shape_mismatch(logits, labels, remedy)
        if not self._classes:
            self._classes = logits.shape[1]
            self.check(batch)
        logits = _enlarged(logits, labels.shape[1:])
        count = (labels != IGNORED_LABEL).sum()
        loss = _summed_loss(logits, labels)
        for head in auxiliary:
            loss = loss + self._aux_weight * _summed_loss(_enlarged(head, labels.shape[1:]), labels)
        if model.training:
            return Outcome(loss, count)
        predicted = logits.argmax(1)
        counts = scores.class_counts(predicted, labels, self._classes)
        return Outcome(loss, count, {"pixel_accuracy": counts[0].sum(), "_classes": counts}, scored=(predicted, labels))

    def summarize(self, means: dict[str, Any]) -> dict[str, float]:
        return {"miou": scores.mean_iou(means["_classes"])}

    def at_input_size(self, output: Any, inputs: Iterable[Any]) -> Tensor:
        """Return the logits for each pixel of the input. Some models, such as SegFormer, give fewer."""
        logits = split_output(output)[0]
        images = (each for each in inputs if isinstance(each, Tensor) and each.ndim == logits.ndim)
        return _enlarged(logits, next(images, logits).shape[2:]) if logits.ndim == 4 else logits

    def predict(self, output: Any, top_k: int) -> list[dict[str, Any]]:
        return [{"mask": mask} for mask in split_output(output)[0].argmax(1).tolist()]


def _summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    # On a GPU, reduction="sum" is not deterministic over pixels.
    return functional.cross_entropy(logits, labels, reduction="none").sum()


def _enlarged(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    return logits.float() if logits.shape[2:] == size else functional.interpolate(logits.float(), size, mode="bilinear")

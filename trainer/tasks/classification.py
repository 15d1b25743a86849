"""Cross-entropy, with top-1 and top-5 accuracy, label smoothing, class weights, mixup and CutMix."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.config.schema import require, require_fraction
from trainer.errors import UserError
from trainer.interfaces.model_io import rounded, split_output
from trainer.interfaces.task import SupervisedTask
from trainer.protocols import IGNORED_LABEL, DataInfo, Outcome, draw_on_host
from trainer.tasks import scores
from trainer.tasks.batches import BatchReader, shape_mismatch


class Classification(nn.Module, SupervisedTask):
    """task=classification: one class for each sample, or for each place of a sequence."""

    reader: BatchReader
    class_weights: Tensor | None

    def __init__(
        self,
        info: DataInfo,
        label_smoothing: float = 0.0,
        class_weights: list[float] | None = None,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        aux_weight: float = 0.3,
        input_key: str | None = None,
        target_key: str | None = None,
        macro_f1: bool = False,
        ignore_extras: bool = False,
    ) -> None:
        super().__init__()
        if info.vocabulary:
            raise UserError("text needs task=language_model and model=lstm. Start from experiment=ptb.")
        require_fraction("task.label_smoothing", label_smoothing)
        for key, value in (("mixup", mixup), ("cutmix", cutmix), ("aux_weight", aux_weight)):
            require(_is_weight(value), f"task.{key}", value, "a number, 0 or more")
        usable = class_weights is None or (isinstance(class_weights, list) and all(map(_is_weight, class_weights)))
        require(usable, "task.class_weights", class_weights, "a list with a number, 0 or more, for each class")
        self.register_buffer("class_weights", None if class_weights is None else torch.tensor(class_weights).float())
        self.reader = BatchReader(input_key, target_key, ignore_extras)
        self._smoothing = label_smoothing
        self._aux_weight = aux_weight
        self._mixup = mixup
        self._cutmix = cutmix
        self._names = info.classes or []
        self._macro_f1 = macro_f1
        self._classes: list[int] = []  # holds the model's number of classes after its first call

    def check(self, batch: Any) -> None:
        """Check the labels on the host. On a GPU, one that is out of range trips an assertion that explains nothing."""
        labels = self.reader.target(batch)
        if not self._classes or not labels.numel():
            return
        if labels.is_floating_point() and not torch.equal(labels, labels.round()):
            raise UserError("the labels are not class numbers. For real-valued targets use task=regression.")
        classes = self._classes[0]
        lowest, highest = (labels if labels.dtype != torch.bool else labels.long()).aminmax()
        if lowest.item() < 0 or highest.item() >= classes:
            labels = labels.long()
            wrong = labels[((labels < 0) | (labels >= classes)) & (labels != IGNORED_LABEL)]
            if len(wrong):
                raise UserError(
                    f"the data has the label {int(wrong[0])}, and the model has {classes} classes, 0 to {classes - 1}. "
                    "Give the model more outputs, or number the labels from 0."
                )

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        labels = self.reader.target(batch).long()
        arguments, keywords = self.reader.inputs(batch, model)
        shares = None
        if model.training and (self._mixup or self._cutmix):
            if len(arguments) != 1 or labels.ndim != 1 or (self._cutmix and arguments[0].ndim != 4):
                raise UserError("task.mixup needs one input and one label a sample, and task.cutmix needs images.")
            mixed, shares = self._mix(arguments[0])
            arguments = (mixed,)
        logits, auxiliary = self.reader.outputs(model(*arguments, **keywords))
        if labels.ndim == logits.ndim and labels.shape[1:] == (1,):
            labels = labels.squeeze(1)
        if not self._classes:
            self._check_first(logits, labels, batch)
        targets: list[tuple[Tensor, Any]] = [(labels, 1.0)]
        if shares:
            targets = list(zip((labels, labels.roll(1, 0)), shares, strict=True))
        heads = [(logits, 1.0), *((head, self._aux_weight) for head in auxiliary)]
        smoothing = self._smoothing if model.training else 0.0
        loss = _blend(
            [(self._loss(head, t, smoothing), factor * part) for head, factor in heads for t, part in targets]
        )
        weight = _blend([(self._weight(target), part) for target, part in targets])
        if model.training:
            return Outcome(loss, weight, weight=weight)
        metrics = {"accuracy": (logits.argmax(1) == labels).sum()}
        if logits.shape[1] >= 5:
            metrics["top5"] = (logits.topk(5, dim=1).indices == labels.unsqueeze(1)).sum()
        if self._macro_f1:
            metrics["_classes"] = scores.class_counts(logits.argmax(1), labels, logits.shape[1])
        decisions = (logits, labels) if labels.ndim == 1 else None
        count = (labels != IGNORED_LABEL).sum()
        scored = (logits.float().softmax(1), labels)
        return Outcome(loss, count, metrics, weight=weight, decisions=decisions, scored=scored)

    def summarize(self, means: dict[str, Any]) -> dict[str, float]:
        return {"macro_f1": scores.macro_f1(means["_classes"])} if "_classes" in means else {}

    def predict(self, output: Any, top_k: int) -> list[dict[str, Any]]:
        # A stable sort breaks ties as evaluation's argmax does.
        chances, numbers = split_output(output)[0].float().softmax(1).sort(dim=1, descending=True, stable=True)
        names = [*self._names, *map(str, range(len(self._names), chances.shape[1]))]
        if chances.ndim > 2:  # a class for each place of a sequence or an image
            best = zip(numbers[:, 0].tolist(), chances[:, 0].tolist(), strict=True)
            return [{"class": _named(places, names), "probability": probabilities} for places, probabilities in best]
        ranked = (
            [{"class": names[number], "probability": rounded(chance)} for number, chance in zip(*row, strict=True)]
            for row in zip(numbers[:, :top_k].tolist(), chances[:, :top_k].tolist(), strict=True)
        )
        return [{**top[0], "top_k": top} for top in ranked]

    def _check_first(self, logits: Tensor, labels: Tensor, batch: Any) -> None:
        if logits.ndim < 2 or labels.shape != logits.shape[:1] + logits.shape[2:]:
            remedy = "Classification needs (batch, classes) and (batch); for real-valued targets use task=regression."
            raise shape_mismatch(logits, labels, remedy)
        if logits.shape[1] < 2:
            raise UserError("the model has one output. Classification needs one for each class, even with two classes.")
        if self.class_weights is not None and len(self.class_weights) != logits.shape[1]:
            raise UserError(f"task.class_weights needs {logits.shape[1]} numbers, one for each of the model's classes.")
        self._classes.append(logits.shape[1])
        self.check(batch)

    def _loss(self, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        return functional.cross_entropy(
            logits.float(), labels, self.class_weights, reduction="sum", label_smoothing=smoothing
        )

    def _weight(self, labels: Tensor) -> Tensor:
        counted = labels != IGNORED_LABEL
        return (
            counted.sum() if self.class_weights is None else (self.class_weights[labels.clamp(min=0)] * counted).sum()
        )

    def _mix(self, inputs: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Mix each sample with its neighbour in the micro-batch. Return the mixture and the two labels' shares."""
        sides = inputs.shape[-2:]
        drawn = draw_on_host(lambda: self._draw(sides), inputs.device)
        mixed = inputs
        neighbours = inputs.roll(1, 0)
        if self._mixup:
            mixed = torch.lerp(neighbours, inputs, drawn[2].to(inputs.dtype))
        if self._cutmix:
            rows, columns = (torch.arange(side, device=inputs.device) for side in sides)
            top, bottom, left, right = drawn[3:].unbind()
            patch = ((rows >= top) & (rows < bottom))[:, None] & (columns >= left) & (columns < right)
            mixed = torch.where(patch, neighbours, mixed, out=torch.empty_like(inputs))
        return mixed, drawn[:2].unbind()

    def _draw(self, sides: Sequence[int]) -> list[float]:
        """Draw the labels' shares, mixup's factor and CutMix's box. `random` is seeded for each micro-batch."""
        if self._mixup and (not self._cutmix or random.random() < 0.5):
            share = random.betavariate(self._mixup, self._mixup)
            return [share, 1 - share, share, 0, 0, 0, 0]
        side = math.sqrt(1 - random.betavariate(self._cutmix, self._cutmix))
        (top, bottom), (left, right) = (_span(length, side) for length in sides)
        share = 1 - (bottom - top) * (right - left) / math.prod(sides)
        return [share, 1 - share, 1, top, bottom, left, right]


def _named(numbers: Any, names: list[str]) -> Any:
    return [_named(each, names) for each in numbers] if isinstance(numbers, list) else names[numbers]


def _is_weight(value: Any) -> bool:
    return isinstance(value, int | float) and value >= 0


def _span(length: int, side: float) -> tuple[int, int]:
    centre = random.randrange(length)
    half = round(length * side / 2)
    return max(centre - half, 0), min(centre + half, length)


def _blend(terms: list[tuple[Tensor, Tensor | float]]) -> Tensor:
    first, *rest = (_scaled(term, factor) for term, factor in terms)
    return sum(rest, first)


def _scaled(term: Tensor, factor: Tensor | float) -> Tensor:
    if isinstance(factor, Tensor):
        return term * factor.float()
    return term if factor == 1.0 else term * factor  # the usual case takes no kernel

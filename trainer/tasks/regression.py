"""Real-valued targets. A sample's loss is the mean over its outputs."""

import math
from typing import Any

from torch import nn
from torch.nn import functional

from trainer.errors import UserError, suggest
from trainer.interfaces.model_io import split_output, value_rows
from trainer.interfaces.task import SupervisedTask, TaskNeeds
from trainer.protocols import Outcome
from trainer.tasks.batches import BatchReader, shape_mismatch

_LOSSES: dict[str, Any] = {"mse": functional.mse_loss, "mae": functional.l1_loss, "huber": functional.huber_loss}


class Regression(SupervisedTask):
    """task=regression: the squared, the absolute or the Huber error of numbers."""

    reader: BatchReader
    needs = TaskNeeds(target="number")

    def __init__(
        self,
        loss: str = "mse",
        input_key: str | None = None,
        target_key: str | None = None,
        ignore_extras: bool = False,
    ) -> None:
        if loss not in _LOSSES:
            raise UserError(f"task.loss={loss} is not known. {suggest(str(loss), _LOSSES)}")
        self._loss = _LOSSES[loss]
        self.reader = BatchReader(input_key, target_key, ignore_extras)

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        targets = self.reader.target(batch)
        arguments, keywords = self.reader.inputs(batch, model)
        outputs, _ = self.reader.outputs(model(*arguments, **keywords))
        # Broadcasting (batch, 1) against (batch) would train on every pair of samples.
        if [n for n in outputs.shape if n != 1] != [n for n in targets.shape if n != 1]:
            raise shape_mismatch(outputs, targets, "Give the model one output for each target value.")
        outputs = outputs if outputs.element_size() >= 4 else outputs.float()
        outputs = outputs.reshape(targets.shape)
        targets = targets.to(outputs.dtype)
        width = math.prod(targets.shape[1:])
        loss = self._loss(outputs, targets, reduction="sum") / width
        if model.training:
            return Outcome(loss, len(targets))
        errors = outputs - targets
        metrics = {"mse": errors.square().sum() / width, "mae": errors.abs().sum() / width}
        return Outcome(loss, len(targets), metrics, scored=(outputs, targets))

    def predict(self, output: Any, top_k: int) -> list[dict[str, Any]]:
        return value_rows(split_output(output)[0], "value")

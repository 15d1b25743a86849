"""Calling a task, and holding it to its side of the protocol."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from trainer.errors import UserError
from trainer.protocols import Outcome


def run_task(task: Callable[..., Any], model: Any, batch: Any, state: Any) -> Outcome:
    result = task(model, batch, state)
    if not isinstance(result, tuple) or len(result) < 2:
        raise UserError(
            f"the task returned a {type(result).__name__}. It must return (loss_sum, count), "
            "or a trainer.protocols.Outcome."
        )
    outcome = result if isinstance(result, Outcome) else Outcome(*result)
    if not isinstance(outcome.loss, Tensor) or outcome.loss.ndim:
        raise UserError("the task's loss must be a tensor with one number: the sum over the batch. Add .sum().")
    for name, value in {"count": outcome.count, **(outcome.metrics or {})}.items():
        if getattr(value, "ndim", 0):
            raise UserError(f"the task's {name} must be one number for the whole batch. Add .sum().")
    return outcome if outcome.weight is not None else outcome._replace(weight=outcome.count)

"""Finds the user's functions that a task's keys name."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from trainer.config.schema import require
from trainer.config.targets import locate
from trainer.errors import UserError


def names_function(value: Any) -> bool:
    return callable(value) or (isinstance(value, str) and "." in value)


def require_loss(loss: Any, known: Collection[str]) -> None:
    is_function = names_function(loss)
    is_known = isinstance(loss, str) and loss in known
    require(is_function or is_known, "task.loss", loss, f"{', '.join(known)}, or a function as in my_module.my_loss")


def function_of(key: str, value: Any) -> Callable[..., Any]:
    """`value` is the function, or its name as module.function."""
    if callable(value):
        return value
    try:
        return locate(key, value)
    except UserError as error:
        raise UserError(str(error).replace(f"{key}._target_", key)) from None


def checked_losses(losses: Any, count: int, item: str) -> Tensor:
    """The trainer adds the losses up and divides them itself, or the result would depend on the micro-batches."""
    if not isinstance(losses, Tensor) or losses.shape != (count,):
        found = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise UserError(f"task.loss returned {found} for {count} {item}s. Return a tensor with a loss for each {item}.")
    return losses

"""Wraps a task: looks up its optional members once, and checks its results against `trainer.protocols.Task`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trainer.compat import tree_leaves
from trainer.errors import UserError
from trainer.protocols import Outcome


@dataclass
class BoundTask:
    source: Any  # the user's function or object
    check: Callable[[Any], object] | None
    summarize: Callable[[dict[str, Any], dict[str, Any]], Mapping[str, float]]
    show: Callable[[nn.Module], str] | None
    continue_text: Callable[..., str] | None
    model_inputs: Callable[[Any, nn.Module], tuple[tuple[Any, ...], dict[str, Any]]]
    predict: Callable[[Any, int], list[dict[str, Any]]] | None

    @classmethod
    def of(cls, task: Any) -> "BoundTask":
        summarize: Any = getattr(task, "summarize", lambda means: {})
        takes_samples = len(inspect.signature(summarize).parameters) > 1
        return cls(
            task,
            getattr(task, "check", None),
            summarize if takes_samples else lambda means, _: summarize(means),
            getattr(task, "show", None),
            getattr(task, "continue_text", None),
            task.reader.inputs if hasattr(task, "reader") else _first_tensor,
            getattr(task, "predict", None),
        )

    @property
    def saved(self) -> nn.Module | None:
        """The task, if it is the user's own and has parameters or buffers, which are saved with the model."""
        has_state = self._is_users and isinstance(self.source, nn.Module) and self.source.state_dict()
        return self.source if has_state else None

    @property
    def _is_users(self) -> bool:
        return not vars(type(self.source)).get("built_in")  # a subclass of a built-in task is the user's

    def own_state(self) -> dict[str, Any]:
        """Take a rough snapshot of a user's task, to notice whether it gathers state for its `summarize`."""
        members = getattr(self.source, "__dict__", {}) if self._is_users and hasattr(self.source, "summarize") else {}
        return {name: _sketch(value) for name, value in members.items()}

    def __call__(self, model: Any, batch: Any, state: Any) -> Outcome:
        return _checked(self.source(model, batch, state), model.training)


def _sketch(value: Any) -> list[Any]:
    return [repr(leaf) if isinstance(leaf, int | float | Tensor) else id(leaf) for leaf in tree_leaves(value)]


def _first_tensor(batch: Any, _model: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (next(leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)),), {}


def _checked(result: Any, training: bool) -> Outcome:
    if not isinstance(result, tuple) or len(result) < 2:
        raise UserError(
            f"the task returned a {type(result).__name__}. It must return (loss_sum, count), "
            "or a trainer.protocols.Outcome."
        )
    outcome = result if isinstance(result, Outcome) else Outcome(*result)
    if (training or outcome.loss is not None) and (not isinstance(outcome.loss, Tensor) or outcome.loss.ndim):
        raise UserError("the task's loss must be a tensor with one number: the sum over the batch. Add .sum().")
    for name, value in {"count": outcome.count, **(outcome.metrics or {})}.items():
        if getattr(value, "ndim", 0) and not name.startswith("_"):
            raise UserError(f"the task's {name} must be one number for the whole batch. Add .sum().")
    return outcome if outcome.weight is not None else outcome._replace(weight=outcome.count)

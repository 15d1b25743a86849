"""Wraps a task: looks up its optional members once, and checks its results against `trainer.protocols.Task`."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainer.assembly.modes import enter_training_mode
from trainer.assembly.task_state import SavedState, frozen_in, state_of
from trainer.compat import tree_leaves, tree_map
from trainer.config.schema import Config
from trainer.config.targets import locate
from trainer.errors import UserError, first_line
from trainer.interfaces.phases import Phases, as_task, trainable_part
from trainer.interfaces.signatures import required_arguments
from trainer.interfaces.task import BuiltInTask, TaskNeeds
from trainer.protocols import Outcome, WholeBatch


def needs_of(task: Any) -> TaskNeeds | None:
    """Return the needs of a built-in task or of its class, and None for a user's own task."""
    kind = task if isinstance(task, type) else type(task)
    return task.needs if issubclass(kind, BuiltInTask) else None


def configured_needs(config: Config) -> TaskNeeds | None:
    target = locate("task", config.task["_target_"])
    is_built_in = isinstance(target, type) and issubclass(target, BuiltInTask)
    return target.needs_for(config.task) if is_built_in else needs_of(target)


@dataclass
class BoundTask:
    """A task, with the optional members of `trainer.protocols.Task` looked up."""

    source: Any  # the user's function or object
    check: Callable[[Any], object] | None
    summarize: Callable[[dict[str, Any], dict[str, Any]], Mapping[str, float]]
    show: Callable[[nn.Module], str] | None
    continue_text: Callable[..., str] | None
    model_inputs: Callable[[Any, nn.Module], tuple[tuple[Any, ...], dict[str, Any]]]
    predict: Callable[[Any, int], list[dict[str, Any]]] | None
    infer: Callable[[nn.Module, Any], Any] | None
    read: Callable[[str], Any] | None
    around: Callable[[Callable[[], Any]], Any] = lambda work: work()  # a sharded model gathers its weights in this

    @classmethod
    def of(cls, task: Any) -> "BoundTask":
        task = as_task(task)
        summarize: Any = getattr(task, "summarize", lambda means: {})
        takes_samples = len(inspect.signature(summarize).parameters) > 1
        return cls(
            task,
            getattr(task, "check", None),
            summarize if takes_samples else lambda means, _: summarize(means),
            getattr(task, "show", None),
            getattr(task, "continue_text", None),
            task.reader.inputs if hasattr(task, "reader") else _inputs_by_signature,
            getattr(task, "predict", None),
            getattr(task, "infer", None),
            getattr(task, "read", None),
        )

    @functools.cached_property
    def module(self) -> nn.Module:
        """The task if it is a module, and otherwise one that holds the networks that it refers to."""
        has_models = self.built_in.reference is not None or self.built_in.companion_models
        holds = self.is_users or isinstance(self.source, nn.Module) or has_models
        return state_of(self.source) if holds else nn.Module()

    @property
    def trainable(self) -> Any:
        return trainable_part(self.source)

    @property
    def is_composite(self) -> bool:
        return isinstance(self.source, WholeBatch | Phases)

    @property
    def frozen(self) -> dict[str, nn.Module]:
        return frozen_in(self.module)

    @property
    def saved(self) -> SavedState | None:
        """The task's state, if the task is the user's own and has one. It is saved with the model."""
        state = SavedState(self.module)
        return state if self.is_users and state.state_dict() else None

    @property
    def built_in(self) -> BuiltInTask:
        """The task if it is built in or a subclass of one, and otherwise the defaults, which do nothing."""
        return self.source if isinstance(self.source, BuiltInTask) else BuiltInTask()

    def copied(self) -> "BoundTask":
        """Return a copy for trial passes, which shares the frozen modules."""
        shared = {id(module): module for module in self.frozen.values()}
        return replace(BoundTask.of(copy.deepcopy(self.source, shared)), around=self.around)

    @property
    def is_users(self) -> bool:
        return not isinstance(self.source, BuiltInTask) or self.source.is_users

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        try:
            if self.saved is not None and checkpoint.get("task"):
                self.saved.load_state_dict(checkpoint["task"])
        except RuntimeError as error:
            detail = str(error).partition("\n")[2].strip().partition("\n")[0] or first_line(error)
            raise UserError(f"the run's task had another state ({detail[:200]}). Give the task that it had.") from None

    def own_state(self) -> "OwnState | None":
        """Take a snapshot of a user's task, if it may gather state for its `summarize`."""
        return OwnState(self.source) if self.is_users and hasattr(self.source, "summarize") else None

    def __call__(self, model: Any, batch: Any, state: Any) -> Outcome:
        training = model.training
        result = self.around(functools.partial(self.source, model, batch, state))
        if model.training != training:  # the next batch must find the mode that this one found
            if training:
                enter_training_mode(model)
            else:
                model.eval()
        return checked(result, training)


class OwnState:
    """The plain values, containers and buffers that a task holds, as they were at one moment."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._before = tree_map(_copied, self._read())

    def _read(self) -> dict[str, Any]:
        if not isinstance(self._task, nn.Module):
            return dict(getattr(self._task, "__dict__", {}))
        members = {name: value for name, value in vars(self._task).items() if name not in vars(nn.Module())}
        return members | dict(self._task.named_buffers(recurse=False))

    def changes(self) -> list[str]:
        now = self._read()
        return [name for name, value in now.items() if not _are_alike(self._before.get(name), value)]

    def restore(self) -> None:
        for name in self.changes():
            if name in self._before:
                setattr(self._task, name, self._before[name])
            else:
                delattr(self._task, name)


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter):
        return leaf.detach().clone()
    return copy.copy(leaf) if isinstance(leaf, np.ndarray | set | dict | list) else leaf


def _are_alike(first: Any, second: Any) -> bool:
    firsts = tree_leaves(first)
    seconds = tree_leaves(second)
    return len(firsts) == len(seconds) and all(map(_is_same_leaf, firsts, seconds))


def _is_same_leaf(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.cpu().equal(second.cpu())
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    return type(first) is type(second) and isinstance(first, int | float | str | set | dict | list) and first == second


def _inputs_by_signature(batch: Any, model: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Give the model a tensor for each argument that its forward requires, by name if the batch has those names."""
    names = required_arguments(model)
    if len(names) > 1 and isinstance(batch, Mapping) and batch.keys() >= set(names):
        return (), {name: batch[name] for name in names}
    return tuple(leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))[: max(len(names), 1)], {}


def checked(result: Any, training: bool) -> Outcome:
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

"""Finds the inputs and the target in a batch, and the predictions in a model's output."""

import functools
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from trainer.compat import uncompiled
from trainer.errors import UserError, some
from trainer.interfaces.model_io import TARGET_KEYS, split_output

_INPUT_KEYS = ("input", "inputs", "image", "images", "img", "x", "features", "data")
_CHANGES_THE_LOSS = re.compile(r"(?i)(.*_)?weights?|(loss|label|target)s?_(mask|scale)|w")
_IF_UNWANTED = "To train on it, use task=custom. To go without it, set task.ignore_extras=true."


def refuse_unused(keys: Iterable[Any]) -> None:
    """Refuse what a sample has for the loss, such as its weight. An index or a name may go unused."""
    if meant := sorted(str(key) for key in keys if _CHANGES_THE_LOSS.fullmatch(str(key))):
        raise UserError(f"the samples' {some(meant)} would not be used by this task. {_IF_UNWANTED}")


class BatchReader:
    """Takes a built-in task's inputs and target from a batch."""

    _ignores_extras = True  # for a pickled reader that has no value of its own

    def __init__(
        self,
        input_key: str | None,
        target_key: str | None,
        ignore_extras: bool = False,
        more_targets: tuple[str, ...] = (),
    ) -> None:
        self._input_key = input_key
        self._target_key = target_key
        self._targets = (*TARGET_KEYS, *more_targets)
        self._ignores_extras = ignore_extras

    def target(self, batch: Any) -> Tensor:
        if isinstance(batch, Mapping):
            target = batch[self._find(batch, self._target_key, self._targets, "task.target_key")]
        elif isinstance(batch, list | tuple) and len(batch) >= 2:
            target = batch[-1]
        else:
            raise UserError("a sample must be (input, target) or a dict with both. Otherwise use task=custom.")
        if not isinstance(target, Tensor):
            raise UserError(
                f"a target is {some(target, 1)}, and must be a number or a tensor. Convert it in the dataset."
            )
        return target

    def inputs(self, batch: Any, model: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the model's positional and keyword arguments."""
        if not isinstance(batch, Mapping):
            return tuple(batch[:-1]), {}
        target = self._target_key or next((key for key in self._targets if key in batch), None)
        rest = {key: value for key, value in batch.items() if key != target and isinstance(value, Tensor)}
        if not rest and not self._input_key:
            raise UserError(
                f"the samples have the keys {some(batch, 8)}, and no tensor to give the model. Convert them to "
                "tensors in the dataset; for text, use the model's tokenizer or data=table."
            )
        names, takes_any = _parameters_of(type(uncompiled(model)).forward)
        others = {key: value for key, value in batch.items() if key in names[1:] and key not in (target, *rest)}
        if self._input_key or any(key in rest for key in _INPUT_KEYS):
            main = self._find(batch, self._input_key, _INPUT_KEYS, "task.input_key")
            arguments: tuple[Any, ...]
            if main in names[1:]:
                arguments = ()
                keywords = {key: value for key, value in rest.items() if takes_any or key in names}
            else:
                wanted = rest.keys() - names[:1] if takes_any else names[1:]
                arguments = (batch[main],)
                keywords = {k: v for k, v in rest.items() if k in wanted and k != main}
            if not self._ignores_extras:
                refuse_unused(rest.keys() - {main, *keywords})
            return arguments, {**keywords, **{key: value for key, value in others.items() if key != main}}
        return (tuple(rest.values()), others) if len(rest) == 1 else ((), {**rest, **others})

    def outputs(self, output: Any) -> tuple[Tensor, list[Tensor]]:
        """Split the output as `split_output` does, and refuse a loss in it that the task would leave out."""
        parts = dict(enumerate(output)) if isinstance(output, list | tuple) else output
        named = parts.items() if isinstance(parts, Mapping) else ()
        losses = [key for key, part in named if isinstance(part, Tensor) and part.requires_grad and not part.ndim]
        if losses and not self._ignores_extras:
            raise UserError(
                f"the model's output {some(losses)} looks like a loss, which this task would leave out. {_IF_UNWANTED}"
            )
        return split_output(output)

    @staticmethod
    def _find(batch: Mapping[str, Any], chosen: str | None, usual: tuple[str, ...], setting: str) -> str:
        for key in (chosen,) if chosen else usual:
            if key in batch:
                return key
        raise UserError(f"the batch has the keys {some(batch, 8)}. Set {setting} to one of them.")


@functools.cache
def _parameters_of(forward: Any) -> tuple[list[str], bool]:
    """Return the names of the arguments, and whether there may be any others."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [each.name for each in parameters], any(each.kind is each.VAR_KEYWORD for each in parameters)


def shape_mismatch(outputs: Tensor, targets: Tensor, remedy: str) -> UserError:
    shapes = f"the model's output has the shape {list(outputs.shape)}, and the targets have {list(targets.shape)}"
    return UserError(f"{shapes}. {remedy}")

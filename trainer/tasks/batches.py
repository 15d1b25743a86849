"""Finds the inputs and the target in a batch, and the predictions in a model's output."""

import functools
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from trainer.compat import uncompiled
from trainer.errors import UserError, some
from trainer.interfaces.signatures import argument_names, required_arguments

_TARGET_KEYS = ("label", "labels", "target", "targets", "y")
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
        self._input_key, self._target_key, self._targets = input_key, target_key, (*_TARGET_KEYS, *more_targets)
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
                arguments, keywords = (), {key: value for key, value in rest.items() if takes_any or key in names}
            else:
                wanted = rest.keys() - names[:1] if takes_any else names[1:]
                arguments, keywords = (batch[main],), {k: v for k, v in rest.items() if k in wanted and k != main}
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


def named_inputs(batch: Any, model: Any) -> dict[str, Any]:
    """Return what a dict has for the model's arguments, if it has the first and all that are required."""
    names = argument_names(model)
    if not (isinstance(batch, Mapping) and names and batch.keys() >= {names[0], *required_arguments(model)}):
        return {}
    return {
        name: batch[name]
        for name in names
        if name in batch and (name not in _TARGET_KEYS or name in required_arguments(model))
    }


def split_output(output: Any) -> tuple[Tensor, list[Tensor]]:
    """Return the main prediction, and those of auxiliary heads such as Inception's."""
    if isinstance(output, Tensor):
        return output, []
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"], []
    if isinstance(output, Mapping) and "out" in output:  # torchvision's segmenters
        return output["out"], [output["aux"]] if "aux" in output else []
    if isinstance(output, list | tuple) and output and isinstance(output[0], Tensor):
        named = getattr(output, "_fields", ())
        heads = [head for name, head in zip(named, output, strict=False) if name.startswith("aux") and head is not None]
        return output[0], heads
    raise UserError(f"the model returned a {type(output).__name__}, not a tensor. For other outputs use task=custom.")


def shape_mismatch(outputs: Tensor, targets: Tensor, remedy: str) -> UserError:
    shapes = f"the model's output has the shape {list(outputs.shape)}, and the targets have {list(targets.shape)}"
    return UserError(f"{shapes}. {remedy}")


def rounded(value: float) -> float:
    return float(f"{value:.6g}")


def value_rows(outputs: Tensor, name: str) -> list[dict[str, Any]]:
    """Return a dict of each sample's outputs, under the key `name`, or `name_1`, `name_2` and so on."""
    rows = outputs.reshape(len(outputs), -1).double().tolist()
    return [{name if len(row) == 1 else f"{name}_{n}": rounded(v) for n, v in enumerate(row, 1)} for row in rows]


def output_rows(output: Any, count: int) -> list[dict[str, Any]]:
    """Return a dict for each of the `count` samples, from the output of a model whose task has no `predict`."""
    if isinstance(output, list | tuple) and len(output) == count and all(isinstance(o, Mapping) for o in output):
        return [{str(name): _plain(value) for name, value in each.items()} for each in output]  # a detector's
    if not isinstance(output, Mapping) or "logits" in output:
        return value_rows(split_output(output)[0], "output")
    named = {name: part for name, part in output.items() if isinstance(part, Tensor) and part.shape[:1] == (count,)}
    if not named:
        raise UserError(f"the model's output ({some(output)}) has no row for each sample. Give the task a predict.")
    return [{str(name): _plain(part[row]) for name, part in named.items()} for row in range(count)]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value

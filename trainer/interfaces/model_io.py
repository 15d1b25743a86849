"""Finds a model's inputs in a batch, and its predictions in its output, for any task."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainer.errors import UserError, some
from trainer.interfaces.signatures import argument_names, required_arguments

TARGET_KEYS = ("label", "labels", "target", "targets", "y")


def named_inputs(batch: Any, model: Any) -> dict[str, Any]:
    """Return what a dict has for the model's arguments, if it has the first and all that are required."""
    names = argument_names(model)
    if not (isinstance(batch, Mapping) and names and batch.keys() >= {names[0], *required_arguments(model)}):
        return {}
    return {
        name: batch[name]
        for name in names
        if name in batch and (name not in TARGET_KEYS or name in required_arguments(model))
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


def rounded(value: float) -> float:
    return float(f"{value:.6g}")


def value_rows(outputs: Tensor, name: str) -> list[dict[str, Any]]:
    """Return a dict of each sample's outputs, under the key `name`, or `name_1`, `name_2` and so on."""
    rows = outputs.reshape(len(outputs), -1).double().tolist()
    return [{name if len(row) == 1 else f"{name}_{n}": rounded(v) for n, v in enumerate(row, 1)} for row in rows]


def output_rows(output: Any, count: int) -> list[dict[str, Any]]:
    """Return a dict for each of the `count` samples, from the output of a model whose task has no `predict`."""
    if isinstance(output, list | tuple) and len(output) == count and all(isinstance(o, Mapping) for o in output):
        return list(map(_plain, output))  # a detector's
    if not isinstance(output, Mapping) or "logits" in output:
        return value_rows(split_output(output)[0], "output")
    named = {name: part for name, part in output.items() if isinstance(part, Tensor) and part.shape[:1] == (count,)}
    if not named:
        raise UserError(f"the model's output ({some(output)}) has no row for each sample. Give the task a predict.")
    return [{str(name): _plain(part[row]) for name, part in named.items()} for row in range(count)]


def inferred_rows(found: Any, count: int) -> list[dict[str, Any]]:
    """Check what a task's `infer` has returned for `count` samples, and make its tensors lists."""
    if not isinstance(found, list | tuple) or len(found) != count or not all(isinstance(row, Mapping) for row in found):
        raise UserError(f"the task's infer must return a list with a dict for each of the batch's {count} samples.")
    return list(map(_plain, found))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value

"""torchmetrics' metrics, from the config or the task: each rank updates its own, and the states are merged once.

torchmetrics' own sync waits for ever when a rank has had no batch, or its lists have another length.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer.compat import plain_attributes, tree_map_only
from trainer.compat.torchmetrics import (
    compute_locally,
    is_collection,
    is_metric,
    reductions_of,
    set_update_count,
    split_compute_groups,
)
from trainer.errors import UserError, first_line
from trainer.protocols import IGNORED_LABEL

_MOST_VALUES = 100  # the limit for a metric that gives a value for each class
_MOST_ITEMS = 100  # of a list that is searched for metrics

# A rank's state of one metric, and for each list in that state, the place of the batch that gave each entry.
Share = tuple[dict[str, Any], dict[str, list[int]]]


def _find(path: tuple[str, ...], value: Any, depth: int = 3) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each metric that `value` holds, with the keys and attributes that lead to it."""
    if is_metric(value):
        yield path, value
    elif is_collection(value):
        split_compute_groups(value)  # or most members would have no state to merge
        for name, metric in value.items(copy_state=False):
            yield (*path, name), metric
    elif depth and (isinstance(value, Mapping | nn.Module | list | tuple) or not path):
        for key, member in _members(value).items():
            yield from _find((*path, str(key)), member, depth - 1)


def _members(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, list | tuple):
        return dict(enumerate(owner[:_MOST_ITEMS]))
    members = dict(owner) if isinstance(owner, Mapping) else plain_attributes(owner)
    if isinstance(owner, nn.Module):
        members.update(owner.named_children())
    return members


def _by_name(owner: Any) -> dict[str, Any]:
    """Name each metric by its key, or by its whole path where that would not tell it from another."""
    found = list(_find((), owner))
    uses = Counter(path[-1] for path, _ in found)
    return {"_".join(path if uses[path[-1]] > 1 or path[-1].isdigit() else path[-1:]): m for path, m in found}


class StatefulMetrics:
    """The torchmetrics of one evaluation: those that the config names, and those that the task holds."""

    def __init__(self, configured: dict[str, Any], task: Any, device: torch.device) -> None:
        if wrong := [name for name, metric in configured.items() if not (is_metric(metric) or is_collection(metric))]:
            raise UserError(f"metrics.{wrong[0]} is not a torchmetrics.Metric. Sums of your own belong in the task.")
        self._configured = _by_name(configured)
        self._device = device
        self._named = {**_by_name(task), **self._configured}  # the task updates its own
        self._parts = [
            part for metric in self._named.values() for part in metric.to(device).modules() if is_metric(part)
        ]
        self.reset()

    def reset(self) -> None:
        for part in self._parts:
            part.reset()
            compute_locally(part)
        self._places: list[dict[str, list[int]]] = [{} for _ in self._parts]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Forget whatever the task adds to its metrics within this block."""
        states = [tree_map_only(Tensor, Tensor.clone, part.metric_state) for part in self._parts]
        counts = [part.update_count for part in self._parts]
        yield
        for part, state, count in zip(self._parts, states, counts, strict=True):
            vars(part).update(state)
            set_update_count(part, count)

    def after_batch(self, place: int, scored: tuple[Any, ...] | None) -> None:
        """Update the configured metrics. `place` is the batch's position among those of all ranks."""
        for name, metric in self._configured.items():
            if scored is None:
                raise UserError(
                    f"the task gives metrics.{name} nothing to score. Return Outcome(..., scored=(outputs, targets))."
                )
            outputs, *rest = _without_ignored(scored)
            if type(metric).__name__.startswith("Binary") and outputs.shape[1:2] == (2,):
                outputs = outputs[:, 1] if outputs.ndim > rest[0].ndim else outputs
            try:
                if len(outputs):
                    metric.update(outputs, *rest)
            except (ValueError, RuntimeError) as error:
                raise UserError(f"metrics.{name} cannot score this task: {first_line(error)}") from None
        for part, places in zip(self._parts, self._places, strict=True):
            for name, value in part.metric_state.items():
                if isinstance(value, list):
                    known = places.setdefault(name, [])
                    known += [place] * (len(value) - len(known))

    def own_states(self) -> list[Share | None]:
        pairs = zip(self._parts, self._places, strict=True)
        return [
            tree_map_only(Tensor, Tensor.cpu, (part.metric_state, places)) if part.update_called else None
            for part, places in pairs
        ]

    def merged(self, of_ranks: list[list[Share | None]]) -> dict[str, float]:
        """Merge the ranks' states and compute the metrics. Each keeps the merged state, for a task that computes it."""
        for part, *shares in zip(self._parts, *of_ranks, strict=True):
            if updated := [share for share in shares if share]:
                self._merge_into(part, updated)
        numbers: dict[str, float] = {}
        for name, metric in self._named.items():
            if any(is_metric(part) and part.update_called for part in metric.modules()):
                numbers.update(_numbers(name, metric.compute()))
        return numbers

    def _merge_into(self, metric: Any, shares: list[Share]) -> None:
        """torchmetrics' `merge_state` would join lists rank by rank, and so depend on the number of ranks."""
        for name, reduce in reductions_of(metric).items():
            values = [state[name] for state, _ in shares]
            if isinstance(values[0], list):
                entries = [pair for state, places in shares for pair in zip(places[name], state[name], strict=True)]
                whole: Any = [entry for _, entry in sorted(entries, key=lambda pair: pair[0])]
            elif len(values) == 1:
                whole = values[0]
            else:
                whole = reduce(torch.stack(values)) if reduce else torch.stack(values)
            setattr(metric, name, tree_map_only(Tensor, lambda tensor: tensor.to(self._device), whole))
            set_update_count(metric, 1)


def _without_ignored(scored: tuple[Any, ...]) -> tuple[Any, ...]:
    """Drop the samples with the ignored label, which a metric would take for one more class."""
    outputs = scored[0]
    labels = scored[-1]
    if len(scored) != 2 or not isinstance(labels, Tensor) or labels.dtype != torch.long:
        return scored
    kept = labels != IGNORED_LABEL
    if kept.all():
        return scored
    if outputs.ndim > labels.ndim:
        outputs = outputs.movedim(1, -1)
    return outputs[kept], labels[kept]


def _numbers(name: str, result: Any) -> Iterator[tuple[str, float]]:
    if isinstance(result, Mapping):
        for key, value in result.items():
            if torch.as_tensor(value).numel() == 1 and key != "classes":
                yield key if key.startswith(name) else f"{name}_{key}", float(value)
    elif not isinstance(result, Tensor) or result.ndim > 1 or result.numel() > _MOST_VALUES:
        raise UserError(
            f"the metric {name} gives a curve or a table. Choose one that gives numbers, or reduce it in summarize."
        )
    elif result.numel() == 1:
        yield name, float(result)
    else:
        yield from ((f"{name}_{number}", value) for number, value in enumerate(result.tolist()))

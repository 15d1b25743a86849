"""torchmetrics' metrics, from the config or the task: each rank updates its own, and the states are merged once.

torchmetrics' own sync waits for ever when a rank has had no batch, or its lists have another length.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer.compat import tree_map_only
from trainer.errors import UserError, first_line
from trainer.protocols import IGNORED_LABEL

_MOST_VALUES = 100  # the limit for a metric that gives a value for each class


def _is_metric(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric)


def _is_collection(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.MetricCollection)


def _find(path: tuple[str, ...], value: Any, depth: int = 3) -> Iterator[tuple[tuple[str, ...], Any]]:
    if _is_metric(value):
        yield path, value
    elif _is_collection(value):
        # Within a compute group one member updates for all, and so the others' states could not be merged.
        value._enable_compute_groups = value._groups_checked = False
        value._groups = {number: [key] for number, key in enumerate(value.keys(keep_base=True))}
        yield from (((*path, name), metric) for name, metric in value.items(copy_state=False))
    elif depth and (isinstance(value, Mapping | nn.Module | list | tuple) or not path):
        members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        members = dict(enumerate(value[:100])) if isinstance(value, list | tuple) else members
        children = dict(value.named_children()) if isinstance(value, nn.Module) else {}
        for key, member in {**members, **children}.items():
            yield from _find((*path, str(key)), member, depth - 1) if key != "_modules" else ()


def _by_name(owner: Any) -> dict[str, Any]:
    """Name each metric by its key, or by its whole path where that would not tell it from another."""
    found = list(_find((), owner))
    uses = Counter(path[-1] for path, _ in found)
    return {"_".join(path if uses[path[-1]] > 1 or path[-1].isdigit() else path[-1:]): m for path, m in found}


class StatefulMetrics:
    def __init__(self, configured: dict[str, Any], task: Any, device: torch.device) -> None:
        if wrong := [name for name, metric in configured.items() if not (_is_metric(metric) or _is_collection(metric))]:
            raise UserError(f"metrics.{wrong[0]} is not a torchmetrics.Metric. Sums of your own belong in the task.")
        self._configured, self._device = _by_name(configured), device
        self._named = {**_by_name(task), **self._configured}  # the task updates its own
        self._parts = [
            part for metric in self._named.values() for part in metric.to(device).modules() if _is_metric(part)
        ]
        self.reset()

    def reset(self) -> None:
        for part in self._parts:
            part.reset()
            part.sync_on_compute = part._to_sync = part.compute_with_cache = False
        self._places: list[dict[str, list[int]]] = [{} for _ in self._parts]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Forget whatever the task adds to its metrics within this block."""
        before = [
            {**tree_map_only(Tensor, Tensor.clone, part.metric_state), "_update_count": part.update_count}
            for part in self._parts
        ]
        yield
        for part, values in zip(self._parts, before, strict=True):
            vars(part).update(values)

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

    def own_states(self) -> list[Any]:
        pairs = zip(self._parts, self._places, strict=True)
        return [
            tree_map_only(Tensor, Tensor.cpu, (part.metric_state, places)) if part.update_called else None
            for part, places in pairs
        ]

    def merged(self, of_ranks: list[list[Any]]) -> dict[str, float]:
        """Merge the ranks' states and compute the metrics. Each keeps the merged state, for a task that computes it."""
        for part, *shares in zip(self._parts, *of_ranks, strict=True):
            shares = [share for share in shares if share]
            for name, reduce in part._reductions.items() if shares else ():
                values = [state[name] for state, _ in shares]
                if isinstance(values[0], list):
                    entries = [pair for state, places in shares for pair in zip(places[name], state[name], strict=True)]
                    whole: Any = [entry for _, entry in sorted(entries, key=lambda pair: pair[0])]
                elif len(values) == 1:
                    whole = values[0]
                else:
                    whole = reduce(torch.stack(values)) if reduce else torch.stack(values)
                setattr(part, name, tree_map_only(Tensor, lambda tensor: tensor.to(self._device), whole))
                part._update_count = 1
        updated = {
            name: metric
            for name, metric in self._named.items()
            if any(_is_metric(m) and m.update_called for m in metric.modules())
        }
        return {tag: value for name, metric in updated.items() for tag, value in _numbers(name, metric.compute())}


def _without_ignored(scored: tuple[Any, ...]) -> tuple[Any, ...]:
    """Drop the samples with the ignored label, which a metric would take for one more class."""
    outputs, labels = scored[0], scored[-1]
    are_labels = len(scored) == 2 and isinstance(labels, Tensor) and labels.dtype == torch.long
    if not are_labels or (kept := labels != IGNORED_LABEL).all():
        return scored
    return (outputs.movedim(1, -1) if outputs.ndim > labels.ndim else outputs)[kept], labels[kept]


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

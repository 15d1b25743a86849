"""The private fields of torchmetrics by which the trainer merges the ranks' states. This does not import it."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor


def is_metric(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric)


def is_collection(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.MetricCollection)


def split_compute_groups(collection: Any) -> None:
    """Have each member update its own state. Within a compute group, one member updates for all."""
    collection._enable_compute_groups = False
    collection._groups_checked = False
    collection._groups = {number: [key] for number, key in enumerate(collection.keys(keep_base=True))}


def compute_locally(metric: Any) -> None:
    """Have `compute` use the metric's present state, with no collective and no cached result."""
    metric.sync_on_compute = False
    metric._to_sync = False
    metric.compute_with_cache = False


def reductions_of(metric: Any) -> dict[str, Callable[[Tensor], Tensor] | None]:
    """Return, for each part of the state, the function that merges the ranks' stacked values."""
    return metric._reductions


def set_update_count(metric: Any, count: int) -> None:
    metric._update_count = count

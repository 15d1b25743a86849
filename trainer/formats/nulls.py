"""Parquet and Arrow give each struct all the keys that any has, and fill them with null. JSON keeps its own nulls."""

from collections.abc import Mapping
from typing import Any

# A dict of shapes for a struct, a list of one shape for a list, and None for a value that is stored as it was written.
Shape = dict[str, Any] | list[Any] | None


def without_filling(value: Any, shape: Shape) -> Any:
    if isinstance(shape, dict) and isinstance(value, Mapping):
        return {key: without_filling(item, shape.get(key)) for key, item in value.items() if item is not None}
    if isinstance(shape, list) and isinstance(value, list | tuple):
        return [without_filling(item, shape[0]) for item in value]
    return value


def shape_of_feature(feature: Any) -> Shape:
    """Return the shape of a feature of the datasets package."""
    if isinstance(feature, Mapping):
        return {name: shape_of_feature(part) for name, part in feature.items()}
    if isinstance(feature, list):
        return [shape_of_feature(feature[0])]
    return [shape_of_feature(feature.feature)] if hasattr(feature, "feature") else None


def without_nulls(value: Any) -> Any:
    """For a value whose shape is not known, as in a stream that has not declared its features."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value

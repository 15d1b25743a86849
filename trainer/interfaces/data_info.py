"""Rules for the fields of `trainer.protocols.DataInfo` that the core and the built-in parts share."""

import re
from collections.abc import Collection, Mapping
from typing import Any


def sides(size: int | list[int]) -> tuple[int, int]:
    """Return the height and the width that `size` or `resize` in a preprocessing stands for."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def image_shape(preprocessing: Mapping[str, Any]) -> list[int]:
    """Return the channels, the height and the width of the model's input."""
    return [len(preprocessing["mean"]), *sides(preprocessing["size"])]


def are_whole_numbers(labels: Collection[str]) -> bool:
    return bool(labels) and all(re.fullmatch("0|[1-9][0-9]{0,17}", label) for label in labels)


def sorted_classes(labels: Collection[str]) -> list[str]:
    """Return the classes in the order of the model's outputs. Numbers go by their values, so 2 comes before 10."""
    return sorted(labels, key=int) if are_whole_numbers(labels) else sorted(labels)

"""Tells a built-in part from a user's own, by whether a file in configs/ names its `_target_`."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parents[1]
# An installed package holds its configs, and a checkout has them beside it.
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@functools.cache
def targets_of(group: str) -> dict[str, str]:
    """Return the `_target_` of each option of a group, such as `data`, by the option's name."""
    targets = {}
    for file in (CONFIG_DIR / group).glob("*.yaml"):
        if found := re.search(r"^_target_: (trainer\.\S+)", file.read_text(encoding="utf-8"), re.MULTILINE):
            targets[file.stem] = found[1]
    return targets


def is_option(group: str, node: Mapping[str, Any], *names: str) -> bool:
    """Whether the node's target is in the module of one of the named options, or without names, of any option."""
    targets = targets_of(group)
    module = _module_of(str(node.get("_target_")))
    return any(_module_of(targets[name]) == module for name in names or targets)


def _module_of(target: str) -> str:
    return target.rpartition(".")[0]


def is_built_in(data: Mapping[str, Any]) -> bool:
    """Whether the trainer reads the samples itself. data=custom only wraps the user's datasets."""
    return is_option("data", data) and not is_option("data", data, "custom")


def is_hub_model(model: Mapping[str, Any]) -> bool:
    return is_option("model", model, "transformers")

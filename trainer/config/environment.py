"""Keeps the environment's values, which may be secrets, out of the config, and so out of every file and tracker.

In the arguments of a user's target, `${oc.env:NAME}` stays as it was typed, and is filled in only for the call.
"""

import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.errors import UserError, first_line

_INTERPOLATION = re.compile(r"(?<!\\)\$\{(?:[^{}]|\{[^{}]*\})*\}")
_PREFIX = "${oc.env:"
_READ_BY_THE_TRAINER = ("data.root", "data.workers")
_SECTIONS = ("model", "data", "task", "hooks", "metrics")


def with_variables_kept(tree: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the config in which resolving leaves those variables as they are."""
    return {key: _kept(value, key, False) if key in _SECTIONS else value for key, value in tree.items()}


def _kept(value: Any, key: str, is_argument: bool) -> Any:
    if isinstance(value, dict):
        if "_target_" in value:
            is_argument = not str(value["_target_"]).startswith("trainer.")
        return {name: _kept(item, f"{key}.{name}", is_argument and name != "_target_") for name, item in value.items()}
    if isinstance(value, list):
        return [_kept(item, key, is_argument) for item in value]
    if isinstance(value, str) and is_argument and key not in _READ_BY_THE_TRAINER:
        return _INTERPOLATION.sub(lambda found: f"\\{found[0]}" if found[0].startswith(_PREFIX) else found[0], value)
    return value


def filled_in(key: str, text: str) -> Any:
    """Return an argument with the values of its variables."""
    if _PREFIX not in text:
        return text
    try:
        return OmegaConf.create({"value": text}).value
    except OmegaConfBaseException as error:
        raise UserError(f"cannot resolve {key}: {first_line(error)}. Set that variable, on every node.") from None

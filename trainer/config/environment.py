"""Keeps secrets, and the environment's values, out of the config that is stored, and so out of every file and tracker.

In the arguments of a user's target, `${oc.env:NAME}` stays as it was typed, and is filled in only for the call.
"""

import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer import secrecy
from trainer.config.schema import OptimizerConfig, ScheduleConfig
from trainer.errors import UserError, first_line

_INTERPOLATION = re.compile(r"(?<!\\)\$\{(?:[^{}]|\{[^{}]*\})*\}")
_VARIABLE = "${oc.env:"
_READ_BY_THE_TRAINER = {
    *("data.root", "data.workers"),
    *(f"optimizer.{name}" for name in vars(OptimizerConfig())),
    *(f"schedule.{name}" for name in vars(ScheduleConfig())),
}
_SECTIONS = ("model", "data", "task", "hooks", "metrics", "optimizer", "schedule")


def with_variables_kept(tree: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the config in which resolving leaves those variables as they are."""
    return {key: _kept(value, key, False) if key in _SECTIONS else value for key, value in tree.items()}


def _kept(value: Any, key: str, is_argument: bool) -> Any:
    if key in _READ_BY_THE_TRAINER:
        is_argument = False
    if isinstance(value, dict):
        if "_target_" in value:
            is_argument = not str(value["_target_"]).startswith("trainer.")
        return {name: _kept(item, f"{key}.{name}", is_argument and name != "_target_") for name, item in value.items()}
    if isinstance(value, list):
        return [_kept(item, key, is_argument) for item in value]
    if not isinstance(value, str):
        return value
    keeps = is_argument or secrecy.OWN_PREFIX in value or secrecy.is_secret(key, "any long value")
    if not keeps:
        return value
    return _INTERPOLATION.sub(lambda found: _escaped(found[0]) if _VARIABLE in found[0] else found[0], value)


def _escaped(interpolation: str) -> str:
    return interpolation.replace("${", "\\${")


def without_secrets(node: Any, key: str = "", variables: dict[str, str] | None = None) -> Any:
    """Return a config, or the value of one of its keys, as it may be stored."""
    variables = secrecy.secret_variables() if variables is None else variables
    if isinstance(node, dict):
        return {name: without_secrets(item, f"{key}.{name}".lstrip("."), variables) for name, item in node.items()}
    if isinstance(node, list):
        return [without_secrets(item, f"{key}.{place}", variables) for place, item in enumerate(node)]
    is_ours = key == "run.dir" or key.startswith("choices.") or key.endswith("_target_")
    if isinstance(node, str) and not is_ours:
        return secrecy.stored(key, node, variables)
    if type(node) is int and secrecy.is_secret(key, str(node)):  # a password of digits
        return secrecy.stored(key, str(node), variables)
    return node


def filled_in(key: str, text: str) -> Any:
    """Return an argument with the values of its variables."""
    if _VARIABLE not in text:
        return text
    try:
        value = OmegaConf.create({"value": text}).value
    except OmegaConfBaseException as error:
        if own := re.search(rf"{secrecy.OWN_PREFIX}\w+", str(error)):
            raise UserError(
                f"{key} holds a secret, which a run does not store. Give that key again, or set the variable {own[0]}."
            ) from None
        raise UserError(f"cannot resolve {key}: {first_line(error)}. Set that variable, on every node.") from None
    without_secrets(value, key)  # so that messages hide it, whatever its variable is called
    return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value

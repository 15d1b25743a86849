"""Builds what a `_target_` names, for users' parts and built-in ones alike, with short messages for mistakes."""

import functools
import inspect
import os
import sys
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from trainer.config.environment import filled_in
from trainer.errors import UserError, first_line, suggest
from trainer.given import TARGET, Given


def build(key: str, node: dict[str, Any], given: Given | None = None, /, **offered: Any) -> Any:
    """Call the target. An `offered` value is passed only to a parameter that has neither a default nor a setting."""
    if given and node["_target_"] == TARGET:
        return given.get(node["name"], node.get("run_dir") or offered.get("run_dir"))
    target = locate(key, node["_target_"])
    if node.get("_recursive_") is False or "_convert_" in node:  # the arguments are then wanted as Hydra makes them
        prepared = instantiate(node, _partial_=True)
        own = target if isinstance(target, functools.partial) else functools.partial(target)
        positional = list(prepared.args[len(own.args) :])
        arguments = prepared.keywords
    else:
        arguments = {k: _argument(f"{key}.{k}", value, given) for k, value in node.items() if k not in _HYDRA_KEYS}
        positional = _argument(f"{key}._args_", node.get("_args_", []), given)
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):  # written in C
        return target(*positional, **arguments)
    for name, parameter in signature.parameters.items():
        can_take = name in offered and (offered[name] is not None or "None" in str(parameter.annotation))
        if can_take and parameter.default is parameter.empty and arguments.get(name) is None:
            arguments[name] = offered[name]
    if node.get("_partial_") or _is_called_later(key, target, signature, positional, arguments):
        return functools.partial(target, *positional, **arguments) if positional or arguments else target
    _check_arguments(key, node["_target_"], signature, positional, arguments)
    return target(*positional, **arguments)


_HYDRA_KEYS = ("_target_", "_args_", "_partial_", "_convert_", "_recursive_")


def _argument(key: str, value: Any, given: Given | None) -> Any:
    if isinstance(value, list):
        return [_argument(f"{key}.{place}", item, given) for place, item in enumerate(value)]
    if not isinstance(value, dict):
        return filled_in(key, value) if isinstance(value, str) else value
    if "_target_" not in value:
        return {name: _argument(f"{key}.{name}", item, given) for name, item in value.items()}
    if value["_target_"] is not None:
        return build(key, value, given)
    if len(value) > 1:
        raise UserError(f"{key} has arguments and no target. Set {key}._target_=module.Name.")
    return None


def locate(key: str, name: Any) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        # Go through Hydra, so that its list of forbidden targets applies.
        instantiate({"_target_": name, "_partial_": True})
        return get_object(name)
    except (InstantiationException, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: {first_line(cause)}"
        raise UserError(
            f"cannot import {key}._target_={name} ({reason}). Write it as module.Name, with the module in the "
            "current folder or on PYTHONPATH."
        ) from None


def _is_called_later(
    key: str, target: Any, signature: inspect.Signature, positional: list[Any], arguments: dict[str, Any]
) -> bool:
    """Whether the target is itself the function to call later, and not a class or factory that makes one."""
    inner = target.func if isinstance(target, functools.partial) else target
    if key in ("data.train", "data.val", "data.test") and inspect.isgeneratorfunction(inner):  # called for each pass
        _check_arguments(key, inner.__name__, signature, positional, arguments)
        return True
    if key not in ("task", "data.collate", "data.transform") or inspect.isclass(inner):
        return False
    if not inspect.isroutine(inner):
        return True
    try:
        signature.bind(*positional, **arguments)
    except TypeError:
        return key != "task" or len(signature.parameters) >= 3
    return key != "task" and any(
        parameter.kind is parameter.VAR_POSITIONAL for parameter in signature.parameters.values()
    )


def _check_arguments(
    key: str, target: str, signature: inspect.Signature, positional: list[Any], arguments: dict[str, Any]
) -> None:
    try:
        signature.bind(*positional, **arguments)
    except TypeError as error:
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        unknown = [name for name in arguments if name not in signature.parameters]
        if unknown and not takes_any:
            hint = suggest(unknown[0], signature.parameters) if signature.parameters else "Leave it out."
            raise UserError(f"{target} takes no argument {unknown[0]} ({key}.{unknown[0]}). {hint}") from None
        name = str(error).rpartition(" ")[2].strip("'")
        raise UserError(f"cannot call {target}: {error}. Give it with +{key}.{name}=...") from None

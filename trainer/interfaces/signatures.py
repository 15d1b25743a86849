"""Reads from the signature of a model's forward which inputs it takes."""

import inspect
from typing import Any

from trainer.compat import uncompiled


def required_arguments(model: Any) -> list[str]:
    parameters = list(inspect.signature(type(uncompiled(model)).forward).parameters.values())[1:]
    return [each.name for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD]


def argument_names(model: Any) -> list[str]:
    parameters = list(inspect.signature(type(uncompiled(model)).forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]

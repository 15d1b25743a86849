"""Finds the code that a user wrote for a model or a task, as opposed to that of libraries."""

import functools
import os
import site
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), os.path.dirname(__file__) + os.sep, "<frozen")


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def code_of(objects: Iterable[Any]) -> list[CodeType]:
    """Return the user's code in these functions and objects, and in the functions that it names."""
    found: dict[CodeType, None] = {}
    pending = [function for item in objects for function in _functions_of(item)]
    while pending:
        function = pending.pop()
        if function.__code__ in found or is_library(function.__code__.co_filename):
            continue
        for code in _with_inner(function.__code__):
            found[code] = None
            named = (function.__globals__.get(name) for name in code.co_names)
            pending += [each for each in named if isinstance(each, FunctionType)]
    return list(found)


def _functions_of(item: Any) -> list[FunctionType]:
    if isinstance(item, functools.partial):
        return _functions_of(item.func)
    if isinstance(item, MethodType):
        return _functions_of(item.__self__)
    if isinstance(item, FunctionType):
        return [item, *_functions_of(item.__wrapped__)] if hasattr(item, "__wrapped__") else [item]
    members = (member for kind in type(item).__mro__ for member in vars(kind).values())
    return [function for member in members if isinstance(member, FunctionType) for function in _functions_of(member)]


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)

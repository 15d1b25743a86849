"""What task.rewards names: functions in TRL's form, and reward models."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainer.config.schema import require
from trainer.errors import UserError
from trainer.interfaces.task import Companion
from trainer.tasks.language.functions import function_of, names_function

KEY = "task.rewards"


def exact_match(completions: list[Any], expected: list[str | list[str] | None]) -> list[float | None]:
    """Give 1 to an answer that is the expected one, or one of several, apart from blanks around it, and else 0."""
    rewards = []
    for completion, wanted in zip(completions, expected, strict=True):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        allowed = [each.strip() for each in _listed(wanted)]
        rewards.append(float(text.strip() in allowed) if allowed else None)
    return rewards


@dataclass
class Reward:
    """One entry of task.rewards. It has either a function or the name of a model."""

    name: str  # in the logs, and as the role of its model
    weight: float
    function: Callable[..., Any] | None = None
    model: str | None = None

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        assert self.function
        return inspect.signature(self.function).parameters

    @property
    def companion(self) -> Companion:
        assert self.model
        return Companion(f"reward_{self.name}", KEY, self.model, "class")


def read_rewards(entries: Any, weights: Any) -> list[Reward]:
    """Import the functions, and give each reward a name of its own."""
    entries = _listed(entries)
    weights = [1.0] * len(entries) if weights is None else _listed(weights)
    are_numbers = all(type(weight) in (int, float) and math.isfinite(weight) for weight in weights)
    expected = f"null, or a number for each of the {len(entries)} in {KEY}"
    require(are_numbers and len(weights) == len(entries), "task.reward_weights", weights, expected)
    rewards: list[Reward] = []
    for number, (entry, weight) in enumerate(zip(entries, weights, strict=True), start=1):
        reward = _reward(entry, weight)
        if any(reward.name == other.name for other in rewards):
            reward.name += f"_{number}"
        rewards.append(reward)
    return rewards


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _reward(entry: Any, weight: float) -> Reward:
    if isinstance(entry, nn.Module):
        raise UserError("a reward is a model object. Save it with its tokenizer, and give the folder's name.")
    if isinstance(entry, str) and "/" in entry:
        name = os.path.basename(entry.rstrip("/"))
        return Reward("".join(sign if sign.isalnum() else "_" for sign in name), weight, model=entry)
    if entry == "exact_match":
        entry = exact_match
    expected = "exact_match, a function as in my_module.correct, or a reward model's folder"
    require(names_function(entry), KEY, entry, expected)
    function = function_of(KEY, entry)
    if inspect.isclass(function):
        raise UserError(f"{KEY} has the class {function.__name__}. To build it, write [{{_target_:{entry}}}].")
    inner = function.func if isinstance(function, functools.partial) else function
    return Reward(getattr(inner, "__name__", type(inner).__name__).strip("<>"), weight, function=function)

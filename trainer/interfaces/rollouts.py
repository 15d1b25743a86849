"""What the core and a task that learns from the model's own answers hand to each other.

A *rollout* is the sampling and rewarding of answers that comes before a step's passes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import nn

from trainer.errors import RewardFailed

Figures = dict[str, tuple[float, float]]  # each as a sum and a count


@dataclass(frozen=True)
class RolloutSize:
    """How much a prompt can grow: to so many answers, of up to so many tokens."""

    answers: int
    new_tokens: int


class Prompts(NamedTuple):
    """A micro-batch of prompts on the host."""

    batch: Any
    seeds: list[int]  # one for each prompt, which does not depend on the rank or on the micro-batch


class Moment(NamedTuple):
    """Where a run stands. Reward functions get it as `trainer_state`, so the names are those of transformers."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


@dataclass(kw_only=True)
class RolloutRequest:
    """This rank's part of a step."""

    prompts: list[Prompts]
    moment: Moment
    keeps_apart: bool  # sample each micro-batch by itself, so that it rounds alike on any number of ranks
    cache_tokens: int | None  # the most that may be in the cache at once
    pass_tokens: int | None  # the most in a pass; a longer sequence goes alone
    gives_up: Callable[[], bool]  # once it is true, the rollout will be thrown away, and should end at once


class Pass(NamedTuple):
    """The batch of one forward and backward pass, on the host. Its sequences are prompts with one answer each."""

    batch: Any
    tokens: int
    sequences: int


@dataclass(kw_only=True)
class Rollout:
    """What a rank is to train on in this step."""

    passes: list[list[Pass]]  # for each micro-batch of the request
    figures: Figures = field(default_factory=dict)
    text: str | None = None  # some of the answers, for TensorBoard
    has_signal: bool = True  # whether there is anything to learn from them
    failure: RewardFailed | None = None  # it is not raised, since the other ranks must hear of it first


class OnPolicy(Protocol):
    """The part of a task that samples what it trains on. The model is in eval mode, under autocast."""

    def roll_out(self, model: nn.Module, request: RolloutRequest) -> Rollout:
        """All ranks call it, also those that have no prompts."""


class Examiner(Protocol):
    """The part of a task that has the model answer the prompts of a validation, and rewards the answers."""

    def examine(self, model: nn.Module, prompts: Prompts | None, moment: Moment) -> tuple[Any, list[Any]]:
        """Return the batch that the task is to score, and a record for each answer.

        The ranks of a sharded model call it equally often, with None if they have no batch.
        """

    def summarize(self, records: list[Any]) -> dict[str, float]:
        """Return the metrics of a whole split. All ranks call it with the same records, and so may raise alike."""

"""Lets a step be taken again, in smaller passes, after one of its passes has run out of memory on any rank."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

from trainer.assembly.memory.pass_limits import PassLimits
from trainer.errors import JobError, is_out_of_memory
from trainer.parallel.strategy import Strategy
from trainer.parallel.world import World
from trainer.watch.advice import ADVICE

T = TypeVar("T")


class PassTooLarge(JobError):
    """Raised by all ranks in the same step, before it has changed any weight."""

    def __init__(self, rank: int, tokens: int) -> None:
        message = f"a pass of {tokens:,} tokens ran out of memory on rank {rank}"
        super().__init__("out_of_memory", message, ADVICE["out_of_memory"], rank)
        self.tokens = tokens


class MemoryGuard:
    """A rank that runs out of memory still makes the step's collectives, so that all ranks reach its end together."""

    def __init__(self, limits: PassLimits, strategy: Strategy, world: World) -> None:
        self._limits = limits
        self._strategy = strategy
        self._world = world
        self._failed_at = 0  # the tokens of this step's pass that has failed

    def run(self, take: Callable[[Any], T], staged: Any, nothing: Callable[[], Any], last: bool) -> T | None:
        """Take a pass over `staged`. Return None if it or an earlier pass of the step has run out of memory."""
        if self._failed_at:
            take(nothing())
            return None
        finish = self._strategy.bookmark(last)
        try:
            return take(staged)
        except Exception as error:
            if not (
                is_out_of_memory(error) and staged.samples and self._limits.can_shrink(staged.size, staged.samples)
            ):
                raise
        self._failed_at = staged.size
        gc.collect()  # the error's traceback has held the activations
        finish(lambda: take(nothing()))
        return None

    def end_passes(self, undo: Callable[[], None]) -> None:
        """Raise PassTooLarge if any rank has failed. Only the hosts communicate, so the GPUs keep running."""
        if self._world.all_agree(not self._failed_at):
            return
        failures = self._world.all_gather_object(self._failed_at)
        self._failed_at = 0
        undo()
        smallest = min(filter(None, failures))
        raise PassTooLarge(failures.index(smallest), smallest)

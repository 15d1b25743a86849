"""What the trainer lets users' code know about the moment, through the functions in `trainer.protocols`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# True while a rank passes a batch through the model only to join the other ranks' collectives.
padding = ContextVar("padding", default=False)
# These two are no ContextVars, as other threads read them: a GPU's backward pass has a thread of its own.
draw_handlers: list[Callable[[Any], Any]] = []  # while a CUDA graph is checked or captured, the last takes all draws
progress_listeners: list[Callable[[], None]] = []  # the heartbeats of this process's jobs


@contextmanager
def handling_draws(handler: Callable[[Any], Any]) -> Iterator[None]:
    """Within this block, `draw_on_host` leaves its work to the handler."""
    draw_handlers.append(handler)
    try:
        yield
    finally:
        draw_handlers.pop()

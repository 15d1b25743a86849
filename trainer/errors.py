"""The failures that the trainer explains in its own words."""

import difflib
import re
from collections.abc import Iterable

# torch's allocator has an exception of its own. cuDNN, cuBLAS and the driver each have their own wording.
OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of memory|can't allocate memory|_ALLOC(ATION)?_FAILED|unable to find an engine"
    r"|Unable to find a valid cuDNN algorithm"
)


class UserError(Exception):
    """A mistake in a config, a path or the data: shown as one short message, with no traceback."""


class OutOfReach(UserError):
    """A store that a URL names has not answered, or has answered with an error. That may pass."""


class JobError(Exception):
    """A failure with a known cause, which the verdict repeats as given. `rank` is the rank at fault, if any."""

    def __init__(self, kind: str, message: str, advice: str, rank: int | None = None) -> None:
        super().__init__(kind, message, advice, rank)
        self.kind = kind
        self.message = message
        self.advice = advice
        self.rank = rank

    def __str__(self) -> str:
        return self.message


class Diverged(JobError):
    """Raised by all ranks at the same step, so a sweep can go on with its next job."""

    def __init__(self, message: str) -> None:
        advice = (
            "Lower optimizer.lr, set train.clip_norm or schedule.warmup_steps, and check the data for NaN and infinity."
        )
        super().__init__("diverged", message, advice)
        self.args = (message,)


class RewardFailed(JobError):
    """Raised by all ranks together when a reward function has failed. No weight has changed, so the run is saved."""


class Cancelled(BaseException):
    """A signal arrived while there was nothing to save."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a hint for an unknown word: the nearest match, or else a short list of choices."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {some(known, 12)}."


def some(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items with commas, and say how many more there are."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def is_out_of_memory(error: BaseException) -> bool:
    return bool(OUT_OF_MEMORY.search(headline(error)))

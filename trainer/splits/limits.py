"""How much of a user's data a run may go without."""

from typing import Any

from trainer.config.schema import require
from trainer.errors import UserError

MOST_SKIPPED = 0.05
_STRAY_SAMPLES = 2  # in a small file, even one blank row would be more than the share


def is_too_many(count: int, total: int, share: float) -> bool:
    """Whether `count` of `total` samples is more than the share. A share of 0 lets none pass."""
    return count > max(share * total, _STRAY_SAMPLES if share else 0)


def require_max_skipped(share: Any) -> None:
    usable = type(share) in (int, float) and 0 <= share <= 1
    require(usable, "data.max_skipped", share, "a share from 0 to 1")


def refuse_many_skipped(origin: str, count: int, total: int, share: float, why: str, remedy: str) -> None:
    if is_too_many(count, total, share):
        raise UserError(
            f"{count} of {total} samples of {origin} would be left out, more than data.max_skipped={share}: {why}. "
            f"{remedy}, or raise data.max_skipped to go without them."
        )

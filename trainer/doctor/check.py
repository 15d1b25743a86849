"""One row of the doctor's table."""

from typing import NamedTuple


class Check(NamedTuple):
    """What one check has found, and what to do about it."""

    name: str
    status: str  # pass, warn or fail
    detail: str
    remedy: str = ""

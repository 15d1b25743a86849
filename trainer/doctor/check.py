"""One row of the doctor's table."""

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    status: str  # pass, warn or fail
    detail: str
    remedy: str = ""

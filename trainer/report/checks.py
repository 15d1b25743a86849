"""The table that the doctor and command=verify print."""

from typing import NamedTuple

from trainer.report.tables import aligned


class Check(NamedTuple):
    """What one check has found, and what to do about it."""

    name: str
    status: str  # pass, warn or fail
    detail: str
    remedy: str = ""


def have_passed(checks: list[Check]) -> bool:
    return all(check.status != "fail" for check in checks)


def table_of(checks: list[Check]) -> str:
    rows = []
    for check in checks:
        rows.append([check.status.upper(), check.name, check.detail])
        if check.remedy:
            rows.append(["", "", check.remedy])
    return aligned(rows)

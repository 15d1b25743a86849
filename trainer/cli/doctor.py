"""command=doctor: a table of what works, and what to fix."""

import sys
from pathlib import Path

from trainer.cli.output import check_output, writing
from trainer.config.job import Job
from trainer.doctor.check import Check
from trainer.doctor.checkup import check_up
from trainer.report.tables import aligned
from trainer.runtime.session import Session
from trainer.storage.files import write_json


def run(job: Job, session: Session) -> int:
    output = check_output(job, None, (".json",)) if job.config.output else None
    rendezvous = session.rendezvous
    checks: list[Check] = []
    try:
        check_up(job, session, checks)
    except Exception:
        # Several ranks may come here, and only the first prints the table.
        if not rendezvous.launch.distributed or rendezvous.store.add("doctor-published", 1) == 1:
            _publish(checks, output)
        raise
    if rendezvous.launch.rank == 0:
        _publish(checks, output)
    rendezvous.decide(None)  # torchrun would end rank 0 as soon as another rank exits with a failure
    return int(any(check.status == "fail" for check in checks))


def _publish(checks: list[Check], output: Path | None) -> None:
    rows: list[list[str]] = []
    for check in checks:
        rows += [[check.status.upper(), check.name, check.detail], *([["", "", check.remedy]] if check.remedy else [])]
    sys.stdout.write(aligned(rows) + "\n")
    sys.stdout.flush()
    if output:
        with writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            passed = all(check.status != "fail" for check in checks)
            write_json(output, {"passed": passed, "checks": [check._asdict() for check in checks]})

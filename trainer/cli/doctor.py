"""command=doctor: a table of what works, and what to fix."""

import sys
from pathlib import Path

from trainer.cli.output import optional_output, write_output
from trainer.config.job import Job
from trainer.doctor.checkup import check_up
from trainer.report.checks import Check, have_passed, table_of
from trainer.runtime.session import Session
from trainer.storage.files import to_json


def run(job: Job, session: Session) -> int:
    output = optional_output(job, (".json",))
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
    return int(not have_passed(checks))


def _publish(checks: list[Check], output: Path | None) -> None:
    sys.stdout.write(table_of(checks) + "\n")
    sys.stdout.flush()
    results = {"passed": have_passed(checks), "checks": [check._asdict() for check in checks]}
    write_output(output, to_json(results, indent=2) + "\n")

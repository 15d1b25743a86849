"""command=verify: whether the job's steps give what their plainest form gives, and survive a stop."""

import logging
from typing import Any

from trainer.cli.output import optional_output, write_output
from trainer.config.job import Job
from trainer.report.checks import have_passed, table_of
from trainer.runtime.session import Session
from trainer.runtime.spawn import hand_over
from trainer.storage.files import to_json
from trainer.trials.against_itself import AgainstItself
from trainer.trials.against_plain import AgainstPlain
from trainer.trials.bench import Bench

log = logging.getLogger(__name__)


def run(job: Job, session: Session) -> int:
    results = report(job, session)
    hand_over(results, job.given, session.world.rank)
    return int(not results["ok"])


def report(job: Job, session: Session) -> dict[str, Any]:
    world = session.world
    output = world.on_first(lambda: optional_output(job, (".json",)))
    steps = job.config.verify.steps
    with Bench(job, session) as bench:
        log.info("taking the first steps as configured, and again plainly")
        against_plain = AgainstPlain(job, bench, steps)
        checks = against_plain.checks()
        if have_passed(checks):
            checks += against_plain.checks_in_fp32()
        log.info("training a few steps, and again %sacross a stop", "with no graph and " * world.on_gpu)
        checks += AgainstItself(job, bench, steps).checks()
    is_ok = have_passed(checks)
    log.info("\n%s\n\n%s", table_of(checks), "verified" if is_ok else "NOT verified")
    results = {"ok": is_ok, "checks": [check._asdict() for check in checks]}
    world.on_first(lambda: write_output(output, to_json(results, indent=2) + "\n"))
    return results

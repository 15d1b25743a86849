"""command=find_lr: a range test, with its plot and a suggested rate."""

import logging
from pathlib import Path
from typing import Any

from trainer.cli.output import check_output, write_output, writing
from trainer.config.job import Job
from trainer.report.rate_plot import rate_plot
from trainer.runtime.session import Session
from trainer.storage.files import to_json
from trainer.trials.range_test import RangeTest, range_test

log = logging.getLogger(__name__)


def run(job: Job, session: Session) -> int:
    report(job, session)
    return 0


def report(job: Job, session: Session) -> dict[str, Any]:
    output = session.world.on_first(lambda: check_output(job, "find_lr.png", (".png", ".json")))
    settings = job.config.find_lr
    log.info("up to %d steps, at rates from %g to %g", settings.steps, settings.lowest, settings.highest)
    test = range_test(job, session)
    session.world.on_first(lambda: _write(test, output))
    suggestion = f"suggested: optimizer.lr={test.suggestion:g}" if test.suggestion else "no rate is suggested"
    log.info("%s\n  %s\n  plot: %s", suggestion, test.remark, output.with_suffix(".png"))
    return test.as_plain_values()


def _write(test: RangeTest, output: Path) -> None:
    write_output(output.with_suffix(".json"), to_json(test.as_plain_values()) + "\n")
    with writing(output):
        rate_plot(test.rates, test.losses, test.smoothed, test.suggestion).save(output.with_suffix(".png"))

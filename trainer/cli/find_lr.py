"""command=find_lr: a range test, with its plot and a suggested rate."""

import logging
from pathlib import Path
from typing import Any

from trainer.cli.output import optional_output, write_output, writing
from trainer.config.job import Job
from trainer.report.rate_plot import rate_plot
from trainer.runtime.session import Session
from trainer.runtime.spawn import hand_over
from trainer.storage.files import to_json
from trainer.trials.range_test import RangeTest, range_test

log = logging.getLogger(__name__)

_USUAL_FILES = (Path("find_lr.png"), Path("find_lr.json"))


def run(job: Job, session: Session) -> int:
    hand_over(report(job, session), job.given, session.world.rank)
    return 0


def report(job: Job, session: Session) -> dict[str, Any]:
    output = session.world.on_first(lambda: optional_output(job, (".png", ".json")))
    settings = job.config.find_lr
    log.info("up to %d steps, at rates from %g to %g", settings.steps, settings.lowest, settings.highest)
    test = range_test(job, session)
    session.world.on_first(lambda: _write_results(test, output))
    suggestion = f"suggested: optimizer.lr={test.suggestion:g}" if test.suggestion else "no rate is suggested"
    log.info("%s\n  %s", suggestion, test.remark)
    log.info("  see %s", output or " and ".join(map(str, _USUAL_FILES)))
    return test.as_plain_values()


def _write_results(test: RangeTest, output: Path | None) -> None:
    for path in [output] if output else _USUAL_FILES:
        if path.suffix.lower() == ".json":
            write_output(path, to_json(test.as_plain_values()) + "\n")
            continue
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            rate_plot(test.rates, test.losses, test.smoothed, test.suggestion).save(path)

"""command=inspect: the samples of one step, ranked by their loss."""

import logging
from typing import Any

from trainer.assembly.privacy import keep_as_private, sources_in
from trainer.cli.output import optional_output, write_output
from trainer.config.job import Job
from trainer.errors import UserError
from trainer.report.tables import aligned
from trainer.runtime.session import Session
from trainer.runtime.spawn import hand_over
from trainer.storage.files import to_json
from trainer.trials.samples import ranked_samples

log = logging.getLogger(__name__)

_SHOWN_SAMPLES = 20
_SHOWN_CHARACTERS = 200
_OF_LOSS = "its loss is "


def run(job: Job, session: Session) -> int:
    hand_over(report(job, session), job.given, session.world.rank)
    return 0


def report(job: Job, session: Session) -> dict[str, Any]:
    step = job.config.inspect.step
    if step is None:
        raise UserError("command=inspect needs a step, as the log counts them. Give inspect.step=N.")
    output = session.world.on_first(lambda: optional_output(job, (".jsonl",)))
    samples, scoring = ranked_samples(job, session, step)
    table = [["loss", "index", "sample"], *map(_shown, samples[:_SHOWN_SAMPLES])]
    log.info("the %d samples of step %d, %s:\n%s", len(samples), step, scoring, aligned(table))
    if len(samples) > _SHOWN_SAMPLES and not output:
        log.info("output=FILE.jsonl gets all of them")

    def write() -> None:
        write_output(output, "".join(f"{to_json(sample)}\n" for sample in samples))
        if output:
            keep_as_private(output, sources_in(job.config.data))

    session.world.on_first(write)
    return {"samples": samples}


def _in_brief(cell: Any) -> str:
    if isinstance(cell, list):
        return " ".join(map(_in_brief, cell))
    return f"[{cell['role']}] {cell.get('content')}" if isinstance(cell, dict) and "role" in cell else str(cell)


def _shown(sample: dict[str, Any]) -> list[Any]:
    text = sample["name"]
    if "row" in sample:
        text = f"{text.partition(': ')[0]}: {' | '.join(map(_in_brief, sample['cells'].values()))}"
    is_unreadable = not sample.get("problem", _OF_LOSS).startswith(_OF_LOSS)
    if is_unreadable:
        text = sample["problem"]
    # A terminal would act on the control characters in a user's text.
    printable = "".join(letter if letter.isprintable() else " " for letter in text[: 2 * _SHOWN_CHARACTERS])
    shortened = printable if len(printable) <= _SHOWN_CHARACTERS else f"{printable[:_SHOWN_CHARACTERS]} ..."
    problem = "unreadable" if is_unreadable else sample.get("problem", "").removeprefix(_OF_LOSS)
    return [problem or sample["loss"], sample["index"], shortened]

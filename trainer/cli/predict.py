"""command=predict: a row for each input, or the continuation of a prompt."""

import json
import logging
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainer.cli.output import check_output, writing
from trainer.config.job import Job
from trainer.inference.answering import answer, can_answer
from trainer.inference.predict import Row, continue_prompt, continues_text, load_for_prediction, predict
from trainer.protocols import report_progress
from trainer.report.tables import csv_rows
from trainer.runtime.session import Session
from trainer.splits.privacy import keep_as_private
from trainer.splits.questions import names_file
from trainer.storage.files import replacing, to_json

log = logging.getLogger(__name__)


def run(job: Job, session: Session) -> int:
    world, parts = session.world, load_for_prediction(job, session)
    answers = can_answer(parts)
    if continues_text(parts) and not answers:
        named = world.on_first(lambda: check_output(job, None, (".txt",)) if job.config.output else None)
        text = continue_prompt(parts, session)
        world.on_first(lambda: _write_continuation(text, named))
        return 0
    if answers and not job.config.output and not names_file(job.config.input or ""):
        for row in answer(parts, session):
            shown = row.get("entities", row.get("output", row.get("vector", row.get("error"))))
            log.info("%s", shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False))
        return 0
    output = world.on_first(lambda: check_output(job, "predictions.csv", (".csv", ".jsonl")))
    rows, done, failed = (answer if answers else predict)(parts, session), 0, 0
    if world.rank:
        list(rows)
        return 0
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        for row in (_into_json_lines if output.suffix.lower() == ".jsonl" else _into_csv)(rows, output):
            done, failed = done + ("error" not in row), failed + ("error" in row)
        keep_as_private(output, job.config.input)
    log.info(
        "%d %s%s: %s",
        done,
        "done" if answers else "labelled",
        f", {failed} {'with an error' if answers else 'unreadable'}" if failed else "",
        output,
    )
    return 0


def _write_continuation(text: str, output: Path | None) -> None:
    log.info("%s", text)
    if output:
        with writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            with replacing(output) as aside:
                aside.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def _into_json_lines(rows: Iterable[Row], output: Path) -> Iterator[Row]:
    with replacing(output) as aside, open(aside, "w") as file:
        for row in rows:
            file.write(to_json(row) + "\n")
            yield row


def _into_csv(rows: Iterator[Row], output: Path) -> Iterator[Row]:
    # A late row may have a column of its own, such as `truncated`, so the header can be written only at the end.
    columns: dict[str, None] = {}
    with tempfile.TemporaryFile("w+", dir=output.parent) as spool:
        for row in rows:
            cells = _cells(row)
            columns |= dict.fromkeys(cells)
            spool.write(json.dumps(cells, default=str) + "\n")
            yield row
        marks = ["truncated", "error"] if "truncated" in columns else ["error"]
        header = [*(name for name in columns if name not in marks), *marks]
        spool.seek(0)
        with csv_rows(output) as write:
            write(header)
            for line in spool:
                values = map(json.loads(line).get, header)
                write(json.dumps(v, ensure_ascii=False) if isinstance(v, list | dict) else v for v in values)
                report_progress()


def _cells(row: Row) -> Row:
    cells = {
        name: "; ".join(value) if isinstance(value, list) and name == "labels" else value
        for name, value in row.items()
        if name != "top_k"
    }
    for place, runner_up in enumerate(row.get("top_k", [])[1:], start=2):
        cells.update({f"{name}_{place}": value for name, value in runner_up.items()})
    return cells

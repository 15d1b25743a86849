"""command=predict: a row for each input, or the continuation of a prompt."""

import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.assembly.data import open_given
from trainer.assembly.for_inference import Trained
from trainer.assembly.privacy import keep_as_private
from trainer.cli.output import check_output, writing
from trainer.config.job import Job
from trainer.data.inputs import FileInputs, questions_in, read_clips, read_prompt, read_questions, read_samples
from trainer.images import masks
from trainer.images.unlabelled import Listing
from trainer.inference.predict import continue_prompt, continues_text, load_for_prediction, predict, takes_raw_inputs
from trainer.interfaces.data_inputs import RawInputs, Row, SampleInputs
from trainer.protocols import report_progress
from trainer.report.tables import csv_rows
from trainer.runtime.session import Session
from trainer.storage.files import replacing, to_json
from trainer.tasks.segmentation import Segmentation
from trainer.text.questions import names_file

log = logging.getLogger(__name__)


def run(job: Job, session: Session) -> int:
    world = session.world
    parts = load_for_prediction(job, session)
    if _takes_prompt(parts):
        named = world.on_first(lambda: check_output(job, None, (".txt",)) if job.config.output else None)
        text = continue_prompt(parts, session, read_prompt(parts.config))
        world.on_first(lambda: _write_continuation(text, named))
    elif _is_one_question(parts) and not job.config.output:
        for row in predict(parts, session, _named_inputs(job, parts)):
            _show_answer(row)
    else:
        output = world.on_first(lambda: check_output(job, "predictions.csv", (".csv", ".jsonl")))
        inputs = _named_inputs(job, parts)
        rows = predict(parts, session, inputs)
        if _gives_masks(parts, inputs):
            rows = masks.as_files(rows, str(job.config.input), output.with_name(f"{output.stem}_masks"))
        if world.rank == 0:
            _write_rows(rows, output, parts)
        else:
            list(rows)  # they go to rank 0
    return 0


def predictions(job: Job, session: Session, dataset: Any = None, collate: Any = None) -> list[Row]:
    """Return the rows on all ranks, for `trainer.predict`. Without a dataset, `input=` names the inputs."""
    parts = load_for_prediction(job, session)
    if dataset is None and _takes_prompt(parts):
        return [{"text": continue_prompt(parts, session, read_prompt(parts.config))}]
    if dataset is None:
        inputs = _named_inputs(job, parts)
        found = predict(parts, session, inputs)
        rows = list(masks.as_lists(found) if _gives_masks(parts, inputs) else found)
    else:
        rows = list(predict(parts, session, _given_inputs(job, parts, dataset, collate)))
    return session.world.on_first(lambda: rows)


def _takes_prompt(parts: Trained) -> bool:
    """Whether `input=` is a text to continue. Most language models can also answer each line of a file."""
    is_file_to_answer = takes_raw_inputs(parts) and names_file(parts.config.input or "")
    return continues_text(parts) and not is_file_to_answer


def _takes_clips(parts: Trained) -> bool:
    return takes_raw_inputs(parts) and parts.task.built_in.needs.target == "speech"


def _is_one_question(parts: Trained) -> bool:
    wanted = parts.config.input or ""
    if not takes_raw_inputs(parts) or names_file(wanted):
        return False
    return not _takes_clips(parts) or os.path.isfile(os.path.expanduser(wanted))


def _named_inputs(job: Job, parts: Trained) -> RawInputs | SampleInputs:
    config = parts.config
    if parts.task.read:
        files = FileInputs(config, parts.task.read)
        return SampleInputs(open_given(job, files, None, parts.info), lambda index: {"path": files.paths[index]})
    if takes_raw_inputs(parts):
        return read_clips(config) if _takes_clips(parts) else read_questions(config)
    return read_samples(config, parts.info, are_whole=isinstance(parts.task.source, Segmentation))


def _gives_masks(parts: Trained, inputs: RawInputs | SampleInputs) -> bool:
    are_image_files = isinstance(inputs, SampleInputs) and isinstance(inputs.keys, Listing)
    return are_image_files and isinstance(parts.task.source, Segmentation)


def _given_inputs(job: Job, parts: Trained, dataset: Any, collate: Any) -> RawInputs | SampleInputs:
    if collate is None and takes_raw_inputs(parts) and (questions := questions_in(dataset)):
        return questions
    return SampleInputs(open_given(job, dataset, collate, parts.info), columns=lambda key: {})


def _show_answer(row: Row) -> None:
    shown = next((row[name] for name in ("entities", "output", "vector", "reward", "error") if name in row), None)
    log.info("%s", shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False))


def _write_rows(rows: Iterator[Row], output: Path, parts: Trained) -> None:
    write = _into_json_lines if output.suffix.lower() == ".jsonl" else _into_csv
    done = 0
    failed = 0
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        for row in write(rows, output):
            if "error" in row:
                failed += 1
            else:
                done += 1
        keep_as_private(output, parts.config.input)
    success, failure = ("done", "with an error") if takes_raw_inputs(parts) else ("labelled", "unreadable")
    counts = f"{done} {success}, {failed} {failure}" if failed else f"{done} {success}"
    log.info("%s: %s", counts, output)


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

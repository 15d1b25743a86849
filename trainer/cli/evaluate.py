"""command=evaluate: the metrics as JSON, and for a classifier a report on its mistakes."""

import logging
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from trainer.assembly.privacy import keep_as_private, sources_in
from trainer.cli.output import check_output, writing
from trainer.config.job import Job
from trainer.inference.evaluate import Evaluation, evaluate
from trainer.loader.base import load
from trainer.loader.sampler import MicroBatch
from trainer.loader.split import OpenSplit
from trainer.protocols import DataInfo
from trainer.report import pictures
from trainer.report.board import Board
from trainer.report.classifier import write_report
from trainer.runtime.session import Session
from trainer.storage.files import write_json

log = logging.getLogger(__name__)


def run(job: Job, session: Session) -> int:
    output = session.world.on_first(lambda: check_output(job, "evaluation.json", (".json",)))
    evaluation = evaluate(job, session)
    session.world.on_first(lambda: _write(output, evaluation, sources_in(job.config.data)))
    return 0


def _write(output: Path, evaluation: Evaluation, sources: list[Any]) -> None:
    tallies = evaluation.tallies
    info = evaluation.info
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        write_json(output, evaluation.results)
        log.info("metrics: %s", output)
        if not any(tally.counts for tally in tallies.values()):
            return
        folder = output.with_name(f"{output.stem}-report")
        for stale in folder.glob("events.out.tfevents.*"):
            stale.unlink()
        board = Board(folder)
        keep_as_private(folder, sources)
        for name, tally in tallies.items():
            split = evaluation.splits[name]
            samples = [mistake.sample for mistake in tally.mistakes]
            sample_names = [split.sample_name(sample) for sample in samples]
            images = _pictures_of(split, samples[: pictures.MOST_IMAGES], info)
            table = write_report(tally, name.replace("/", "-"), info.classes or [], sample_names, images, folder, board)
            log.info("%s, weakest classes first:\n%s", name, table)
        board.file.close()
    log.info("report: %s\n  tensorboard --logdir %s", folder, shlex.quote(str(folder)))


def _pictures_of(split: OpenSplit, samples: list[int], info: DataInfo) -> list[Any]:
    batch = load(split, MicroBatch(0, 0, np.array(samples), 0)).batch if samples and not split.is_stream else None
    if batch is None:
        return []
    return pictures.images_in(split.finish_on_device(batch), info.preprocessing)

"""command=evaluate: exact metrics of trained weights, and for a classifier a report on its mistakes."""

import logging
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from trainer.cli.jobs import Job
from trainer.commands.context import Context
from trainer.commands.parts import Parts, build_source, open_split, place, trial_pass
from trainer.commands.trained import check_output, find_weights, load_trained, writing
from trainer.engine.evaluation import Evaluator, Metrics
from trainer.engine.loader import Loaded, Loader, load
from trainer.engine.plan import Slot
from trainer.errors import UserError
from trainer.protocols import Outcome
from trainer.report import pictures
from trainer.report.board import Board
from trainer.report.classifier import Tally, write_report
from trainer.report.console import format_metrics, progress_bar
from trainer.storage.files import write_json

log = logging.getLogger(__name__)


def run(job: Job, context: Context) -> int:
    config, world = job.config, context.world
    output = world.on_first(lambda: check_output(job, "evaluation.json", (".json",)))
    weights = find_weights(job, context)
    parts = load_trained(job, weights)
    splits = _open_splits(job, parts, weights.train_size if weights else None)
    context.tune(config)
    place(parts, config, world, trial_pass(parts, next(iter(splits.values())), world))
    evaluator = Evaluator(parts.model, parts.task, config, context.precision(config), world)
    results: dict[str, Any] = {"weights": weights and weights.source, "step": weights and weights.step}
    tallies = {}
    for name, split in splits.items():
        results[name], tallies[name] = _score(evaluator, context.loader(split, config))
        log.info("%s: %s", name, format_metrics(results[name]))
    world.on_first(lambda: _write(output, results, tallies, splits, parts))
    return 0


def _open_splits(job: Job, parts: Parts, trained_on: int | None) -> dict[str, Any]:
    source, chosen = build_source(job.config), job.config.evaluate.split
    whole = source.open_whole(parts.info) if chosen == "auto" and hasattr(source, "open_whole") else None
    is_runs_folder = job.saved and job.saved["data"].get("root") == job.config.data.get("root")
    # Data that training never saw needs no part held out. The run's own is known by its size, wherever it lies.
    if whole and not is_runs_folder and len(source.open("train", parts.info) or ()) != trained_on:
        log.info(
            "scoring all of this data as val; evaluate.split=val would score only the part that training holds out"
        )
        return {"val": whole}
    names = ("val", "test") if chosen == "auto" else (chosen,)
    splits = {name: split for name in names if (split := open_split(source, name, parts.info)) is not None}
    if not splits:
        raise UserError(f"the data has no {' or '.join(names)} split. Check data.root and evaluate.split.")
    for split in splits.values():
        if hasattr(split, "without_augmentation"):
            split.without_augmentation()
    return splits


def _score(evaluator: Evaluator, loader: Loader) -> tuple[Metrics | None, Tally]:
    world, tally = evaluator.world, Tally()
    with progress_bar(len(loader.split), "sample", shown=world.rank == 0) as bar:

        def observe(loaded: Loaded, outcome: Outcome) -> None:
            bar.update(min(len(loaded.slot.samples) * world.size, len(loader.split) - bar.n))
            if outcome.decisions:
                tally.add(*outcome.decisions, loaded.samples)

        metrics = evaluator.score(loader, observe)
    for other in world.collect(tally)[1:]:
        tally.merge(other)
    return metrics, tally


def _write(
    output: Path, results: dict[str, Any], tallies: dict[str, Tally], splits: dict[str, Any], parts: Parts
) -> None:
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        write_json(output, results)
        log.info("metrics: %s", output)
        if not any(tally.counts for tally in tallies.values()):
            return
        folder = output.with_name(f"{output.stem}-report")
        for stale in folder.glob("events.out.tfevents.*"):
            stale.unlink()
        board = Board(folder)
        for name, tally in tallies.items():
            split, samples = splits[name], [mistake.sample for mistake in tally.mistakes]
            sample_names = [getattr(split, "sample_name", str)(sample) for sample in samples]
            images = _pictures_of(split, samples[: pictures.MOST_IMAGES], parts)
            table = write_report(tally, name, parts.info.classes or [], sample_names, images, folder, board)
            log.info("%s, weakest classes first:\n%s", name, table)
        board.writer.close()
    log.info("report: %s\n  tensorboard --logdir %s", folder, shlex.quote(str(folder)))


def _pictures_of(split: Any, samples: list[int], parts: Parts) -> list[Any]:
    batch = load(split, Slot(0, 0, np.array(samples), 0)).batch if samples else None
    if batch is None:
        return []
    return pictures.images_in(getattr(split, "finish_on_device", lambda same: same)(batch), parts.info.preprocessing)

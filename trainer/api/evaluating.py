"""Exact metrics of trained weights, and what a classifier got right and wrong."""

import logging
from dataclasses import dataclass
from typing import Any

from trainer.api.parts import Parts, build_source, open_split, place, trial_pass
from trainer.api.session import Session
from trainer.api.trained import find_weights, load_trained
from trainer.engine.evaluation import Evaluator, Metrics
from trainer.errors import UserError
from trainer.feed.loaded import Feed, Loaded
from trainer.feed.split import OpenSplit
from trainer.job import Job
from trainer.protocols import DataInfo, Outcome
from trainer.report.classifier import Tally
from trainer.report.console import format_metrics, progress_bar

log = logging.getLogger(__name__)


@dataclass
class Evaluation:
    results: dict[str, Any]  # the weights' source and step, and each split's metrics
    tallies: dict[str, Tally]  # whole on rank 0
    splits: dict[str, OpenSplit]
    info: DataInfo


def evaluate(job: Job, session: Session) -> Evaluation:
    config, world = job.config, session.world
    weights = find_weights(job, session)
    parts = load_trained(job, weights)
    splits = _open_splits(job, parts, weights.train_size if weights else None)
    session.tune(config)
    place(parts, config, world, trial_pass(parts, next(iter(splits.values())), world))
    evaluator = Evaluator(parts.model, parts.task, config, session.precision(config), world, parts.info)
    results: dict[str, Any] = {"weights": weights and weights.source, "step": weights and weights.step}
    tallies = {}
    for name, split in splits.items():
        results[name], tallies[name] = _score(evaluator, session.feed(split, config, parts.task.check))
        log.info("%s: %s", name, format_metrics(results[name]))
    return Evaluation(results, tallies, splits, parts.info)


def _open_splits(job: Job, parts: Parts, trained_on: int | None) -> dict[str, OpenSplit]:
    source, chosen = build_source(job.config), job.config.evaluate.split
    whole = source.open_whole(parts.info) if chosen == "auto" and hasattr(source, "open_whole") else None
    is_runs_folder = job.saved and job.saved["data"].get("root") == job.config.data.get("root")
    # Data that training never saw needs no part held out. The run's own is known by its size, wherever it lies.
    if whole and not is_runs_folder and len(source.open("train", parts.info) or ()) != trained_on:
        log.info(
            "scoring all of this data as val; evaluate.split=val would score only the part that training holds out"
        )
        return {"val": OpenSplit.of(whole)}
    names = ("val", "test") if chosen == "auto" else (chosen,)
    splits = {name: split for name in names if (split := open_split(source, name, parts.info)) is not None}
    if not splits:
        raise UserError(f"the data has no {' or '.join(names)} split. Check data.root and evaluate.split.")
    for split in splits.values():
        split.without_augmentation()
    return splits


def _score(evaluator: Evaluator, feed: Feed) -> tuple[Metrics | None, Tally]:
    world, tally = evaluator.world, Tally()
    with progress_bar(len(feed.split), "sample", shown=world.rank == 0) as bar:

        def observe(loaded: Loaded, outcome: Outcome) -> None:
            bar.update(min(len(loaded.slot.samples) * world.size, len(feed.split) - bar.n))
            if outcome.decisions:
                tally.add(*outcome.decisions, loaded.samples)

        metrics = evaluator.score(feed, observe)
    for other in world.gather_object(tally)[1:]:
        tally.merge(other)
    return metrics, tally

"""Exact metrics of trained weights, and what a classifier got right and wrong."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from trainer.assembly.companions import add_companions
from trainer.assembly.data import build_source, names_of, open_given
from trainer.assembly.for_inference import find_weights, load_trained
from trainer.assembly.frozen import add_reference, copy_given_model, review_frozen
from trainer.assembly.loaders import build_loaders
from trainer.assembly.parts import Parts, build_named, open_splits
from trainer.assembly.placement import place, prepare_task, shard
from trainer.checkpoint.weights import Weights
from trainer.config.job import Job
from trainer.errors import UserError
from trainer.given import are_named
from trainer.inference.evaluator import Evaluator, Metrics, first_in_evaluation
from trainer.interfaces.source import BuiltInSource
from trainer.loader.base import Loaded, Loader
from trainer.loader.split import OpenSplit
from trainer.protocols import DataInfo, Outcome
from trainer.report.classifier import Tally
from trainer.report.console import format_metrics, progress_bar
from trainer.runtime.session import Session
from trainer.state.progress import nested

log = logging.getLogger(__name__)


@dataclass
class Evaluation:
    """What command=evaluate has found, with all that its report needs."""

    results: dict[str, Any]  # the weights' source and step, and each split's metrics
    tallies: dict[str, Tally]  # whole on rank 0
    splits: dict[str, OpenSplit]
    info: DataInfo


def evaluate(job: Job, session: Session, dataset: Any = None, collate: Any = None) -> Evaluation:
    """Evaluate on `dataset`, or on the configured splits."""
    weights = find_weights(job, session)
    copied = copy_given_model(job)
    parts = load_trained(job, weights, world=session.world)
    config = parts.config
    world = session.world
    saved = weights.checkpoint if weights else {}
    add_companions(parts, job, saved, session.precision(config), world)
    add_reference(parts, job, world, copied)
    review_frozen(parts, {} if "task" in job.given.objects else saved, world)
    if dataset is None:
        splits = _open_splits(job, parts, weights)
    else:
        sets = {f"val/{name}": each for name, each in dataset.items()} if are_named(dataset) else {"val": dataset}
        splits = {name: open_given(job, each, collate, parts.info) for name, each in sets.items()}
    session.tune(config, parts.info, parts.shard_ranks > 1)
    loaders = list(build_loaders(splits, config, parts.info, session, parts.task.check).values())
    shard(parts, job, session)
    place(parts, loaders, first_in_evaluation(loaders[0].split, config, world.rank, world.size), config, world)
    prepare_task(parts, config, session)
    evaluator = Evaluator(
        parts,
        build_named(job, "metrics"),
        config=config,
        precision=session.precision(config),
        world=world,
        is_task_new="task" in job.given.objects,
    )
    if saved.get("steps_per_epoch"):
        evaluator.stand_at(saved.get("step") or 0, saved["steps_per_epoch"])
    results: dict[str, Any] = {"weights": weights and weights.source, "step": saved.get("step")}
    scores: dict[str, Any] = {}
    tallies = {}
    for name, loader in zip(splits, loaders, strict=True):
        scores[name], tallies[name] = _score(evaluator, loader)
        log.info("%s: %s", name, format_metrics(scores[name]))
    return Evaluation(results | nested(scores), tallies, splits, parts.info)


def _open_splits(job: Job, parts: Parts, weights: Weights | None) -> dict[str, OpenSplit]:
    saved = weights.checkpoint if weights else {}
    source = build_source(job)
    chosen = job.config.evaluate.split
    if saved.get("data"):
        source.recall(saved["data"], "evaluate")
    whole = source.open_whole(parts.info)
    if whole and weights and not saved.get("data") and _seems_trained_on(job, source, parts, saved.get("train_size")):
        whole = None
    if whole and chosen == "auto":
        log.info("this is not the run's own data, so all of it that was never trained on is scored as val")
        return {"val": OpenSplit.of(whole)}
    names = ("val", "test") if chosen == "auto" else (chosen,)
    present = [name for kind in names for name in names_of(kind, source.split_names)]
    splits = open_splits(source, present, parts.info)
    if not splits:
        raise UserError(f"the data has no {' or '.join(names)} split. Check data.root and evaluate.split.")
    for split in splits.values():
        split.without_augmentation()
    return splits


def _seems_trained_on(job: Job, source: BuiltInSource, parts: Parts, train_size: int | None) -> bool:
    """Guess from its path and size whether this is the training data, for weights that have no record of theirs."""
    root = job.config.data.get("root")
    same_place = job.saved is not None and job.saved["data"].get("root") == root
    same_size = len(source.open("train", parts.info) or ()) == train_size
    if same_place and not same_size and train_size:
        raise UserError(
            f"{root} has changed since the run, whose checkpoint does not record what it held out. Restore the data, "
            "or name data that it never saw."
        )
    if same_size and not same_place and job.config.evaluate.split == "auto":
        raise UserError(
            f"{root} is as large as the run's own data, and the checkpoint does not record which that was. If it is "
            "that data, add evaluate.split=val. To score all of it, put it in a folder val/."
        )
    return same_place or same_size


def _score(evaluator: Evaluator, loader: Loader) -> tuple[Metrics | None, Tally]:
    world = evaluator.world
    tally = Tally()
    with progress_bar(len(loader.split), "sample", shown=world.rank == 0) as bar:

        def observe(loaded: Loaded, outcome: Outcome) -> None:
            bar.update(min(len(loaded.micro_batch.samples) * world.size, (len(loader.split) or math.inf) - bar.n))
            if outcome.decisions:
                tally.add(*outcome.decisions, loaded.samples)

        metrics = evaluator.score(loader, observe)
    for other in world.gather_object(tally)[1:]:
        tally.merge(other)
    return metrics, tally

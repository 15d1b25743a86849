"""--multirun: the jobs one after another, each on all ranks, and a ranked table at the end."""

import functools
import gc
import itertools
import logging
import shlex
import signal
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.config.job import Job
from trainer.errors import Diverged
from trainer.export.base import merge_base
from trainer.report.tables import aligned, write_csv
from trainer.runtime.session import Session
from trainer.runtime.stop_request import STOP_SIGNALS
from trainer.storage.files import read_json
from trainer.storage.run_folder import RunFolder
from trainer.training.trainer import train
from trainer.watch.announcement import write_failure
from trainer.watch.evidence import Verdict

log = logging.getLogger(__name__)


def run(jobs: list[Job], session: Session) -> int:
    world = session.world
    statuses = []
    for number, job in enumerate(jobs, start=1):
        folder = job.folder
        assert folder
        log.info("job %d of %d: %s", number, len(jobs), job.name)
        if world.on_first(functools.partial(_is_finished, job, folder)):
            log.info("already finished")
            statuses.append("finished")
            continue
        statuses.append(_train(job, folder, session))
        gc.collect()  # the job's model holds GPU memory, and is part of a reference cycle
        world.forget_peak_memory()
        if statuses[-1] == "interrupted" or not world.all_agree(session.stop_signal is None):
            break
    session.is_unfinished |= len(statuses) < len(jobs)
    world.on_first(lambda: _rank(jobs))
    return 1 if session.wants_restart or set(statuses) == {"diverged"} else 0


def _is_finished(job: Job, folder: RunFolder) -> bool:
    """A run with a mirror is opened again, as the mirror may still lack its end."""
    return not job.config.run.mirror and job.saved == job.tree and read_json(folder.summary).get("status") == "finished"


def _train(job: Job, folder: RunFolder, session: Session) -> str:
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        status: str = train(job, session, merge_base)
    except Diverged as error:
        if session.stop_signal is None:  # a job that fails leaves its own handlers, which nothing would listen to
            for number, handler in handlers.items():
                signal.signal(number, handler)
        status = "diverged"
        log.warning("%s diverged: %s", job.name, error)
        if session.world.rank == 0:
            heartbeat = session.world.heartbeat
            verdict = Verdict(
                error.kind, error.message, error.advice, step=heartbeat.signal.step, phase=heartbeat.phase
            )
            write_failure(folder, verdict, [])
    session.cleanup.close()
    session.logs.write_to(None)
    session.watch.configure(run_dir=None, owns_run=False, locked=False)
    folder.unlock()
    return status


def _scores_in(summary: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for split in ("val", "test"):
        for name, value in (summary.get(split) or {}).items():
            sets = {f"{name}/{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
            yield from ((f"{split}/{key}", each) for key, each in sets.items())


def _rank(jobs: list[Job]) -> None:
    entries = []
    for job in jobs:
        assert job.folder
        summary = read_json(job.folder.summary)
        status = read_json(job.folder.failure).get("kind") or summary.get("status", "not started")
        best = summary.get("best") or {}
        scores = {tag: value for tag, value in _scores_in(summary) if not tag.endswith("/count")}
        row: dict[str, Any] = {key: job.overrides[key] for key in job.swept}
        row.update(status=status, step=summary.get("step"))
        goodness = None
        if best.get("value") is not None:
            row[best["of"]] = best["value"]
            goodness = best["value"] * (-1 if best["of"].startswith("lowest") else 1)
        order = (status != "finished", goodness is None, -(goodness or 0))
        entries.append((order, row | scores, job.folder.path))
    entries.sort(key=lambda entry: entry[0])
    columns = list(dict.fromkeys(column for _, row, _ in entries for column in row))
    table: list[list[Any]] = [
        ["rank", *columns],
        *([place, *map(row.get, columns)] for place, (_, row, _) in enumerate(entries, start=1)),
    ]
    root = entries[0][2].parent
    folders = ["folder", *(path.name for _, _, path in entries)]
    write_csv(root / "sweep.csv", ([*row, name] for row, name in zip(table, folders, strict=True)))
    log.info("\n%s\n\ntable: %s", aligned(table), root / "sweep.csv")
    if "seed" in jobs[0].swept:
        _rank_over_seeds([row for _, row, _ in entries], jobs[0].swept, root / "seeds.csv")
    log.info("tensorboard --logdir %s", shlex.quote(str(root)))


def _rank_over_seeds(rows: list[dict[str, Any]], swept: list[str], path: Path) -> None:
    """Give each setting the mean and the sample's standard deviation over its seeds that have finished."""
    keys = [key for key in swept if key != "seed"]
    groups = defaultdict(list)
    for row in rows:
        groups[repr([row[key] for key in keys])].append(row)
    figures = list(dict.fromkeys(name for row in rows for name in row if name not in (*swept, "status", "step")))
    entries = []
    for group in groups.values():
        finished = [row for row in group if row["status"] == "finished"]
        spreads = [_mean_and_spread([row.get(name) for row in finished]) for name in figures]
        best = spreads[0][0] if spreads else None
        shortfall = 0.0 if best is None else best * (1 if figures[0].startswith("lowest") else -1)
        # A setting that diverges on some seeds is no winner, however well it does on the others.
        order = (len(group) - len(finished), best is None, shortfall)
        entries.append((order, [*(group[0][key] for key in keys), f"{len(finished)} of {len(group)}"], spreads))
    entries.sort(key=lambda entry: entry[0])
    head = ["rank", *keys, "finished"]
    shown: list[list[Any]] = [[*head, *figures]]
    stored: list[list[Any]] = [[*head, *(f"{name} {part}" for name in figures for part in ("mean", "std"))]]
    for place, (_, cells, spreads) in enumerate(entries, start=1):
        texts = [mean if spread is None else f"{mean:.5g} ± {spread:.2g}" for mean, spread in spreads]
        shown.append([place, *cells, *texts])
        stored.append([place, *cells, *itertools.chain.from_iterable(spreads)])
    write_csv(path, stored)
    log.info("\nover the seeds:\n%s\n\ntable: %s", aligned(shown), path)


def _mean_and_spread(values: list[Any]) -> tuple[float | None, float | None]:
    known = [value for value in values if isinstance(value, int | float)]
    return statistics.fmean(known) if known else None, statistics.stdev(known) if len(known) > 1 else None

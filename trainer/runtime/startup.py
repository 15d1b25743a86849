"""Gets all ranks to agree on the jobs, and joins them in a Session."""

import dataclasses
import functools
import gc
import json
from collections import Counter
from typing import Any

import torch
import yaml

from trainer import compat
from trainer.config.data_sets import with_commits
from trainer.config.jobs import Job, job_folder, job_tree, make_job, resolved_tree, saved_tree
from trainer.config.overrides import Arguments
from trainer.config.schema import flatten
from trainer.config.start import FolderMemory, Start
from trainer.errors import JobError, UserError, some
from trainer.launcher import Launch
from trainer.parallel.rendezvous import Rendezvous
from trainer.report.logs import RankLog
from trainer.runtime.fault_replay import block_launches_if_due
from trainer.runtime.mirrored import FindRun, find_saved_run
from trainer.runtime.session import Session
from trainer.watch.client import Watch
from trainer.watch.verdict import spans


def open_session(
    arguments: Arguments, launch: Launch, watch: Watch, start: Start, logs: RankLog
) -> tuple[list[Job], Session]:
    rendezvous = Rendezvous(launch, watch)
    _refuse_differences(rendezvous, {"torch version": torch.__version__, "number of jobs": len(arguments.jobs())})
    # After a restart, any node may be the one that remembers the run's folder.
    remembered, named, fresh = rendezvous.decide(
        [start.remembered, start.named, start.fresh],
        lambda offers: [next(filter(None, (o[0] for o in offers)), None), *offers[0][1:]],
    )
    find_run = functools.partial(find_saved_run, watch=watch, limits=start.limits)
    jobs = _agree_on_jobs(arguments, rendezvous, remembered or named, fresh, find_run)
    config = jobs[0].config
    watch.configure(**dataclasses.asdict(config.watch), run_dir=config.run.dir if config.command == "train" else None)
    if config.command == "train" and launch.local_rank == 0:
        FolderMemory(launch).keep(remembered or named or fresh, is_new=named is None)
    if config.command == "train":
        compat.import_optimizers_dependencies()  # faster now, while the garbage collector is off
    if not launch.call:
        gc.freeze()
        gc.enable()
    session = Session.choose(rendezvous, watch, logs, config)
    if config.command == "train":
        session.restart_after = block_launches_if_due(jobs, rendezvous)
    if config.command != "doctor":  # the doctor reports a faulty link instead of failing on it
        session.connect(config)
        arguments.given.use_device(str(session.world.device))
    return jobs, session


def _agree_on_jobs(
    arguments: Arguments, rendezvous: Rendezvous, root: str | None, fresh: str, find_run: FindRun
) -> list[Job]:
    """Build the same jobs on all ranks. Only rank 0 reads the run's folder and resolves the interpolations."""
    jobs = []
    first = rendezvous.launch.rank == 0
    for name, settings in arguments.jobs():
        folder = job_folder(root or fresh, name, arguments.multirun)
        mirror, saved = rendezvous.decide(find_run(arguments, settings, folder) if first else None, lambda x: x[0])
        tree = job_tree(arguments, settings, folder, saved)
        if root is None and tree["command"] != "train" and saved is None:
            tree["run"]["dir"] = None
        if mirror:
            tree["run"]["mirror"] = mirror
        if arguments.multirun and tree["command"] != "train":
            raise UserError(f"--multirun is for training. Run command={tree['command']} on each run.dir in turn.")
        _refuse_differences(rendezvous, {f"config key {k}": v for k, v in flatten(tree).items() if k != "run.dir"})
        # It travels as YAML, since JSON would turn a mapping's numeric keys into strings.
        text = None
        if first:
            resolved = with_commits(resolved_tree(tree, settings, saved), saved_tree(saved, folder))
            text = yaml.safe_dump(resolved, sort_keys=False)
        agreed = yaml.safe_load(rendezvous.decide(text, lambda texts: texts[0]))
        jobs.append(make_job(name, settings, agreed, saved, arguments))
    if len({json.dumps(job.config.devices) for job in jobs}) > 1:
        raise UserError("devices cannot change within a sweep, as each rank keeps its GPU. Give it one value.")
    return jobs


def _refuse_differences(rendezvous: Rendezvous, facts: dict[str, Any]) -> None:
    if found := rendezvous.decide({key: repr(value) for key, value in facts.items()}, _find_differences):
        advice = "Start every node with the same command, the same config files and the same packages."
        raise JobError("mismatch", found["message"], advice, found["rank"])


def _find_differences(facts: list[dict[str, str]]) -> dict[str, Any] | None:
    views = [json.dumps(view, sort_keys=True) for view in facts]
    commonest = Counter(views).most_common(1)[0][0]
    odd = [rank for rank, view in enumerate(views) if view != commonest]
    if not odd:
        return None
    reference = views.index(commonest)
    usual = facts[reference]
    other = facts[odd[0]]
    keys = [key for key in {**usual, **other} if usual.get(key) != other.get(key)]
    details = some([f"{key} is {other.get(key)} and not {usual.get(key)}" for key in keys], 3)
    message = f"rank {spans(odd)} differs from rank {reference}: its {details}"
    return {"message": message, "rank": odd[0] if len(odd) == 1 else None}

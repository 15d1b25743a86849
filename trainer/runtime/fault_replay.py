"""After a GPU fault, the next attempt runs with CUDA_LAUNCH_BLOCKING=1 to find the line that caused it."""

import logging
import os
import shlex

from trainer.config.job import Job
from trainer.launcher import Launch
from trainer.parallel.rendezvous import Rendezvous
from trainer.storage.files import read_json
from trainer.storage.run_folder import RunFolder
from trainer.watch.verdict import REPLAYED_KINDS

log = logging.getLogger(__name__)


def replay_command(launch: Launch, folder: RunFolder, from_python: bool = False) -> str:
    if from_python or not launch.one_node:
        return "the job's own command again, with CUDA_LAUNCH_BLOCKING=1 in the environment of every node"
    start = f"torchrun --nproc_per_node={launch.world_size}" if launch.distributed else "python"
    return f"CUDA_LAUNCH_BLOCKING=1 {start} -m trainer {shlex.quote(f'run.dir={folder.path}')}"


def block_launches_if_due(jobs: list[Job], rendezvous: Rendezvous) -> dict[str, int]:
    """Call this before CUDA starts. Return, by run folder, the step after which to restart at full speed."""
    restarts, allowed = (int(os.environ.get(f"TORCHELASTIC_{name}", 0)) for name in ("RESTART_COUNT", "MAX_RESTARTS"))
    failures = {str(job.folder.path): read_json(job.folder.failure) for job in jobs if job.folder and allowed}
    due = {
        path: found["step"] or 0
        for path, found in failures.items()
        if found.get("kind") in REPLAYED_KINDS and not found["where"]
    }
    # Only a node whose own rank failed counts the restart.
    due, restarts = rendezvous.decide([due, restarts], lambda offers: [offers[0][0], max(count for _, count in offers)])
    if not (due and restarts):
        return {}
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    log.warning(
        "a GPU failed in step %d. This attempt has CUDA_LAUNCH_BLOCKING=1, to find the line.", max(due.values())
    )
    if restarts >= allowed:  # CUDA reads that variable only once
        log.warning("no restart is left to turn that off again. If the step passes, stop and continue the run.")
    return due if restarts < allowed else {}

"""Finds a job's folder and its watchdog's limits, before torch is imported and the ranks have met."""

import os
import secrets
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainer.config.jobs import digest, local_jobs, named_folder
from trainer.config.overrides import Arguments
from trainer.config.schema import WatchConfig
from trainer.errors import UserError
from trainer.launcher import Launch

_RUNS = Path("runs")


class FolderMemory:
    """Remembers the run's folder for as long as the job lasts: over torchrun's restarts and SLURM's requeues."""

    def __init__(self, launch: Launch) -> None:
        self._in_torchrun = launch.attempt_dir.parent / f"run-dir-{launch.call}" if launch.attempt_dir else None
        slurm_job = os.environ.get("SLURM_JOB_ID")
        command = digest([*sys.argv[1:], str(launch.call)] if launch.call else sys.argv[1:])
        self._in_slurm = _RUNS / f".slurm-{slurm_job}-{command}" if slurm_job else None

    def recall(self) -> str | None:
        requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        for file in filter(None, [self._in_torchrun, self._in_slurm if requeued else None]):
            with suppress(OSError):
                if folder := os.fsdecode(file.read_bytes()):
                    return folder
        return None

    def keep(self, folder: str, is_new: bool) -> None:
        for file in filter(None, [self._in_torchrun, self._in_slurm if is_new else None]):
            with suppress(OSError):
                file.parent.mkdir(exist_ok=True)
                file.write_bytes(os.fsencode(folder))


@dataclass
class Start:
    """What a process can work out about the run's folder and the watchdog's limits before it meets the others."""

    remembered: str | None
    fresh: str
    named: str | None = None
    limits: WatchConfig = field(default_factory=WatchConfig)
    failure_dir: Path | None = None

    @classmethod
    def of(cls, arguments: Arguments, launch: Launch) -> "Start":
        start = cls(FolderMemory(launch).recall(), new_folder())
        try:
            start.named = named_folder(arguments, arguments.jobs()[0][1])
            first = local_jobs(arguments, start.remembered or start.named)[0].config
            start.limits = first.watch
            if first.command == "train":
                start.failure_dir = Path(first.run.dir or start.fresh)
        except UserError:
            # Another node or the mirror may hold the saved config that makes sense of these overrides.
            if launch.one_node and not names_mirror(arguments):
                raise
        return start


def names_mirror(arguments: Arguments) -> bool:
    return any(setting.key == "run.mirror" and setting.value for setting in arguments.jobs()[0][1])


def new_folder() -> str:
    return str(_RUNS.absolute() / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}")

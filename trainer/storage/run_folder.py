"""The layout of a run's folder, and the lock that gives it to one job at a time."""

import errno
import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.errors import UserError, some
from trainer.storage.files import PARTIAL, read_json, replacing, write_json

_CONFIG_HEADER = "# The config of a ddp-trainer run. Its _target_ keys name code that is imported and called.\n"


class RunFolder:
    """The paths within a run's folder, and its lock."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.config = self.path / "config.yaml"
        self.summary = self.path / "summary.json"
        self.metrics = self.path / "metrics.jsonl"
        self.failure = self.path / "failure.json"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.logs = self.path / "logs"
        self.base = self.path / "base"  # the model of another run, or of adapters, that this run began from
        self.mirror_note = self.path / ".mirror.json"  # which run of a mirror this is
        self.damaged: set[Path] = set()  # the checkpoints that have failed their verification
        self._lock_file = self.path / ".lock"
        self._lock: int | None = None
        self._created: list[Path] = []

    def holds_run(self) -> bool:
        # Other tools write a config.yaml too, so one more of our files must be there.
        others = (self._lock_file, self.summary, self.checkpoints, self.metrics)
        return os.path.isfile(self.config) and any(os.path.exists(path) for path in others)

    def lock(self) -> None:
        """Make the folder if need be, and keep other jobs out until `unlock` or the end of the process."""
        try:
            if self.path.exists() and not self.holds_run():
                self._refuse_foreign_content()
            self._created = [path for path in (self.path, *self.path.parents) if not path.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            if not os.access(self.path, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            descriptor = os.open(self._lock_file, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UserError(
                f"cannot write to run.dir={self.path}: {error.strerror}. Name a folder that you can write to."
            ) from None
        try:
            # Unlike flock, this lock is not inherited by loader workers, and NFS honours it.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            holder = os.read(descriptor, 200).decode(errors="replace")
            os.close(descriptor)
            raise UserError(
                f"run.dir={self.path} is in use by another job ({holder}). Stop it, or name another folder."
            ) from None
        except OSError:
            pass  # a file system without locks: better unguarded than unusable
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        self._lock = descriptor

    def _refuse_foreign_content(self) -> None:
        # A job that failed while starting leaves these behind.
        ours = (
            {self._lock_file.name, self.failure.name, self.logs.name, self.base.name}
            if self._lock_file.exists()
            else set()
        )
        harmless = ours | {".DS_Store", "lost+found", self.mirror_note.name}
        names = sorted(n for n in os.listdir(self.path) if n not in harmless and not n.endswith(PARTIAL))
        if names:
            raise UserError(
                f"run.dir={self.path} holds something other than a run ({some(names, 3)}). Name a new or empty folder."
            )

    def unlock(self) -> None:
        """Release the lock, and remove the folder again if nothing was written."""
        if self._lock is None:
            return
        with suppress(OSError):
            if os.listdir(self.path) == [self._lock_file.name]:
                self._lock_file.unlink()
                for path in self._created:
                    path.rmdir()
        os.close(self._lock)
        self._lock = None

    def is_orphaned(self) -> bool:
        """Whether the run has no job and no final status. Calling this while holding the lock would release it."""
        with suppress(OSError), open(self._lock_file, "r+b") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return False
        return read_json(self.summary).get("status") in (None, "running")

    def begin(self, config_text: str) -> None:
        """Store the config, and clear away what the last attempt left."""
        with replacing(self.config, durable=True) as aside:
            aside.write_text(_CONFIG_HEADER + config_text, encoding="utf-8")
        for folder in (self.logs, self.checkpoints):
            folder.mkdir(exist_ok=True)
        for leftover in (*self.path.glob(f".*{PARTIAL}"), *self.checkpoints.glob(f".*{PARTIAL}")):
            leftover.unlink(missing_ok=True)
        if self.failure.exists():
            earlier = len(list(self.logs.glob("failure-*.json")))
            self.failure.rename(self.logs / f"failure-{earlier + 1}.json")

    def update_summary(self, **values: Any) -> None:
        write_json(self.summary, {**read_json(self.summary), **values})

    def step_files(self) -> list[Path]:
        """The step checkpoints, newest first."""
        files = [path for path in self.checkpoints.glob("step-*.pt") if path.stem[5:].isdigit()]
        return sorted(files, key=lambda path: int(path.stem[5:]), reverse=True)

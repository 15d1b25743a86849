"""Keeps the cache folder bounded. Only a user's own files go, and none that a running job has open."""

import fcntl
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_OURS = re.compile(r"[a-z]+(-[0-9a-f]{16}){1,2}(-[0-9a-f]{8})?\.bin")
_UNUSED_SECONDS = 30 * 24 * 3600
_MOST_FILES_OF_A_SOURCE = 8
_MOST_OF_THE_DISK = 0.25


def prune(folder: Path, host: str, source_of: Callable[[Path], str | None]) -> None:
    """Remove the files of data that is gone, those that are long unused, and the least recent beyond the limits."""
    room = shutil.disk_usage(folder).total * _MOST_OF_THE_DISK
    counts = Counter[str | None]()
    for path, status in sorted(_own_files(folder).items(), key=lambda item: -item[1].st_atime_ns):
        source = source_of(path)
        counts[source] += 1
        # Another node's data may lie on a disk that this one does not see.
        is_orphan = source and path.stem.endswith(host) and not os.path.exists(source)
        is_surplus = source and counts[source] > _MOST_FILES_OF_A_SOURCE
        is_unused = status.st_atime < time.time() - _UNUSED_SECONDS
        is_readable_by_others = not source and status.st_mode & 0o077
        if is_orphan or is_surplus or is_unused or is_readable_by_others or status.st_size > room:
            _remove_unless_open(path)
        else:
            room -= status.st_size


def _own_files(folder: Path) -> dict[Path, os.stat_result]:
    found = {}
    for path in folder.glob("*.bin"):
        with suppress(OSError):
            if _OURS.fullmatch(path.name) and path.stat().st_uid == os.getuid():
                found[path] = path.stat()
    return found


def _remove_unless_open(path: Path) -> None:
    with suppress(OSError), open(path, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def mark_in_use(descriptor: int) -> None:
    """Protect an open file for as long as it is open or mapped, and note the time, which many mounts do not."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    with suppress(OSError):
        os.utime(descriptor, ns=(time.time_ns(), os.fstat(descriptor).st_mtime_ns))

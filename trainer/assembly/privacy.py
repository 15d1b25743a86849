"""What quotes a user's data, as TensorBoard's samples do, is no more readable than that data."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.config.patterns import find_files
from trainer.config.schema import SPLITS
from trainer.errors import UserError


def sources_in(settings: Mapping[str, Any]) -> list[Any]:
    """Return the values of those data keys that may name files or folders."""
    return [settings.get(key) for key in (*SPLITS, "root")]


def keep_as_private(copy: Path, sources: Any) -> None:
    """Close a file or folder to the group and to others, where they cannot read each of the `sources`."""
    with suppress(OSError):
        mode = stat.S_IMODE(copy.stat().st_mode)
        allowed = mode
        for path in _paths(sources):
            source_mode = path.stat().st_mode
            if not source_mode & stat.S_IROTH:
                allowed &= ~stat.S_IRWXO
            if not source_mode & (stat.S_IRGRP | stat.S_IROTH):
                allowed &= ~stat.S_IRWXG
        if allowed != mode:
            copy.chmod(allowed)


def _paths(value: Any) -> Iterator[Path]:
    if isinstance(value, Mapping) and "_target_" not in value:  # named sets
        yield from _paths(list(value.values()))
    elif isinstance(value, list):
        for each in value:
            yield from _paths(each)
    elif isinstance(value, str) and os.path.isdir(value):
        yield Path(value)
    elif isinstance(value, str) and os.path.isdir(value.rpartition(":")[0]):  # a split of a data set
        yield Path(value.rpartition(":")[0])
    elif isinstance(value, str):
        with suppress(UserError):  # the source says so when it opens the split
            yield from find_files("data", os.path.expanduser(value))

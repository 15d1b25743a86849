"""Follows a run's files when the folder that holds both them and the run has been moved or copied."""

import os
from typing import Any

from trainer.config.job import Tree


def relocated(stored: Tree, folder: str) -> Tree:
    """Return the stored config with each path that is gone replaced by the one that lies as it did, from `folder`."""
    former = stored.get("run", {}).get("dir")
    if not former or former == folder:
        return stored

    def follow(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: follow(item) for key, item in value.items()}
        if isinstance(value, list):
            return [follow(item) for item in value]
        if not isinstance(value, str) or not os.path.isabs(value) or _exists(value):
            return value
        moved = counterpart(value, former, folder)
        return moved if _exists(moved) else value

    return {**stored, **{group: follow(stored.get(group)) for group in ("model", "data", "task")}}


def counterpart(path: str, former_folder: str, folder: str) -> str:
    """Return the path that lies from the run's folder as `path` lay from its former folder."""
    return os.path.normpath(os.path.join(folder, os.path.relpath(path, former_folder)))


def _exists(path: str) -> bool:
    is_pattern = any(sign in os.path.basename(path) for sign in "*?[{")
    is_split = os.path.isdir(path.rpartition(":")[0])  # of a data set
    return os.path.exists(path) or is_split or (is_pattern and os.path.isdir(os.path.dirname(path)))

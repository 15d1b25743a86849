"""The names of data sets, on the hub or in a folder. A run pins each of the hub's to a commit."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainer.config.job import Tree
from trainer.config.options import is_built_in
from trainer.config.schema import SPLITS
from trainer.errors import UserError, first_line

_HUB = "hf://"
_ON_THE_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/:]+))?(?:/([^:]+))?/?(?::([\w.]+))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SAVED = ("dataset_dict.json", "state.json")  # what save_to_disk writes
_OF_THE_HUBS_LAYOUT = re.compile(r"README\.md|data|metadata\.\w+|(.*[._ -])?train\b.*", re.IGNORECASE)


class DataSetName(NamedTuple):
    """What hf://datasets/OWNER/NAME@REVISION/FILES:SPLIT says, or FOLDER:SPLIT. All but the place may be left out."""

    place: str  # OWNER/NAME, or a folder
    is_on_hub: bool
    revision: str | None = None
    files: str | None = None
    split: str | None = None

    def __str__(self) -> str:
        parts = zip(("@", "/", ":"), (self.revision, self.files, self.split), strict=True)
        start = f"hf://datasets/{self.place}" if self.is_on_hub else self.place
        return start + "".join(sign + part for sign, part in parts if part)

    @property
    def is_saved(self) -> bool:
        return not self.is_on_hub and any(Path(self.place, name).exists() for name in _SAVED)


def data_set_in(key: str, value: Any) -> DataSetName | None:
    """Return None if the value names no data set, but files."""
    if not isinstance(value, str):
        return None
    if found := _ON_THE_HUB.fullmatch(value):
        return DataSetName(found[1], True, revision=found[2], files=found[3], split=found[4])
    if value.startswith(_HUB):
        raise UserError(f"{key}={value} is not the name of a data set. Write it as hf://datasets/OWNER/NAME.")
    folder, _, split = (value, "", "") if os.path.exists(value) else value.rpartition(":")
    if not os.path.isdir(folder):
        return None
    name = DataSetName(folder, False, split=split or None)
    return name if name.is_saved or any(map(_OF_THE_HUBS_LAYOUT.fullmatch, os.listdir(folder))) else None


def pinned(key: str, name: DataSetName, revision: str | None) -> DataSetName:
    """Return the name with the commit that its own revision, or else `revision`, stands for now."""
    wanted = name.revision or (revision and str(revision))
    if not name.is_on_hub:
        return name
    if _COMMIT.fullmatch(wanted or ""):
        return name._replace(revision=wanted)
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        with disable_progress_bars():  # with no network, this finds the commit that was fetched last
            folder = snapshot_download(name.place, repo_type="dataset", revision=wanted, allow_patterns="README.md")
    except ImportError:
        raise UserError(f"{key}={name} needs the datasets extra. Install it: pip install datasets.") from None
    except Exception as error:  # the errors of its HTTP library share no class with its own
        raise UserError(
            f"cannot find {key}={name} on the hub ({first_line(error)[:200]}). Check its name, its revision and "
            "HF_TOKEN, or download it on another machine and name its folder."
        ) from None
    return name._replace(revision=Path(folder).name)


def with_commits(tree: Tree, saved: Tree | None) -> Tree:
    """Return the config with a commit in each name on the hub. A run keeps those that it began with."""
    data = tree.get("data")
    if not isinstance(data, dict) or "subset" not in data or not is_built_in(data):
        return tree
    if saved is None:
        _refuse_idle_keys(data)
    revision = data.get("revision")
    before = saved["data"] if saved and saved["data"].get("revision") == revision else {}
    commits = {name.place: name.revision for name in _names_in(before) if name.is_on_hub}

    def pin(key: str, value: Any) -> Any:
        if isinstance(value, dict) and "_target_" not in value:  # named sets
            return {set_name: pin(f"{key}.{set_name}", each) for set_name, each in value.items()}
        name = data_set_in(key, value)
        if name is None or not name.is_on_hub:
            return value
        name = pinned(key, name, commits.get(name.place) or revision)
        commits.setdefault(name.place, name.revision)
        return str(name)

    return {**tree, "data": {**data, **{split: pin(f"data.{split}", data[split]) for split in SPLITS if split in data}}}


def _names_in(data: Tree) -> Iterator[DataSetName]:
    for split in SPLITS:
        value = data.get(split)
        for each in value.values() if isinstance(value, dict) else [value]:
            if name := data_set_in(f"data.{split}", each):
                yield name


def _refuse_idle_keys(data: Tree) -> None:
    names = list(_names_in(data))
    if data.get("subset") is not None and all(name.is_saved for name in names):
        raise UserError("data.subset has no effect, since no data set in the hub's layout is named. Leave it out.")
    if data.get("revision") is not None and not any(name.is_on_hub and not name.revision for name in names):
        raise UserError("data.revision is for a name such as hf://datasets/OWNER/NAME, with no @ in it. Leave it out.")

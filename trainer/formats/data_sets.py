"""Has the datasets package turn a data set into Arrow files, once on each node. They are then read as any table is."""

import hashlib
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.data_sets import DataSetName, data_set_in, pinned
from trainer.config.patterns import find_files
from trainer.errors import UserError, first_line, some, suggest
from trainer.storage.arrays import CacheDir, cache_folder, digest_of_stamps
from trainer.storage.downloads import exclusively
from trainer.storage.files import read_json, write_json

log = logging.getLogger(__name__)

_VALIDATION = ("validation", "valid", "val", "dev")
# The splits that a key stands for if the name has none, with the likeliest first.
_USUAL_SPLITS = {"data.train": ("train",), "data.val": _VALIDATION, "data.test": ("test",), "input": ("test",)}
_LISTING = "splits.json"


@dataclass
class DataSet:
    """A data set whose files are on this machine."""

    name: DataSetName
    splits: dict[str, list[Path]]

    @classmethod
    def open(cls, key: str, name: DataSetName, subset: str | None, cache_dir: CacheDir) -> "DataSet":
        name = pinned(key, name, None)
        try:
            listed = _saved(name) if name.is_saved else _converted(name, subset and str(subset), cache_dir)
        except ImportError as error:
            raise UserError(f"{key}={name} needs the datasets extra ({error}): pip install datasets.") from None
        except Exception as error:  # the package raises many kinds, and wraps the one that has the cause
            cause = " ".join(str(error.__cause__ or error).split()).partition("Example of usage")[0][:300]
            remedy = " Name one in data.subset." if "config" in cause.lower() and "available" in cause.lower() else ""
            raise UserError(f"cannot load {key}={name}: {cause or first_line(error)}{remedy}") from None
        return cls(name, {split: list(map(Path, files)) for split, files in listed.items()})

    @property
    def validation_split(self) -> str | None:
        return next((split for split in _VALIDATION if split in self.splits), None)

    def files(self, key: str) -> list[Path]:
        """Return the files of the split that the name has, or else of the one that suits the key."""
        split = self.name.split
        if split is None:
            usual = (each for each in _USUAL_SPLITS[key] if each in self.splits)
            split = next(usual, next(iter(self.splits)) if len(self.splits) == 1 else None)
        if split is None:
            example = self.name._replace(revision=None, split=next(iter(self.splits)))
            raise UserError(f"{key} has the splits {some(self.splits, 8)}. Name one, as in {key}={example}.")
        if split not in self.splits:
            raise UserError(f"{key}={self.name} has no split {split}. {suggest(split, self.splits)}")
        if not self.splits[split]:
            raise UserError(f"the split {split} of {key}={self.name} has no rows.")
        return self.splits[split]


def names_data_set(wanted: str) -> bool:
    """Whether `input=` is a data set. A folder in the hub's layout must name its split, as it may be one of photos."""
    name = data_set_in("input", wanted)
    return name is not None and (name.is_on_hub or name.is_saved or name.split is not None)


def input_files(wanted: str, settings: Any) -> dict[Path, Path]:
    """Return the tables that `input=` names, each with the folder that its paths start from."""
    name = data_set_in("input", wanted)
    if name is None:
        return {path: path.parent for path in find_files("input", wanted)}
    files = DataSet.open("input", name, settings.get("subset"), settings.get("cache_dir")).files("input")
    return dict.fromkeys(files, Path(name.place))


def _saved(name: DataSetName) -> dict[str, list[str]]:
    import datasets

    return _files_of(datasets.load_from_disk(name.place, keep_in_memory=False))


def _files_of(loaded: Any) -> dict[str, list[str]]:
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {str(split): [file["filename"] for file in part.cache_files] for split, part in splits.items()}


def _converted(name: DataSetName, subset: str | None, cache_dir: CacheDir) -> dict[str, list[str]]:
    """Each version has a folder of its own. With no network, the package would take whichever it has made last."""
    root = cache_folder(cache_dir)
    family = root / "datasets" / _digest([name.place, name.files, subset])
    folder = family / _digest(name.revision or _version_of(name.place, root))
    if listed := _listed(folder):
        return listed
    import datasets

    root.mkdir(0o700, parents=True, exist_ok=True)
    with exclusively(folder):
        if listed := _listed(folder):  # another rank has made it while this one waited
            return listed
        log.info("preparing %s in %s", name, folder, extra={"this_rank_only": True})
        for stale in [folder] if name.is_on_hub else family.glob("[!.]*"):
            shutil.rmtree(stale, ignore_errors=True)
        folder.mkdir(0o700)  # it holds a copy of the data, which may be private
        options = {"revision": name.revision, "data_files": name.files, "cache_dir": str(folder)}
        listed = _files_of(datasets.load_dataset(name.place, subset, keep_in_memory=False, **options))
        if not name.is_on_hub and name.files is None:
            _refuse_unread_files(datasets.load_dataset_builder(name.place, subset, **options))
        write_json(folder / _LISTING, {split: [os.path.relpath(f, folder) for f in listed[split]] for split in listed})
    return listed


def _refuse_unread_files(builder: Any) -> None:
    """Beside a file that is called after a split, the package reads none that is not."""
    if len(builder.builder_configs) > 1:  # the others may be of another subset
        return
    used = {Path(file) for files in (builder.config.data_files or {}).values() for file in files}
    kinds = {(file.parent, file.suffix) for file in used}
    unread = sorted(file.name for parent, suffix in kinds for file in parent.glob(f"[!.]*{suffix}") if file not in used)
    unread = [file for file in unread if not file.startswith(("dataset_info", "metadata."))]
    if unread:
        raise UserError(f"{some(unread, 3)} would be in no split. Move that away, or name the files to read.")


def _listed(folder: Path) -> dict[str, list[str]]:
    listed = {split: [str(folder / file) for file in files] for split, files in read_json(folder / _LISTING).items()}
    return listed if all(os.path.exists(file) for files in listed.values() for file in files) else {}


def _version_of(place: str, cache: Path) -> str:
    """Runs and caches may lie within the data set's folder, and are no part of it."""
    paths = []
    for folder, subfolders, names in os.walk(place):
        is_ours = "config.yaml" in names or Path(folder) == cache.absolute()
        subfolders[:] = [] if is_ours else sorted(each for each in subfolders if each[0] != ".")
        paths += [] if is_ours else [os.path.join(folder, each) for each in sorted(names)]
    return digest_of_stamps(paths)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]

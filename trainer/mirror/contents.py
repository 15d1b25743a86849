"""Which of a run's files a mirror holds, and what a checkpoint's file says of itself. This needs no torch."""

import os
import pickletools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trainer.storage.files import PARTIAL
from trainer.storage.model_files import KEPT
from trainer.storage.run_folder import RunFolder

CONFIG = "config.yaml"
SUMMARY = "summary.json"
LAST = "checkpoints/last.pt"
# What the user has put into the folder, such as data or predictions, is not ours to send anywhere.
_FILES = re.compile(r"metrics\.jsonl|failure\.json|mlflow\.json|wandb\.json|[\w.]+\.pickle")
_FOLDERS = ("logs", "tensorboard", "base", KEPT)
_CHECKPOINT = re.compile(r"checkpoints/(last|best|best-step-\d+)\.pt")
_SHARDS = re.compile(r"shards-\d+-[0-9a-f]+")


class Index(NamedTuple):
    """What a checkpoint's file says of itself."""

    step: int
    shards: str | None  # the name of their folder


def read_index(file: BinaryIO | Path) -> Index:
    """Go through the values of the file's pickle, without running it."""
    with zipfile.ZipFile(file) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        operations = pickletools.genops(archive.read(name))
        values = [
            value for code, value, _ in operations if not code.name.endswith(("PUT", "GET")) and value is not None
        ]
    step = values[values.index("step") + 1]
    is_sharded = values[values.index("format") + 1] == 3
    folders = [value for value in values if isinstance(value, str) and _SHARDS.fullmatch(value)]
    return Index(int(step), folders[-1] if is_sharded else None)


def is_checkpoint(name: str) -> bool:
    return bool(_CHECKPOINT.fullmatch(name))


def is_side_file(name: str) -> bool:
    """Whether this is a log, or a file that the model is built from."""
    first, _, rest = name.partition("/")
    is_ours = first in _FOLDERS if rest else bool(_FILES.fullmatch(name))
    return is_ours and not name.endswith(PARTIAL)


def side_files(folder: RunFolder) -> Iterator[str]:
    yield from filter(is_side_file, os.listdir(folder.path))
    for name in _FOLDERS:
        found = (path.relative_to(folder.path).as_posix() for path in (folder.path / name).rglob("*") if path.is_file())
        yield from filter(is_side_file, found)


def newest_step(folder: RunFolder) -> int:
    return max((int(path.stem[5:]) for path in folder.step_files()), default=0)

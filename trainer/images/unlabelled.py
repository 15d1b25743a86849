"""The images for command=predict: a file, a folder or a pattern, sorted without holding the paths in memory."""

import glob
import itertools
import os
import sqlite3
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import UserError
from trainer.formats.litter import is_litter
from trainer.formats.media import File
from trainer.images.decoder import has_image_content, has_image_extension, read_for_evaluation
from trainer.images.index import walk
from trainer.images.pixels import Normalizer

_EXAMPLES = 5


class Listing:
    """The paths of the images that `input=` names, in order and each once."""

    def __init__(self, wanted: str) -> None:
        self.skipped = 0
        self.skipped_examples: list[str] = []
        # An unnamed SQLite database is a temporary file, which sorts more paths than memory would hold.
        self._paths = sqlite3.connect("")
        self._paths.execute("CREATE TABLE paths (path BLOB PRIMARY KEY) WITHOUT ROWID")
        found = ((os.fsencode(path),) for path in self._find(os.path.expanduser(wanted)))
        try:
            self._paths.executemany("INSERT OR IGNORE INTO paths VALUES (?)", found)
        except OSError as error:
            raise UserError(f"cannot list {error.filename}: {error.strerror}. Check input.") from None
        (self.count,) = self._paths.execute("SELECT count(*) FROM paths").fetchone()
        if not self.count:
            problem = "holds no images" if os.path.isdir(wanted) or self.skipped else "matches no file"
            raise UserError(
                f"input={wanted} {problem}. Name an image, a folder or a pattern such as 'photos/**/*.jpg'."
            )

    def batches(self, size: int) -> Iterator[np.ndarray]:
        rows = self._paths.execute("SELECT path FROM paths ORDER BY path")
        while batch := [os.fsdecode(path) for (path,) in itertools.islice(rows, size)]:
            yield np.array(batch, dtype=object)

    def _find(self, wanted: str) -> Iterator[str]:
        if os.path.isfile(wanted):
            yield wanted
            return
        for path in [wanted] if os.path.isdir(wanted) else glob.iglob(wanted, recursive=True):
            if os.path.isdir(path):
                yield from walk(path, set(), self._skip, os.scandir)
            elif not is_litter(os.path.basename(path)) and (has_image_extension(path) or has_image_content(path)):
                yield path
            else:
                self._skip(path)

    def _skip(self, path: str) -> None:
        self.skipped += 1
        self.skipped_examples = [*self.skipped_examples, path][:_EXAMPLES]


class UnlabelledImages:
    """A dataset whose indices are the paths of the images."""

    def __init__(self, preprocessing: Mapping[str, Any]) -> None:
        self._preprocessing = {"interpolation": "bilinear", "resize": preprocessing["size"], **preprocessing}
        self.finish_on_device = Normalizer(preprocessing)

    def __getitem__(self, path: File) -> tuple[Tensor, int]:
        return torch.tensor(read_for_evaluation(path, self._preprocessing)), 0

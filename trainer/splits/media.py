"""Reads the images or clips of a table's rows once, as it is indexed, so that a bad one is found before training."""

import functools
import hashlib
import io
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from trainer.formats.media import File, FileBytes
from trainer.protocols import UnreadableSample
from trainer.splits.records import Record
from trainer.storage.arrays import ArrayWriter, MappedArrays, digest_of_stamps

# Returns an image's width and height, or a clip's frames and their rate. It raises UnreadableSample for a bad file.
Measure = Callable[[File], tuple[int, int]]
_ROWS_AT_ONCE = 64
_MOST_THREADS = 16


class _Finding(NamedTuple):
    digest: str = ""
    size: tuple[int, int] = (0, 0)
    problem: str | None = None


def with_media(records: Iterable[Record], measure: Measure, writer: ArrayWriter) -> Iterator[Record]:
    """Store each record's files, or their paths. A record is then known by their contents too."""
    numbers = itertools.count()
    remaining = iter(records)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        while batch := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
            files = [file for record in batch for file in record.files]
            if not files:
                yield from batch
                continue
            with warnings.catch_warnings():  # the decoders change the filters, and threads would not restore them
                findings = list(pool.map(functools.partial(_inspect, measure), files))
            _store(files, findings, writer)
            found = zip(findings, numbers, strict=False)
            for record in batch:
                yield _settled(record, list(itertools.islice(found, len(record.files))))


def _inspect(measure: Measure, file: File) -> _Finding:
    if isinstance(file, str) and not os.path.isfile(file):
        return _Finding(problem=f"{file} is not a file")
    digest = hashlib.blake2b(digest_size=12)
    try:
        size = measure(file)
        with io.BytesIO(file.content) if isinstance(file, FileBytes) else open(file, "rb") as opened:
            while block := opened.read(1 << 20):
                digest.update(block)
    except (UnreadableSample, OSError) as error:
        return _Finding(problem=str(error))
    return _Finding(digest.hexdigest(), size)


def _store(files: list[File], findings: list[_Finding], writer: ArrayWriter) -> None:
    writer.add_bytes("media", [file.content if isinstance(file, FileBytes) else b"" for file in files])
    writer.add_texts("media paths", [file if isinstance(file, str) else "" for file in files])
    writer.add("media sizes", [finding.size for finding in findings], np.int64)
    paths = [file for file in files if isinstance(file, str)]
    writer.facts["media stamps"] = digest_of_stamps(paths, writer.facts.get("media stamps", ""))


def _settled(record: Record, found: list[tuple[_Finding, int]]) -> Record:
    if not found:
        return record
    digests = [finding.digest for finding, _ in found]
    return record._replace(
        files=(),
        media=[number for _, number in found],
        identity=[*record.identity, *digests],
        content=record.content and [record.content, digests],
        questions=None if record.questions is None else [digests, *record.questions],
        lacks=record.lacks or next((finding.problem for finding, _ in found if finding.problem), None),
    )


def has_same_media(arrays: MappedArrays) -> bool:
    """Whether the files that an index names are still as they were, also those that were missing."""
    if "media paths" not in arrays:
        return True
    paths = arrays.ragged("media paths")
    named = filter(None, map(paths.text, range(len(paths.ends))))
    return digest_of_stamps(named) == arrays.facts["media stamps"]

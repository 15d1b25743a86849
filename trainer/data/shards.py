"""data=shards: WebDataset tar files, indexed once by offset."""

import functools
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.config.schema import require, require_int
from trainer.data.image.decoder import has_picture_extension
from trainer.data.patterns import find_files
from trainer.data.records.index import Columns, Record, Records
from trainer.data.records.samples import Chosen, Samples
from trainer.data.records.source import LabelledSource, are_whole_numbers, names_in
from trainer.data.records.tar_file import TarSample, read_sample, scan_tar
from trainer.errors import UserError, some
from trainer.protocols import DataInfo, UnreadableSample

_MOST_NUMBERED = 100_000


@dataclass(kw_only=True)
class Shards(LabelledSource):
    """`input` and `target` name extensions, or fields of a JSON member as in json:label."""

    interleave: int = 32
    transform: Callable[[dict[str, Any]], Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_int("data.interleave", self.interleave, 1)
        require(self.transform is None or callable(self.transform), "data.transform", self.transform, "a function")

    @functools.cached_property
    def _inputs(self) -> tuple[str, ...]:
        """Unless they are named: the first sample's picture, array or text."""
        if self.input is not None or self.transform:
            return names_in(self.input)
        split = self.first_split()
        path = find_files(f"data.{split}", getattr(self, split))[0]
        found = next(scan_tar(path, ()), TarSample("", 0)).members
        for usual in (_is_picture, "npy".__eq__, "txt".__eq__):
            if name := next(filter(usual, found), None):
                return (name,)
        raise UserError(
            f"the first sample of {path} has no picture, npy or txt, but {some(found) or 'nothing'}. Name an extension "
            "in data.input, and keep each sample's files together (tar --sort=name)."
        )

    @property
    def has_pictures(self) -> bool:
        return not self.transform and _is_picture(self._inputs[0])

    @property
    def _has_arrays(self) -> bool:
        return not self.transform and self._inputs[0].lower().endswith("npy")

    def columns(self) -> Columns:
        texts = () if self.transform or self.has_pictures or self._has_arrays else self._inputs
        usual = () if self.transform or self.target_kind == "text" else ("cls",)
        return Columns(texts, names_in(self.target) or usual, self.target_kind, self.label_separator)

    def in_order(self, labels: list[str]) -> list[str]:
        """By WebDataset's custom a class's number is its output's, whichever classes these shards happen to have."""
        if are_whole_numbers(labels) and (count := max(map(int, labels)) + 1) <= _MOST_NUMBERED:
            return list(map(str, range(count)))
        return super().in_order(labels)

    def scan_options(self) -> Any:
        return self._inputs, bool(self.transform)

    def scan(self, files: list[Path], columns: Columns) -> Iterator[Record]:
        wanted = {_extension(name) for name in (*columns.texts, *columns.targets)}
        for number, path in enumerate(files):
            for sample in scan_tar(path, wanted):
                name = f"{path.name}, {sample.key}"
                absent = [part for part in (*self._inputs, *columns.targets) if self._member(sample, part) is None]
                texts, targets = (
                    [_cell(sample, part, name) for part in parts] for parts in (columns.texts, columns.targets)
                )
                identity = texts or [name, str(sample.stop - sample.start)]
                lacks = f"it has no {absent[0]}, only {some(sample.members)}" if absent else None
                yield Record(name, (number, sample.start, sample.stop), texts, targets, identity, lacks)

    def _member(self, sample: TarSample, name: str) -> str | None:
        """Where no input is named, pictures may be of several formats."""
        if _extension(name) in sample.members:
            return _extension(name)
        return next(filter(_is_picture, sample.members), None) if self.input is None and _is_picture(name) else None

    def sample_name(self, records: Records, row: int) -> str:
        return self._read(records, row)[0]

    def _read(self, records: Records, row: int) -> tuple[str, TarSample]:
        path, start, stop = records.place(row)
        sample = read_sample(path, start, stop)
        return f"{path.name}, {sample.key}", sample

    def locate_picture(self, records: Records, row: int) -> tuple[str, bytes | None]:
        name, sample = self._read(records, row)
        return name, sample.members[str(self._member(sample, self._inputs[0]))]

    def samples(self, chosen: Chosen, split: str, info: DataInfo) -> Any:
        chosen.interleave = None if chosen.records.columns.texts else self.interleave  # texts are read from the cache
        if self.transform or self._has_arrays:
            return Samples(chosen, self._transformed if self.transform else self._array)
        return super().samples(chosen, split, info)

    def _transformed(self, chosen: Chosen, row: int) -> Any:
        assert self.transform
        sample = self._read(chosen.records, row)[1]
        made = self.transform({"__key__": sample.key, **sample.members})
        return (made, chosen.target(row)) if chosen.records.columns.targets else made

    def _array(self, chosen: Chosen, row: int) -> tuple[torch.Tensor, Any]:
        name, content = self.locate_picture(chosen.records, row)
        try:
            values = torch.from_numpy(np.load(io.BytesIO(content or b"")))
        except (ValueError, EOFError, TypeError) as error:
            raise UnreadableSample(f"{name}: it is no array of numbers ({error})") from None
        return values.float() if values.is_floating_point() else values, chosen.target(row)


def _extension(name: str) -> str:
    return name.partition(":")[0].lower().lstrip(".")


def _is_picture(name: str) -> bool:
    return has_picture_extension(f".{name}")


def _cell(sample: TarSample, part: str, name: str) -> str | None:
    content, field = sample.members.get(_extension(part)), part.partition(":")[2]
    try:
        if content is None or not field:
            return None if content is None else content.decode("utf-8-sig")
        value = json.loads(content, parse_float=str).get(field)
    except (ValueError, AttributeError):
        kind = "a JSON object" if field else "UTF-8 text"
        raise UserError(
            f"{name}: its {_extension(part)} is not {kind}. For other content, give a data.transform."
        ) from None
    return value if value is None or isinstance(value, str) else json.dumps(value)

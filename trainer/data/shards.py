"""data=shards: WebDataset tar files. They are indexed once, so any sample can be read directly."""

import functools
import io
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.config.patterns import find_files
from trainer.config.schema import require, require_int
from trainer.data.record_source import RecordSource
from trainer.errors import UserError, some
from trainer.formats.cells import Nested, Notes, as_cell, names_in
from trainer.formats.media import FileBytes
from trainer.formats.tar import TarSample, read_sample, scan_tar
from trainer.images.cache import ImageFiles
from trainer.images.decoder import has_image_extension
from trainer.images.file_samples import FileSamples
from trainer.images.settings import ImageKeys, ImageSettings, describe_images
from trainer.interfaces.data_info import are_whole_numbers
from trainer.interfaces.data_inputs import Row, SampleInputs
from trainer.protocols import DataInfo, UnreadableSample
from trainer.splits.records import Columns, Record, Records
from trainer.splits.selection import Samples, Selection
from trainer.text.collation import PadCollator
from trainer.text.tokenizer import Tokenizing

_MOST_NUMBERED = 100_000


@dataclass(kw_only=True)
class Shards(RecordSource, ImageKeys):
    """The source of data=shards. `input` and `target` name extensions, or fields of a JSON member as in json:label."""

    interleave: int = 32
    transform: Callable[[dict[str, Any]], Any] | None = None

    def __post_init__(self) -> None:
        self._images = ImageSettings(self)
        super().__post_init__()
        require_int("data.interleave", self.interleave, 1)
        require(self.transform is None or callable(self.transform), "data.transform", self.transform, "a function")

    @functools.cached_property
    def _inputs(self) -> tuple[str, ...]:
        """The input's extensions. The default is that of the first sample's image, array or text."""
        if self.input is not None or self.transform:
            return names_in(self.input)
        split = self.first_split()
        files = find_files(f"data.{split}", getattr(self, split))
        firsts = ((path, sample.members) for path in files for sample in scan_tar(path, ()))
        path, found = next(firsts, (files[0], {}))
        for usual in (_is_image, "npy".__eq__, "txt".__eq__):
            if name := next(filter(usual, found), None):
                return (name,)
        raise UserError(
            f"the first sample of {path} has {some(found) or 'no files'}, and no image, npy or txt. Name an extension "
            "in data.input, and keep each sample's files together (tar --sort=name)."
        )

    @property
    def has_images(self) -> bool:
        return not self.transform and _is_image(self._inputs[0])

    @property
    def _has_arrays(self) -> bool:
        return not self.transform and self._inputs[0].lower().endswith("npy")

    def columns(self) -> Columns:
        texts = () if self.transform or self.has_images or self._has_arrays else self._inputs
        usual = () if self.transform or self.target_kind == "text" else ("cls",)
        return Columns(
            texts=texts,
            targets=names_in(self.target) or usual,
            kind=self.target_kind,
            separator=self.label_separator,
            skips_unlabelled=self.skip_unlabelled,
        )

    def in_order(self, labels: list[str]) -> list[str]:
        """As is usual with WebDataset, class n is the model's output n, even if these shards lack some classes."""
        if are_whole_numbers(labels) and (count := max(map(int, labels)) + 1) <= _MOST_NUMBERED:
            return list(map(str, range(count)))
        return super().in_order(labels)

    def scan_options(self) -> Any:
        return self._inputs, bool(self.transform)

    def scan(self, files: list[Path], columns: Columns, notes: Notes) -> Iterator[Record]:
        wanted = {_extension(name) for name in (*columns.texts, *columns.targets)}
        for number, path in enumerate(files):
            for sample in scan_tar(path, wanted):
                name = f"{path.name}, {sample.key}"
                absent = [part for part in (*self._inputs, *columns.targets) if self._member(sample, part) is None]
                texts = [_cell(sample, part, name) for part in columns.texts]
                targets = [_cell(sample, part, name) for part in columns.targets]
                identity = texts or [name, str(sample.stop - sample.start)]
                lacks = f"it has no {absent[0]}, only {some(sample.members)}" if absent else None
                yield Record(
                    name,
                    (number, sample.start, sample.stop),
                    texts=texts,
                    targets=targets,
                    identity=identity,
                    lacks=lacks,
                )

    def _member(self, sample: TarSample, name: str) -> str | None:
        """Return the extension under which the sample has `name`. With no data.input, any image format will do."""
        if _extension(name) in sample.members:
            return _extension(name)
        return next(filter(_is_image, sample.members), None) if self.input is None and _is_image(name) else None

    def sample_name(self, records: Records, row: int) -> str:
        return self._read(records, row)[0]

    def _read(self, records: Records, row: int) -> tuple[str, TarSample]:
        path, start, stop = records.place(row)
        sample = read_sample(path, start, stop)
        return f"{path.name}, {sample.key}", sample

    def _input_file(self, records: Records, row: int) -> FileBytes:
        name, sample = self._read(records, row)
        return FileBytes(name, sample.members[str(self._member(sample, self._inputs[0]))] or b"")

    def _whole(self, records: Records, row: int) -> FileBytes:
        name, sample = self._read(records, row)
        return FileBytes(name, b"".join(content or b"" for content in sample.members.values()))

    def _image_files(self, records: Records) -> ImageFiles:
        origin = str(records.files[0]), records.files, records.columns, self.input
        return ImageFiles(origin, len(records), functools.partial(self._input_file, records), lambda: records.version)

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        info = super().describe(preferred)
        if not self.has_images:
            return info
        return describe_images(info.classes, self._images.preprocessing(preferred))

    def samples(self, records: Records, selection: Selection, split: str, info: DataInfo) -> Any:
        selection.interleave = None if records.columns.texts else self.interleave  # texts are read from the index
        if self.transform or self._has_arrays:
            read = self._transformed if self.transform else self._array
            return _ReadSamples(selection, functools.partial(read, records), functools.partial(self._whole, records))
        if self.has_images:
            return self._images.open(self._image_files(records), selection, split, info)
        return super().samples(records, selection, split, info)

    def unlabelled(self, wanted: str, info: DataInfo) -> SampleInputs:
        """Open every sample of these shards for command=predict."""
        self.train = self.test = None
        self.val = wanted
        columns = replace(self.columns(), targets=())
        records = self.index(find_files("input", wanted), columns)
        if skipped := records.arrays.facts["reasons"]:
            raise UserError(f"{skipped[0]}. Give each sample its input, or name another in data.input.")
        if not len(records):
            raise UserError(f"input={wanted} has no samples. Check the file.")
        rows = np.arange(len(records))
        name = functools.partial(self.sample_name, records)
        if columns.texts:
            texts = _UnlabelledTexts(Selection(rows, None, name), records, Tokenizing.of(info, self.max_length))
            return SampleInputs(texts, texts.columns)
        targets = np.zeros(len(rows), np.int64) if self.has_images else None
        self.cache = False
        samples = self.samples(records, Selection(rows, targets, name), "input", info)
        return SampleInputs(samples, lambda index: {"sample": samples.sample_name(index)})

    def _transformed(self, records: Records, row: int) -> Any:
        assert self.transform
        sample = self._read(records, row)[1]
        return self.transform({"__key__": sample.key, **sample.members})

    def _array(self, records: Records, row: int) -> torch.Tensor:
        file = self._input_file(records, row)
        try:
            array = np.load(io.BytesIO(file.content))
            values = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
        except (ValueError, EOFError, TypeError) as error:
            raise UnreadableSample(f"{file}: it is not an array of numbers ({error})") from None
        return values.float() if values.is_floating_point() else values


class _ReadSamples(FileSamples):
    """A sample is what `read` returns for its row, paired with its target if there is one."""

    def __init__(self, selection: Selection, read: Callable[[int], Any], locate: Callable[[int], FileBytes]) -> None:
        super().__init__(selection, locate)
        self._read = read

    def __getitem__(self, index: int) -> Any:
        made = self._read(self.row(index))
        return made if self.selection.targets is None else (made, self.target(index))


class _UnlabelledTexts(Samples):
    """The texts of shards, for command=predict."""

    def __init__(self, selection: Selection, records: Records, tokenizing: Tokenizing) -> None:
        super().__init__(selection)
        self._records = records
        self._tokenizing = tokenizing
        self.collate_samples = PadCollator(tokenizing.tokenizer)

    def columns(self, index: int) -> Row:
        row: Row = {"sample": self.sample_name(index)}
        if self._tokenizing.is_cut(*self._records.texts(index)):
            row["truncated"] = True
        return row

    def __getitem__(self, index: int) -> Any:
        return self._tokenizing.one_for_classifier(self._records.texts(index))


def _extension(name: str) -> str:
    return name.partition(":")[0].lower().lstrip(".")


def _is_image(name: str) -> bool:
    return has_image_extension(f".{name}")


def _cell(sample: TarSample, part: str, name: str) -> str | None:
    content = sample.members.get(_extension(part))
    field = part.partition(":")[2]
    try:
        if content is None or not field:
            return None if content is None else content.decode("utf-8-sig")
        value = json.loads(content, parse_float=str).get(field)
    except (ValueError, AttributeError):
        kind = "a JSON object" if field else "UTF-8 text"
        raise UserError(
            f"{name}: its {_extension(part)} is not {kind}. For other content, give a data.transform."
        ) from None
    cell = as_cell(value)
    if isinstance(cell, Nested):
        return Nested(json.dumps(value))  # with its blanks, by which held-out samples are remembered
    return cell

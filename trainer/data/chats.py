"""data=chats: conversations, texts, preference pairs or prompts, from files, datasets or streams."""

import datetime
import functools
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.schema import PAIR_KINDS, SPLITS, require
from trainer.data.record_source import TableSource
from trainer.errors import UserError, some
from trainer.formats.cells import Dialect, Notes, names_in
from trainer.formats.media import File
from trainer.formats.nulls import shape_of_feature, without_filling, without_nulls
from trainer.formats.table import is_table, read_rows
from trainer.interfaces.data_inputs import BadSample
from trainer.interfaces.source import USUAL_CHAT_LENGTH, SourceTraits, require_switches
from trainer.protocols import DataInfo, Purpose
from trainer.splits.limits import is_too_many, refuse_many_skipped
from trainer.splits.media import with_media
from trainer.splits.records import Columns, Record, Records, row_name, write_records
from trainer.splits.selection import Selection
from trainer.splits.streams import as_stream
from trainer.storage.arrays import ArrayWriter, MappedArrays, private_arrays
from trainer.storage.files import open_text
from trainer.text.chat.encoding import LEFT_OUT, Encoder, describe_counts
from trainer.text.chat.images import images_in_columns, with_images
from trainer.text.chat.layouts import (
    KNOWN_COLUMNS,
    OR_IGNORE,
    Example,
    Row,
    is_conversation,
    lack_of,
    margin_of,
    questions_of,
    read_example,
    use_extras,
)
from trainer.text.chat.messages import truth_of
from trainer.text.chat.prompts import read_prompt
from trainer.text.chat.tokenized import ChatSamples, ChatStream, write_samples
from trainer.text.chat.vision import Vision
from trainer.text.tokenizer import Tokenizing

log = logging.getLogger(__name__)

USUAL_LENGTH = USUAL_CHAT_LENGTH


@dataclass(kw_only=True)
class Chats(TableSource):
    """The source of data=chats. It indexes each row as an example in JSON, and tokenises it for the model later."""

    train_on: str = "assistant"
    chat_template: str | None = None
    packing: bool = True
    ignore_extras: bool = False

    traits = SourceTraits(usual_length=USUAL_LENGTH, gives_chats=True)

    def __post_init__(self) -> None:
        self._kind = self.target_kind
        self._wants_pairs = self._kind in PAIR_KINDS
        self._keeps_cells = False
        self._inputs = names_in(self.input)
        # The base class sees a table with one column of text, the example.
        self.target_kind = "text"
        self.input = None
        super().__post_init__()
        choices = ("assistant", "last") if self._wants_pairs else ("assistant", "last", "all")
        require(self.train_on in choices, "data.train_on", self.train_on, f"one of {', '.join(choices)}")
        require_switches(packing=self.packing, ignore_extras=self.ignore_extras)
        require(not (self._wants_pairs and self.target), "data.target", self.target, "null for preference pairs")
        is_usual = self._kind not in ("prompt", "ranking") or self.train_on == "assistant"
        require(is_usual, "data.train_on", self.train_on, "left as it is, since this task scores no given tokens")
        self._date = datetime.date.today().isoformat()
        self._is_dated = False  # whether the template writes the date into the text
        self._keeps_template = False

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        super().recall(record, purpose)
        if purpose != "start":
            self._date = record.get("date", self._date)
            self._keeps_template = True

    def remember(self) -> dict[str, Any] | None:
        return {**(super().remember() or {}), **({"date": self._date} if self._is_dated else {})}

    def keep_questions(self) -> None:
        self._keeps_cells = True

    def columns(self) -> Columns:
        return Columns(("example", "cells") if self._keeps_cells else ("example",), (), "text", "")

    def scan_options(self) -> Any:
        return *super().scan_options(), self._inputs, self.target, self._kind, self.train_on, self.ignore_extras

    def _example_with_images(self, row: Row, folder: Path) -> tuple[Example, list[File]]:
        looks_further = not (self.ignore_extras or self._keeps_cells or self._kind == "ranking")
        given = images_in_columns(row, looks_further, [*self._inputs, *names_in(self.target)])
        example, files = with_images(self._example(row), given, folder)
        if files and (self._keeps_cells or self._kind == "ranking"):
            raise BadSample("it has an image. Only experiment=sft and dpo take images, and only without task.rewards.")
        return example, files

    def _example(self, row: Row) -> Example:
        target = next(iter(names_in(self.target)), None)
        if self._kind == "prompt":  # its other columns are for the rewards
            return read_prompt(row, self._inputs, target)
        example = read_example(row, self._inputs, target, self._wants_pairs)
        if self._kind == "ranking":
            example["margin"] = margin_of(row)
        if not self.ignore_extras:
            use_extras(row, example, has_named_columns=bool(self._inputs or self.target))
        return example

    def _example_in(self, dataset: Any, cells: Any) -> tuple[Example, str | None]:
        row = _row_of(dataset, cells)
        example, files = self._example_with_images(row, Path())
        if files:
            raise BadSample("it has an image, whose tokens are counted before training. Give a dataset, not a stream.")
        return example, _as_json(row) if self._keeps_cells else None

    def scan(self, files: list[Path], columns: Columns, notes: Notes) -> Iterator[Record]:
        for number, path in enumerate(files):
            if not is_table(path):
                raise UserError(
                    f"{path} is not a JSON, Parquet, Arrow or CSV file. For plain text, use experiment=causal_lm."
                )
            wanted = [("data.input", name) for name in self._inputs]
            likely = () if wanted else KNOWN_COLUMNS
            rows = read_rows(path, wanted, Dialect(self.quote, self.separator, likely), notes, whole=True)
            yield from self._records(path, number, ((row, json.loads(whole)) for row, *_, whole in rows), notes)

    def _records(
        self, path: Path, file: int, rows: Iterable[Any], notes: Notes, dataset: Any = None
    ) -> Iterator[Record]:
        unread: dict[str, None] = {}
        verdicts: set[int | None] = set()
        for number, cells in rows:
            try:
                row = _row_of(dataset, cells)
                example, files = self._example_with_images(row, self.folder_of(path))
                text = json.dumps(example)
                texts = [text, _as_json(row)] if self._keeps_cells else [text]
            except (BadSample, TypeError) as error:
                raise UserError(f"{row_name(path, number)}: {error}") from None
            unread.update(dict.fromkeys(row.unread()))
            if "label" in row.unread() and self._kind != "prompt":
                verdicts.add(truth_of(row.cells["label"]))
            place = file, number, is_conversation(example)  # a table has no use for the third number
            lack = lack_of(example, self.train_on)
            yield Record(
                row_name(path, number),
                place,
                texts=texts,
                targets=[],
                identity=[text],
                lacks=lack,
                questions=questions_of(example),
                content=example,
                files=files,
            )
        if verdicts == {0, 1} and not self.ignore_extras:
            raise UserError(
                f"the label of {path.name} is 0 or 1, as if some answers were not to be learned. Keep only the rows to "
                f"learn from, {OR_IGNORE}"
            )
        if unread:
            use = "are only given to the rewards" if self._keeps_cells else "are not used"
            notes.remarks.append(f"these columns of {path.name} {use}: {some(unread, 8)}")

    def read_records(self, split: str) -> Records:
        dataset = getattr(self, split)
        path = Path(f"data.{split}")
        if _names_files(dataset):
            return super().read_records(split)
        if not hasattr(dataset, "__len__"):
            raise UserError(f"{path} is a {type(dataset).__name__}. Give it a file, a dataset or a stream.")

        def write(writer: ArrayWriter) -> None:
            notes = Notes()
            rows = ((index + 1, dataset[index]) for index in range(len(dataset)))
            records = with_media(self._records(path, 0, rows, notes, dataset=dataset), self.measure, writer)
            write_records(records, self.columns(), writer, notes)

        return Records([path], self.columns(), private_arrays(write), None)

    def _stream(self, split: str) -> Any:
        rows = getattr(self, split)
        return None if rows is None or _names_files(rows) else as_stream(split, rows, None)

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        preprocessing: dict[str, Any] = self._template(preferred)
        if self._has_images(preferred):
            preprocessing["images"] = True
        return DataInfo(classes=["reward"] if self._kind == "ranking" else None, preprocessing=preprocessing)

    def _has_images(self, preferred: Mapping[str, Any]) -> bool:
        if self._keeps_template and preferred.get("images"):
            return True
        indexed = [split for split in SPLITS if self.is_given(split) and self._stream(split) is None]
        return any(self.records(split).has_media for split in indexed)

    def _template(self, preferred: Mapping[str, Any]) -> dict[str, str]:
        """If the data has conversations, `chat_template` holds the user's template, or is empty for the model's."""
        has_data = any(map(self.is_given, SPLITS))
        is_indexed = has_data and self._stream(self.first_split()) is None
        if is_indexed and not self.records(self.first_split()).arrays["places"][2::3].any():
            return self._without_conversations()
        if self._keeps_template and "chat_template" in preferred:
            return {"chat_template": preferred["chat_template"]}
        return {"chat_template": self._template_text()}

    def _without_conversations(self) -> dict[str, str]:
        if self.chat_template:
            raise UserError("data.chat_template has no effect, since the data has no conversations. Leave it out.")
        remedy = "To make questions and answers of two columns, name them in data.input and data.target."
        if self._kind == "prompt":
            remedy = "To make each prompt a user's message, set data.input=prompt."
        log.info("the data has no conversations, so no chat template is applied. %s", remedy)
        return {}

    def _template_text(self) -> str:
        if self.chat_template is None:
            return ""
        try:
            with open_text(Path(str(self.chat_template))) as file:
                return file.read().replace("\r\n", "\n")
        except (OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8")
            raise UserError(f"cannot read data.chat_template={self.chat_template}: {cause}. Name a file.") from None

    def _encoder(self, info: DataInfo) -> Encoder:
        if info.tokenizer is None:
            raise UserError(
                "data=chats needs a model with a tokenizer. Choose model=transformers, or set model.tokenizer."
            )
        template = info.preprocessing.get("chat_template")
        if template and template != info.tokenizer.chat_template:
            raise UserError("data.chat_template needs model=transformers. Set the tokenizer's chat_template instead.")
        self._is_dated = "strftime_now" in str(info.tokenizer.chat_template)
        tokenizing = Tokenizing.of(info, self.max_length, usual=USUAL_LENGTH)
        if "images" in info.preprocessing and info.processor is None:
            raise UserError("the data has images, and the model has no processor. Set model.processor to its own.")
        vision = Vision(info.processor) if "images" in info.preprocessing else None
        return Encoder(tokenizing, self.train_on, self._date if self._is_dated else None, vision=vision)

    def open(self, split: str, info: DataInfo) -> Any:
        if split == "train" and self.train is None:
            raise UserError("data.train has no value. Give it one: data.train=FILE")
        if self._holdout.divides("val") and self._stream("train") is not None:
            log.info("nothing can be held out of a stream, so the run validates only if you name a data.val")
            self._holdout.lacks_val = False
        if (stream := self._stream(split)) is not None:
            read = functools.partial(self._example_in, getattr(self, split))
            return ChatStream(
                f"data.{split}", stream, read=read, encoder=self._encoder(info), max_skipped=self.max_skipped
            )
        return super().open(split, info)

    def open_dataset(self, dataset: Any, info: DataInfo) -> Any:
        self.val = dataset
        return self.open("val", info)

    def sample_name(self, records: Records, row: int) -> str:
        return row_name(*records.place(row)[:2])

    def cells(self, records: Records, row: int) -> dict[str, Any]:
        example = json.loads(records.texts(row)[0])
        if "messages" in example:
            return {"messages": example["messages"]}
        return {name: part.get("messages", part) if isinstance(part, dict) else part for name, part in example.items()}

    def samples(self, records: Records, selection: Selection, split: str, info: DataInfo) -> Any:
        encoder = self._encoder(info)
        tokens = self._tokens(records, encoder)
        limit = encoder.tokenizing.max_length
        is_much_lost = is_too_many(sum(tokens.facts["counts"].values()), len(records), self.max_skipped)
        if is_much_lost and self.max_length is None and info.tokenizer.model_max_length > limit:
            longest = replace(encoder.tokenizing, max_length=info.tokenizer.model_max_length)
            tokens = self._tokens(records, Encoder(longest, self.train_on, encoder.date, limit, encoder.vision))
            limit = longest.max_length
        samples = ChatSamples(selection, records, tokens, encoder) if "rows" in tokens else None
        if split == "train" or not self._holdout.divides(split):
            if not samples:
                raise UserError(f"no sample of data.{split} fits in {limit} tokens. Raise data.max_length.")
            self._review_losses(split, records, tokens.facts["counts"], limit)
        return samples or None

    def _tokens(self, records: Records, encoder: Encoder) -> MappedArrays:
        write = functools.partial(self._write, records, encoder)
        if records.version is None:
            return private_arrays(write)
        tokenizer = encoder.tokenizing.tokenizer
        version: tuple[Any, ...] = records.version, tokenizer.chat_template, tokenizer.special_tokens_map
        version += encoder.date, encoder.window
        if encoder.vision:
            version += (encoder.vision.processor.to_json_string(),)
        return encoder.tokenizing.cached(self.cache_dir, (records.files, "chats"), version, write)

    def _review_losses(self, split: str, records: Records, counts: dict[str, int], limit: int) -> None:
        skipped = records.arrays.facts["skipped"]
        too_long = counts.get(LEFT_OUT, 0)
        why = f"{too_long} have no whole answer within {limit} tokens, and {skipped} nothing to learn from"
        remedy = "Shorten them or raise data.max_length"
        refuse_many_skipped(
            f"data.{split}",
            count=skipped + too_long,
            total=skipped + len(records),
            share=self.max_skipped,
            why=why,
            remedy=remedy,
        )
        for finding in describe_counts(counts, limit):
            log.warning("of the %d samples in %s, there are %s", len(records), records.files[0].name, finding)

    def _write(self, records: Records, encoder: Encoder, writer: ArrayWriter) -> None:
        most_images = 0
        for row in range(len(records)):
            sizes = records.media_sizes(row)
            most_images = max(most_images, len(sizes))
            try:
                write_samples(row, encoder(json.loads(records.texts(row)[0]), sizes), writer, records.has_media)
            except BadSample as error:
                raise UserError(f"{self.sample_name(records, row)}: {error}") from None
        writer.add("counted", [len(records)], np.int64)  # a cache needs one array, even if every row is left out
        writer.facts["counts"] = dict(encoder.counts)
        if encoder.vision:
            writer.facts["media bytes"] = encoder.vision.most_bytes * most_images * (1 + self._wants_pairs)


def _row_of(dataset: Any, cells: Any) -> Row:
    """The datasets package gives a row nulls that its author never wrote."""
    if hasattr(dataset, "features") and isinstance(cells, Mapping):
        features = dataset.features or {}
        cells = {
            name: without_filling(cell, shape_of_feature(features[name])) if name in features else without_nulls(cell)
            for name, cell in cells.items()
        }
    return Row(cells)


def _as_json(row: Row) -> str:
    try:
        return json.dumps(row.as_given)
    except TypeError as error:
        raise BadSample(f"a reward can be given only numbers, texts, lists and dicts ({error}).") from None


def _names_files(value: Any) -> bool:
    return all(isinstance(item, str | os.PathLike) for item in (value[:1] if isinstance(value, list) else [value]))

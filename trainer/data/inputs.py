"""Reads what `input=` names for command=predict: a prompt, images, texts, a table or shards."""

import copy
import glob
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainer.audio.decoder import EXTENSIONS
from trainer.config.options import targets_of
from trainer.config.schema import Config
from trainer.config.targets import build
from trainer.data.unlabelled import UnlabelledRows
from trainer.errors import UserError, first_line, some
from trainer.formats.data_sets import names_data_set
from trainer.formats.litter import is_litter
from trainer.formats.table import is_table
from trainer.images.unlabelled import Listing, UnlabelledImages
from trainer.interfaces.data_inputs import RawInputs, SampleInputs
from trainer.protocols import DataInfo, UnreadableSample
from trainer.text.questions import QuestionFiles, Questions, names_file

log = logging.getLogger(__name__)


def read_prompt(config: Config) -> str:
    """Return the text that a language model is to continue."""
    if config.input and is_table(Path(config.input)) and os.path.isfile(config.input):
        raise UserError(f"input={config.input} is a table, and this model takes one prompt: input='Some text'.")
    return config.input or ""


def read_questions(config: Config) -> RawInputs:
    """Return the inputs of a task that tokenises them by itself."""
    if not config.input:
        raise UserError("command=predict needs input=: a text, a .txt file with one on each line, or a table.")
    if names_file(str(config.input)):
        return Questions(QuestionFiles(os.path.expanduser(str(config.input)), config.data))
    return Questions([config.input])


def read_clips(config: Config) -> RawInputs:
    """Return the inputs of a speech model: a clip, a folder or a pattern of them, or a table."""
    if config.input and names_file(str(config.input)):
        return read_questions(config)
    return Questions(_files_in(config, "clip", EXTENSIONS), column="path")


class FileInputs:
    """The samples that a task's `read` makes of the files that `input=` names."""

    def __init__(self, config: Config, read: Callable[[str], Any]) -> None:
        self.paths = _files_in(config, "file", ("",))
        self._read = read

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        try:
            return self._read(self.paths[index])
        except OSError as error:  # Pillow's refusal of a file is one too
            raise UnreadableSample(error.strerror or first_line(error)) from None


def _files_in(config: Config, what: str, endings: tuple[str, ...]) -> list[str]:
    if not config.input:
        raise UserError(f"command=predict needs input=: a {what}, a folder or a pattern.")
    wanted = os.path.expanduser(str(config.input))
    if os.path.isfile(wanted):
        return [wanted]
    pattern = os.path.join(glob.escape(wanted), "**") if os.path.isdir(wanted) else wanted
    found = sorted(filter(os.path.isfile, glob.iglob(pattern, recursive=True)))
    files = [path for path in found if path.lower().endswith(endings) and not is_litter(os.path.basename(path))]
    if not files:
        raise UserError(f"input={wanted} matches no {what}. Name one, a folder, or a pattern in quotes.")
    if skipped := sorted(set(found) - set(files)):
        log.warning("skipped %d other files, such as %s", len(skipped), some(skipped))
    return files


def questions_in(dataset: Any) -> RawInputs | None:
    """Return a caller's texts, conversations or rows. Return None for other samples, such as tokens."""
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        return None
    first = dataset[0]
    is_conversation = isinstance(first, list) and all(isinstance(entry, Mapping | str) for entry in first)
    is_row = isinstance(first, Mapping) and "input_ids" not in first
    return Questions(dataset) if isinstance(first, str | os.PathLike) or is_conversation or is_row else None


def read_samples(config: Config, info: DataInfo, are_whole: bool = False) -> SampleInputs:
    """Return the inputs as samples like those of training. With `are_whole`, images are squashed, not cropped."""
    named = Path(config.input or "").expanduser()
    takes_texts = info.tokenizer is not None
    takes_images = {"size", "mean", "std"} <= info.preprocessing.keys()
    if takes_images and are_whole:
        info = copy.copy(info)
        info.preprocessing = {**info.preprocessing, "resize": info.preprocessing["size"], "squash": True, "whole": True}
    if named.suffix.lower() == ".tar":
        return _in_shards(config, info)
    has_rows = is_table(named) or names_data_set(os.path.expanduser(config.input or ""))
    if takes_texts and not (has_rows or named.is_file()):
        raise UserError("command=predict needs input=: a CSV, TSV, JSON Lines or Parquet file with the texts.")
    is_read_as_table = has_rows if takes_images else takes_texts
    if config.input and is_read_as_table:
        rows = UnlabelledRows(os.path.expanduser(config.input), config.data, info)
        return SampleInputs(rows, rows.row)
    if not takes_images:
        raise UserError(
            "this run does not say how a file becomes an input. For images, give the training dataset a "
            "`preprocessing` attribute with size, mean and std; otherwise give the task a `read` method."
        )
    if not config.input:
        raise UserError("command=predict needs input=: an image, a folder or a pattern.")
    listing = Listing(config.input)
    if listing.skipped:
        log.warning("skipped %d hidden or other files, such as %s", listing.skipped, some(listing.skipped_examples))
    return SampleInputs(UnlabelledImages(info.preprocessing), lambda path: {"path": path}, keys=listing)


def _in_shards(config: Config, info: DataInfo) -> SampleInputs:
    """A run on shards reads them as it was trained. Any other takes each sample's image, array or text."""
    target = targets_of("data")["shards"]
    keys = ["max_length", "cache_dir"]
    if config.data["_target_"] == target:
        keys += ["input", "transform"]
    settings = {key: config.data[key] for key in keys if key in config.data}
    shards = build("data", {"_target_": target, "target_kind": "class", **settings})
    return shards.unlabelled(os.path.expanduser(str(config.input)), info)

"""Reads what `input=` names for command=predict: a prompt, images, texts, a table or shards."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.options import targets_of
from trainer.config.schema import Config
from trainer.config.targets import build
from trainer.data.unlabelled import UnlabelledRows
from trainer.errors import UserError, some
from trainer.formats.table import is_table
from trainer.images.unlabelled import Listing, UnlabelledImages
from trainer.interfaces.data_inputs import RawInputs, SampleInputs
from trainer.protocols import DataInfo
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


def questions_in(dataset: Any) -> RawInputs | None:
    """Return a caller's texts, conversations or rows. Return None for other samples, such as tokens."""
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        return None
    first = dataset[0]
    is_conversation = isinstance(first, list) and all(isinstance(entry, Mapping | str) for entry in first)
    is_row = isinstance(first, Mapping) and "input_ids" not in first
    return Questions(dataset) if isinstance(first, str) or is_conversation or is_row else None


def read_samples(config: Config, info: DataInfo) -> SampleInputs:
    """Return the inputs as samples like those that the model was trained on."""
    named = Path(config.input or "").expanduser()
    if named.suffix.lower() == ".tar":
        return _in_shards(config, info)
    takes_texts = info.tokenizer is not None
    takes_images = {"size", "mean", "std"} <= info.preprocessing.keys()
    if takes_texts and not (is_table(named) or named.is_file()):
        raise UserError("command=predict needs input=: a CSV, TSV, JSON Lines or Parquet file with the texts.")
    is_read_as_table = is_table(named) if takes_images else takes_texts
    if config.input and is_read_as_table:
        rows = UnlabelledRows(os.path.expanduser(config.input), config.data, info)
        return SampleInputs(rows, rows.row)
    if not takes_images:
        raise UserError(
            "this run does not say how a file becomes an input. For images, give the training dataset a "
            "`preprocessing` attribute with size, mean and std; otherwise use trainer.predict or command=export."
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

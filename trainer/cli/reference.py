"""The text that explains each key, for --help, and the page of all keys. Run as a module, it prints that page.

A key of the schema has its text in config/schema.py. A key of an option has it in a comment in the option's YAML file,
or in SHARED if it means the same in several options.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trainer.config.options import CONFIG_DIR
from trainer.config.schema import GROUPS, Config

COMMAND = "python -m trainer.cli.reference > docs/reference.md"

SHARED = {
    "model": {
        "pretrained": "start from the published weights, and use their preprocessing",
        "dropout": "the probability with which dropout zeroes a value",
    },
    "data": {
        "val": "the validation data, in the same form as train",
        "test": "the test data, in the same form as train",
        "subset": "the subset of a data set that has several",
        "revision": "the branch, tag or commit of a data set on the hub; null: the newest at the run's start",
        "mix": "if train is several named sets, the share of each, as in {web:3,code:1}; null: by their sizes",
        "val_fraction": "the share of the training data that is held out if there is no validation data",
        "split_seed": "the seed that chooses the held-out samples",
        "validate_on_test": "train on all training images and validate on the test images; there is then no test score",
        "allow_overlap": "accept a val or test split of which more than 5% is in the training data",
        "max_skipped": "the share of a file's rows that may be left out, as those with an empty cell are",
        "separator": "what separates the cells of a CSV file; null: found from the file",
        "quote": "the character that quotes a cell; null: the double quote, and stray ones are refused",
        "target_kind": "what a task of your own is given: class, labels, number or text; null: as the task needs",
        "label_separator": "what separates several labels in one cell",
        "verbatim": "take labels and inputs as they are typed, even where they look like a mistake",
        "skip_unlabelled": "for several labels: skip a row whose cell is empty, instead of reading it as no label",
        "join_rows": "for a language model: join the rows into one text, so that a row sees the one before it",
        "url": "where missing files are downloaded from",
        "workers": "loader processes per rank, for all splits; 0: the rank loads its own data; auto: by its cores",
        "cache_dir": "the folder for indexes, tokens and decoded images; null: ~/.cache/ddp-trainer",
        "cache": "keep the decoded images in cache_dir",
        "decode": "where training images are decoded: auto, cpu or gpu",
        "size": "the side of an image's crop; null: the pretrained model's, or 224",
        "resize": "an image's short side before evaluation's centre crop; null: the model's, or 256",
        "interpolation": "the resizing filter; null: the model's, or bilinear",
        "mean": "each channel's mean; null: the model's, or ImageNet's",
        "std": "each channel's standard deviation; null: the model's, or ImageNet's",
        "crop_scale": "the least and the most of an image's area that a random crop keeps",
        "flip": "mirror the training images at random",
    },
    "task": {
        "input_key": "the input's key in a batch that is a dict; null: found by its name",
        "target_key": "the target's key in such a batch; null: found by its name",
        "aux_weight": "in training, the weight of the loss of a model's auxiliary head",
        "ignore_extras": "leave out the samples' weights and a model's own loss, which are otherwise refused",
        "rewards": "functions, exact_match or reward models that score generated answers at each validation",
        "reward_weights": "a weight for each of the rewards; null: 1 each",
        "max_new_tokens": "the most tokens of an answer that the model samples",
        "sampler": "a function that samples in the trainer's place, as in my.sample",
    },
}

_INTRODUCTION = f"""\
# All keys

<!-- Do not edit this page. It is written by: {COMMAND} -->

This page lists every key with its default. A recipe may set other values, and `--cfg job` prints those that a command
would use. [Configuration](configuration.md) shows how to set keys. `???` means that you must give a value."""


@dataclass
class Option:
    """One YAML file of a group, such as data/table.yaml."""

    description: str  # the comment on the file's first line
    defaults: dict[str, Any]
    comments: dict[str, str]


@functools.cache
def options_of(group: str) -> dict[str, Option]:
    return {path.stem: _read_option(path) for path in sorted((CONFIG_DIR / group).glob("*.yaml"))}


def _read_option(path: Path) -> Option:
    text = path.read_text(encoding="utf-8")
    values = yaml.safe_load(text)
    first_comment = re.match(r"# (.*)", text)
    option = Option(first_comment[1] if first_comment else "", defaults={}, comments={})
    for entry in values.pop("defaults", []):
        if isinstance(entry, str) and entry != "_self_":  # another option of the group, which this one extends
            base = _read_option(path.with_stem(entry))
            option.defaults.update(base.defaults)
            option.comments.update(base.comments)
    option.defaults.update(values)
    option.comments.update(re.findall(r"^(\w+):.*?  # (.*)$", text, re.MULTILINE))
    return option


def texts_of(section: str, target: str | None = None) -> dict[str, str]:
    """Return the text of each key of a section, "" being the top level. `target` tells a group's chosen option."""
    texts = _shared_texts(section)
    if section in GROUPS:
        texts["_target_"] = f"the class or function that builds the {section}"
        for option in options_of(section).values():
            if option.defaults.get("_target_") == target:
                texts.update(option.comments)
    return texts


def _shared_texts(section: str) -> dict[str, str]:
    """Return the texts of a section that hold whichever option is chosen."""
    schema = _schema_of(section)
    if not dataclasses.is_dataclass(schema):
        return dict(SHARED.get(section, {}))
    return {each.name: each.metadata["help"] for each in dataclasses.fields(schema) if "help" in each.metadata}


def _schema_of(section: str) -> Any:
    return getattr(Config(), section, None) if section else Config()


def page() -> str:
    """Return docs/reference.md."""
    sections = [name for name, value in vars(Config()).items() if dataclasses.is_dataclass(value)]
    recipes = [(f"`{name}`", _escaped(recipe.description)) for name, recipe in options_of("experiment").items()]
    parts = [_INTRODUCTION, "## Recipes", _table(["`experiment=`", "what it does"], recipes)]
    parts += ["## Top-level keys", _schema_table("")]
    for section in sections:
        if section not in GROUPS:
            parts += [f"## {section}", _schema_table(section)]
    for group in GROUPS:
        parts += _group_parts(group)
    return "\n\n".join(parts) + "\n"


def _schema_table(section: str) -> str:
    return _key_table(section, vars(_schema_of(section)), _shared_texts(section))


def _group_parts(group: str) -> list[str]:
    shared = _shared_texts(group)
    meanings = [(f"`{group}.{name}`", _escaped(text)) for name, text in shared.items()]
    parts = [f"## {group}", "These keys mean the same in each option that has them."]
    parts.append(_table(["key", "meaning"], meanings))
    for name, option in options_of(group).items():
        parts.append(f"### {group}={name}")
        if option.description:
            parts.append(_escaped(option.description))
        if option.comments:
            parts.append(_key_table(group, option.defaults, option.comments))
        others = [
            f"`{key}: {_as_yaml(value)}`"
            for key, value in option.defaults.items()
            if key in shared and key not in option.comments
        ]
        if others:
            parts.append(f"Defaults of the [shared keys](#{group}): {', '.join(others)}.")
    return parts


def _key_table(section: str, defaults: dict[str, Any], texts: dict[str, str]) -> str:
    prefix = f"{section}." if section else ""
    rows = [(f"`{prefix}{name}`", f"`{_as_yaml(defaults[name])}`", _escaped(text)) for name, text in texts.items()]
    return _table(["key", "default", "meaning"], rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _as_yaml(value: Any) -> str:
    # Alone, a scalar would be written as a document, with a line that ends it.
    listed = yaml.safe_dump([value], default_flow_style=True)
    return listed.strip()[1:-1].replace("'???'", "???")


def _escaped(text: str) -> str:
    """Keep Markdown from reading a pattern's star, or the underscores of _target_, as emphasis."""
    return re.sub(r"[*|<~]|\b_|_\b", r"\\\g<0>", text)


if __name__ == "__main__":
    print(page(), end="")

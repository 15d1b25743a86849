"""The data source of a config, and its splits."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from trainer.assembly.named_sets import NamedSets
from trainer.assembly.privacy import keep_as_private, sources_in
from trainer.assembly.task import configured_needs
from trainer.config.job import Job
from trainer.config.options import is_built_in, is_hub_model, is_option, targets_of
from trainer.config.schema import DATA_OF_KINDS, SPLITS, Config, TargetKind, is_url, named_sets
from trainer.config.targets import build, locate
from trainer.errors import UserError, headline
from trainer.interfaces.source import BuiltInSource, UsersSource, source_traits
from trainer.loader.seeds import derive, seed_host
from trainer.loader.split import OpenSplit, has_single_samples
from trainer.protocols import DataInfo, DataSource
from trainer.storage.arrays import CacheDir
from trainer.storage.fetching import fetched


def target_kind(config: Config, if_unstated: TargetKind = "class") -> TargetKind:
    """Return the kind of a table's target column, which also decides the head of a Hugging Face model."""
    if is_built_in(config.data) and config.data.get("target_kind"):
        return config.data["target_kind"]
    if needs := configured_needs(config):
        return needs.target
    if not is_hub_model(config.model):
        return "class"
    option = config.choices.get("data")
    if option == "chats":  # it also reads preference pairs, but only for a task that asks for them
        return "text"
    for kind, reader in DATA_OF_KINDS.items():
        if reader == option:
            return kind
    is_text_alone = option == "table" and not (config.data.get("target") or config.data.get("root"))
    return "text" if config.choices.get("experiment") == "causal_lm" or is_text_alone else if_unstated


def build_source(job: Job, with_splits: bool = True) -> BuiltInSource:
    """Build the source that `data` names. Without its splits, it only knows how to read samples."""
    config = job.config
    seed_host(derive(config.seed, "data"))  # a dataset that draws its content draws the same on every rank
    if config.command == "train" and config.run.dir:
        keep_as_private(Path(config.run.dir), sources_in(config.data))
    node = {key: value for key, value in config.data.items() if key != "workers"}
    if not with_splits:
        node |= dict.fromkeys(SPLITS)
    if is_built_in(config.data):
        needed = (*SPLITS, "root", "chat_template") if with_splits else ("chat_template",)
        node |= {key: _fetched(f"data.{key}", node[key], node.get("cache_dir")) for key in needed if key in node}
    mix = node.pop("mix", None) if is_option("data", config.data) else None
    if mix is not None and with_splits and not named_sets(node, "train"):
        raise UserError("data.mix needs several training sets, as in 'data.train={web:a.jsonl,code:b.jsonl}'.")
    if any(named_sets(node, split) for split in SPLITS):
        return NamedSets(node, mix, functools.partial(_one_source, job))
    return _one_source(job, node)


def _fetched(key: str, value: Any, cache_dir: CacheDir) -> Any:
    """Return the value with a copy in the cache for each URL. The hub's data sets are fetched by their own library."""
    if isinstance(value, dict) and "_target_" not in value:  # named sets
        return {name: _fetched(f"{key}.{name}", each, cache_dir) for name, each in value.items()}
    if isinstance(value, list):
        found = [_fetched(key, each, cache_dir) for each in value]
        return [path for each in found for path in (each if isinstance(each, list) else [each])]
    if not isinstance(value, str) or not is_url(value) or value.startswith("hf://"):
        return value
    url, split = re.fullmatch(r"(.*?://.*?)((?<=\w)/?:[A-Za-z]\w*)?", value).groups("")  # type: ignore[union-attr]
    paths = [f"{path}{split.lstrip('/')}" for path in fetched(key, url, cache_dir)]  # a data set may name its split
    return paths[0] if len(paths) == 1 else paths


def names_of(kind: str, names: Iterable[str]) -> list[str]:
    """Return `val` or `test` if it is among the names, or the names of its sets, such as val/news."""
    return [name for name in names if name.partition("/")[0] == kind]


def _one_source(job: Job, node: dict[str, Any]) -> BuiltInSource:
    config = job.config
    batch_size = config.for_inference({}).train.batch_size
    source = build("data", node, job.given, batch_size=batch_size, target_kind=target_kind(config))
    if not isinstance(source, BuiltInSource):
        if not (hasattr(source, "describe") and hasattr(source, "open")):
            raise UserError(
                f"data._target_={node['_target_']} is not a data source. "
                f"For a Dataset, write data=custom data.train._target_={node['_target_']}."
            )
        source = UsersSource(source)
    needs = configured_needs(config)
    if needs and needs.questions:
        source.keep_questions()
    return source


def open_split(source: DataSource, name: str, info: DataInfo) -> OpenSplit | None:
    """Open a split, and refuse one that no loader could read. Return None if the data has no such split."""
    split = source.open(name, info)
    if split is None:
        return None
    if isinstance(split, IterableDataset):
        return OpenSplit.of(split)
    kind = type(split).__name__
    try:
        indexed = has_single_samples(split) or hasattr(split, "__getitems__")
        size = len(split) if indexed else None
    except (TypeError, NotImplementedError):
        size = None
    if size is None:
        raise UserError(
            f"data.{name} ({kind}) has no length or cannot be indexed. Give it __len__ and __getitem__, or make it "
            "an IterableDataset."
        )
    if size == 0:
        raise UserError(f"data.{name} ({kind}) is empty. Check its path and arguments.")
    return OpenSplit.of(split)


def open_given(job: Job, dataset: Any, collate: Any, info: DataInfo) -> OpenSplit:
    """Open a dataset of the caller's. Without a `collate`, its samples are collated as the run's were."""
    if collate is None and source_traits(job.config.data).gives_chats:
        return OpenSplit.of(build_source(job, with_splits=False).open_dataset(dataset, info))
    node = job.config.data.get("collate")
    if collate is None and isinstance(node, dict) and node.get("_target_"):
        collate = RunsCollate(build("data.collate", node, job.given, run_dir=job.config.run.dir))
    wrap = locate("data", targets_of("data")["custom"])
    split = open_split(wrap(train=None, val=dataset, collate=collate), "val", info)
    assert split
    return split


@dataclass
class RunsCollate:
    """The collate function that a run was trained with, used on a caller's samples, which may not suit it."""

    collate: Any

    def __call__(self, samples: list[Any]) -> Any:
        try:
            return self.collate(samples)
        except Exception as error:
            raise UserError(
                f"the run's collate function cannot take these samples ({headline(error)}). Give them the form of the "
                "training samples, or pass collate=."
            ) from None

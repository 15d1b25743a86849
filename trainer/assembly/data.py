"""The data source of a config, and its splits."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from trainer.assembly.task import configured_needs
from trainer.config.job import Job
from trainer.config.options import is_built_in, is_hub_model, is_option
from trainer.config.schema import DATA_OF_KINDS, SPLITS, Config, TargetKind, named_sets
from trainer.config.targets import build, locate
from trainer.data.custom import Datasets
from trainer.errors import UserError, headline
from trainer.loader.seeds import derive, seed_host
from trainer.loader.split import OpenSplit, has_single_samples
from trainer.protocols import DataInfo, DataSource
from trainer.splits.named_sets import Sets
from trainer.splits.privacy import keep_as_private, sources_in


def target_kind(config: Config, if_unstated: TargetKind = "class") -> TargetKind:
    """Return the kind of a table's target column, which also decides the head of a Hugging Face model."""
    if is_built_in(config.data) and config.data.get("target_kind"):
        return config.data["target_kind"]
    if needs := configured_needs(config):
        return needs.target
    if not is_hub_model(config.model):
        return "class"
    is_text_alone = config.choices.get("data") == "table" and not (config.data.get("target") or config.data.get("root"))
    kinds: dict[str, TargetKind] = {**{data: kind for kind, data in DATA_OF_KINDS.items()}, "chats": "text"}
    if own := kinds.get(config.choices.get("data", "")):
        return own
    return "text" if config.choices.get("experiment") == "causal_lm" or is_text_alone else if_unstated


def build_source(job: Job, with_splits: bool = True) -> DataSource:
    config = job.config
    seed_host(derive(config.seed, "data"))  # a dataset that draws its content draws the same on every rank
    if config.command == "train" and config.run.dir:
        keep_as_private(Path(config.run.dir), sources_in(config.data))
    is_ours = is_option("data", config.data)
    node = {key: value for key, value in config.data.items() if key != "workers"}
    node |= {} if with_splits else dict.fromkeys(SPLITS)
    mix, make = node.pop("mix", None) if is_ours else None, functools.partial(_one_source, job)
    if mix is not None and with_splits and not named_sets(node, "train"):
        raise UserError("data.mix needs several training sets, as in 'data.train={web:a.jsonl,code:b.jsonl}'.")
    return Sets(node, mix, make) if any(named_sets(node, split) for split in SPLITS) else make(node)


def split_names(source: DataSource) -> Sequence[str]:
    return source.split_names if isinstance(source, Sets) else SPLITS


def names_of(kind: str, names: Iterable[str]) -> list[str]:
    """Return `val` or `test` if it is among the names, or the names of its sets, such as val/news."""
    return [name for name in names if name.partition("/")[0] == kind]


def _one_source(job: Job, node: dict[str, Any]) -> DataSource:
    config = job.config
    batch_size = config.for_inference({}).train.batch_size
    source = build("data", node, job.given, batch_size=batch_size, target_kind=target_kind(config))
    if not (hasattr(source, "describe") and hasattr(source, "open")):
        raise UserError(
            f"data._target_={node['_target_']} is not a data source. "
            f"For a Dataset, write data=custom data.train._target_={node['_target_']}."
        )
    return source


def source_says(config: Config, name: str) -> bool:
    """Whether the data source is a built-in one that has this member."""
    return is_built_in(config.data) and hasattr(locate("data", config.data["_target_"]), name)


def call_optional(source: DataSource, method: str, *arguments: Any) -> Any:
    """Call one of a data source's optional methods. Return None if it has none of that name."""
    return getattr(source, method)(*arguments) if hasattr(source, method) else None


def open_split(source: DataSource, name: str, info: DataInfo) -> OpenSplit | None:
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
    if collate is None and source_says(job.config, "takes_datasets"):
        source: Any = build_source(job, with_splits=False)
        source.val = dataset
        return OpenSplit.of(source.open("val", info))
    node = job.config.data.get("collate")
    if collate is None and isinstance(node, dict) and node.get("_target_"):
        collate = RunsCollate(build("data.collate", node, job.given, run_dir=job.config.run.dir))
    split = open_split(Datasets(None, dataset, collate=collate), "val", info)
    assert split
    return split


@dataclass
class RunsCollate:
    collate: Any

    def __call__(self, samples: list[Any]) -> Any:
        try:
            return self.collate(samples)
        except Exception as error:
            raise UserError(
                f"the run's collate function cannot take these samples ({headline(error)}). Give them the form of the "
                "training samples, or pass collate=."
            ) from None

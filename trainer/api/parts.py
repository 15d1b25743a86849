"""The data source, model and task of a config, built to fit each other."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset

from trainer.api.targets import build
from trainer.config import Config
from trainer.engine.task import BoundTask
from trainer.errors import UserError
from trainer.feed.seeds import derive, seed_host
from trainer.feed.split import OpenSplit, has_single_samples
from trainer.protocols import DataInfo, Purpose

log = logging.getLogger(__name__)


@dataclass
class Parts:
    info: DataInfo
    model: nn.Module
    task: BoundTask

    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]


@dataclass
class Source:
    """A data source with its optional members looked up once."""

    describe: Callable[[Mapping[str, Any]], DataInfo]
    open: Callable[[str, DataInfo], Any]
    open_whole: Callable[[DataInfo], Any]
    remember: Callable[[], dict[str, Any] | None]
    recall: Callable[[dict[str, Any], Purpose], None]


def build_source(config: Config) -> Source:
    seed_host(derive(config.seed, "data"))  # a dataset that draws its content draws the same on every rank
    node = {key: value for key, value in config.data.items() if key != "workers"}
    source = build("data", node, batch_size=config.train.batch_size)
    if not (hasattr(source, "describe") and hasattr(source, "open")):
        raise UserError(
            f"data._target_={node['_target_']} is not a data source. "
            f"For a Dataset, write data=custom data.train._target_={node['_target_']}."
        )
    return Source(
        source.describe,
        source.open,
        getattr(source, "open_whole", lambda info: None),
        getattr(source, "remember", lambda: None),
        getattr(source, "recall", lambda record, purpose: None),
    )


def open_split(source: Source, name: str, info: DataInfo) -> OpenSplit | None:
    split = source.open(name, info)
    if split is None:
        return None
    kind = type(split).__name__
    try:
        indexed = has_single_samples(split) or hasattr(split, "__getitems__")
        size = len(split) if indexed and not isinstance(split, IterableDataset) else None
    except (TypeError, NotImplementedError):
        size = None
    if size is None:
        raise UserError(
            f"data.{name} ({kind}) has no length or cannot be indexed, and all ranks must know the number of "
            "steps. Use a map-style dataset, with __len__ and __getitem__."
        )
    if size == 0:
        raise UserError(f"data.{name} ({kind}) is empty. Check its path and arguments.")
    return OpenSplit.of(split)


def build_model(config: Config, info: DataInfo, has_weights: bool) -> nn.Module:
    """`has_weights`: all of them will be replaced, so pretrained ones need not be fetched."""
    seed_host(derive(config.seed, "model"))
    model = build(
        "model",
        config.model,
        num_classes=info.classes and len(info.classes),
        input_shape=info.input_shape,
        vocabulary_size=info.vocabulary and len(info.vocabulary),
        fetch_weights=not has_weights,
    )
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_={config.model['_target_']} gave a {type(model).__name__}, not an nn.Module.")
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise UserError("the model holds an nn.DataParallel. Give the bare module: torchrun spreads it over the GPUs.")
    return model


def build_task(config: Config, info: DataInfo) -> BoundTask:
    task = build("task", config.task, info=info)
    if not callable(task):
        raise UserError(f"task._target_={config.task['_target_']} cannot be called as task(model, batch, state).")
    if isinstance(task, nn.Module) and any(parameter.requires_grad for parameter in task.parameters()):
        raise UserError(
            "the task has parameters that would never be trained. Move them into the model, or freeze them."
        )
    return BoundTask.of(task)

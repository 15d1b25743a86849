"""The data source, model and task of a config, built to fit each other."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from trainer import compat
from trainer.api.targets import build
from trainer.config import Config
from trainer.distributed.world import World
from trainer.engine.task import BoundTask
from trainer.errors import UserError
from trainer.feed.loaded import load
from trainer.feed.plan import Plan
from trainer.feed.seeds import derive, seed_host
from trainer.feed.split import OpenSplit
from trainer.protocols import DataInfo, DataSource

log = logging.getLogger(__name__)

# How torch refuses `.view` on channels_last activations.
_NEEDS_PLAIN_LAYOUT = ("view size is not compatible", "must be contiguous")


@dataclass
class Parts:
    info: DataInfo
    model: nn.Module
    task: BoundTask


def build_source(config: Config) -> DataSource:
    seed_host(derive(config.seed, "data"))  # a dataset that draws its content draws the same on every rank
    node = {key: value for key, value in config.data.items() if key != "workers"}
    source = build("data", node, batch_size=config.train.batch_size)
    if not (hasattr(source, "describe") and hasattr(source, "open")):
        raise UserError(
            f"data._target_={node['_target_']} is not a data source. "
            f"For a Dataset, write data=custom data.train._target_={node['_target_']}."
        )
    return source


def open_split(source: DataSource, name: str, info: DataInfo) -> OpenSplit | None:
    split = source.open(name, info)
    if split is None:
        return None
    kind = type(split).__name__
    try:
        size = None if isinstance(split, IterableDataset) or not hasattr(split, "__getitem__") else len(split)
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


def trial_pass(parts: Parts, split: OpenSplit, world: World) -> Callable[[], None]:
    """A forward pass over the first samples that changes nothing but lazy modules."""

    def run() -> None:
        batch = load(split, Plan(len(split), 2, 2).slots(0)[0]).batch
        if batch is not None:
            batch = split.finish_on_device(world.upload(batch))
            parts.model.eval()
            with torch.no_grad():
                parts.task.source(parts.model, batch, None)

    return run


def place(parts: Parts, config: Config, world: World, trial: Callable[[], None] | None = None) -> None:
    """Move the model and the task to the rank's device, in the fastest layout that the model can take."""
    model = parts.model.to(world.device)
    if isinstance(parts.task.source, nn.Module):
        parts.task.source.to(world.device)
    # Built-in images arrive as channels_last, and activations would inherit that.
    plain_inputs = model.register_forward_pre_hook(_in_plain_layout)
    if trial and any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        trial()
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]
    if not (config.train.channels_last and convolutions and trial):
        return
    plain_inputs.remove()
    _lay_out(convolutions, torch.channels_last)
    try:
        trial()
    except RuntimeError as error:
        if not any(words in str(error) for words in _NEEDS_PLAIN_LAYOUT):
            raise
        log.info("the model cannot take channels_last, which is faster; .reshape in place of .view allows it")
        model.register_forward_pre_hook(_in_plain_layout)
        _lay_out(convolutions, torch.contiguous_format)


def _in_plain_layout(_model: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    # Unlike contiguous(), this also resets the strides of an image with one channel.
    return tuple(x.flatten().view(x.shape) if isinstance(x, torch.Tensor) and x.ndim == 4 else x for x in inputs)


def _lay_out(convolutions: list[Any], layout: torch.memory_format) -> None:
    for module in convolutions:
        if (weight := compat.own_parameter(module, "weight")) is not None:
            weight.data = torch.empty_like(weight, memory_format=layout).copy_(weight.data)

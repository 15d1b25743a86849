"""A row for each input, or the continuation of a prompt."""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.assembly.for_inference import Trained, find_weights, load_trained
from trainer.assembly.loaders import build_loaders
from trainer.assembly.parts import Parts
from trainer.assembly.placement import move, place, shard
from trainer.config.job import Job
from trainer.config.schema import Config
from trainer.config.targets import build
from trainer.device.choice import autocast
from trainer.device.cuda import without_cudnn_attention
from trainer.errors import UserError, some
from trainer.formats.table import is_table
from trainer.images.unlabelled import Listing, UnlabelledImages
from trainer.interfaces.signatures import argument_names, required_arguments
from trainer.loader.base import Loaded, Loader
from trainer.loader.sampler import MicroBatch, ceil_div, evaluation_batch_size
from trainer.loader.split import OpenSplit
from trainer.loader.stream import StreamLoader
from trainer.parallel.world import World
from trainer.protocols import WholeBatch
from trainer.report.console import progress_bar
from trainer.runtime.session import Session
from trainer.splits.unlabelled import UnlabelledRows
from trainer.step.padding import Padding
from trainer.tasks.batches import named_inputs, output_rows
from trainer.tasks.notices import WarnsOnce

log = logging.getLogger(__name__)

Row = dict[str, Any]


def continues_text(parts: Parts) -> bool:
    return bool(parts.task.continue_text and (parts.info.vocabulary or parts.info.tokenizer is not None))


def load_for_prediction(job: Job, session: Session) -> Trained:
    parts = load_trained(job, find_weights(job, session), world=session.world)
    shard(parts, job, session)
    return parts


def continue_prompt(parts: Trained, session: Session) -> str:
    """Return rank 0's text on all ranks. The ranks of a sharded model all generate it, from the same seed."""
    config, world = parts.config, session.world
    if config.input and is_table(Path(config.input)) and os.path.isfile(config.input):
        raise UserError(f"input={config.input} is a table, and this model takes one prompt: input='Some text'.")
    move(parts, world)
    precision = "fp32" if parts.info.tokenizer is None else session.precision(config)
    with autocast(precision, world.device), without_cudnn_attention():
        text = _generate(parts) if parts.sharding else None
        return world.on_first(lambda: _generate(parts) if text is None else text)


def _generate(parts: Trained) -> str:
    config = parts.config
    assert parts.task.continue_text
    settings = config.input or "", config.predict.tokens, config.predict.temperature, config.seed
    return parts.task.around(functools.partial(parts.task.continue_text, parts.model, *settings))


@dataclass
class Inputs:
    split: OpenSplit
    count: int
    batches: Callable[[int], Iterator[Any]]  # given a batch size, yields each batch's keys into the split
    describe: Callable[[Any], Row]  # given a key, returns the first columns of its row


def predict(parts: Trained, session: Session, given: OpenSplit | None = None) -> Iterator[Row]:
    """Yield a row for each input on rank 0, in order. Every rank must run this iterator to its end."""
    config, world = parts.config, session.world
    inputs = _files(config, parts) if given is None else _samples(given, lambda _: {})
    if len(set(world.all_gather_object(inputs.count))) > 1:
        raise UserError(f"the ranks see different inputs in {config.input}. Use a place that is complete and shared.")
    session.tune(config, parts.info, parts.shard_ranks > 1)
    batch_size, precision = evaluation_batch_size(config.train), session.precision(config)
    loader = build_loaders({"input": inputs.split}, config, parts.info, session)["input"]
    first = MicroBatch(0, 0, np.arange(2) if inputs.split.is_stream else next(inputs.batches(2)), 0)
    place(parts, [loader], first, config, world)
    padding = Padding(parts, loader, first, world) if parts.equal_passes else None
    if not parts.task.predict:
        log.info(
            "the task has no predict method, so these are the model's raw outputs; task=classification gives classes"
        )
    notices = WarnsOnce()
    with progress_bar(inputs.count, "input", shown=world.rank == 0) as bar:
        for loaded in _turns(loader, inputs, batch_size, world):
            world.heartbeat.enter("evaluation")
            with torch.no_grad(), autocast(precision, world.device):
                rows = _rows(loaded, loader, inputs, parts, config.predict.top_k, world, notices) if loaded else []
                if padding and (loaded is None or loaded.batch is None):
                    with padding.applied():
                        _output(parts, loader.finish(padding.batch()), notices)
            # Batches are dealt in turn, so the order of the ranks is the order of the inputs.
            for row in itertools.chain.from_iterable(world.gather_object(rows)):
                yield row
                bar.update()


def _turns(loader: Loader, inputs: Inputs, size: int, world: World) -> Iterator[Loaded | None]:
    """Yield this rank's batches. All ranks take equally many turns, so the last may be None."""
    if isinstance(loader, StreamLoader):
        for loaded in loader.read_through(size, give_up=lambda: False):
            yield None if loaded.batch is None else loaded
        return
    mine = itertools.islice(inputs.batches(size), world.rank, None, world.size)
    batches = loader.read(MicroBatch(0, 0, keys, 0) for keys in mine)
    for _ in range(ceil_div(inputs.count, size * world.size)):
        world.heartbeat.enter("evaluation")
        yield next(batches, None)


def _samples(split: OpenSplit, describe: Callable[[int], Row]) -> Inputs:
    def batches(size: int) -> Iterator[np.ndarray]:
        return (np.arange(start, min(start + size, len(split))) for start in range(0, len(split), size))

    return Inputs(split, len(split), batches, describe)


def _files(config: Config, parts: Parts) -> Inputs:
    named = Path(config.input or "").expanduser()
    if named.suffix.lower() == ".tar":
        return _shards(config, parts)
    if parts.info.tokenizer is not None and not (is_table(named) or named.is_file()):
        raise UserError("command=predict needs input=: a CSV, TSV, JSON Lines or Parquet file with the texts.")
    takes_images = {"size", "mean", "std"} <= parts.info.preprocessing.keys()
    if config.input and (is_table(named) if takes_images else parts.info.tokenizer is not None):
        rows = UnlabelledRows(os.path.expanduser(config.input), config.data, parts.info)
        return _samples(OpenSplit.of(rows), rows.row)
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
    return Inputs(
        OpenSplit.of(UnlabelledImages(parts.info.preprocessing)),
        listing.count,
        lambda size: (np.array(paths, dtype=object) for paths in listing.batches(size)),
        lambda path: {"path": path},
    )


def _shards(config: Config, parts: Parts) -> Inputs:
    """A run on shards reads them as it was trained. Any other takes each sample's image, array or text."""
    target = "trainer.data.shards.Shards"
    keys = ["max_length", "cache_dir"] + (["input", "transform"] if config.data["_target_"] == target else [])
    settings = {key: config.data[key] for key in keys if key in config.data}
    source = build("data", {"_target_": target, "target_kind": "class", **settings})
    samples = source.unlabelled(os.path.expanduser(str(config.input)), parts.info)

    def describe(index: int) -> Row:
        is_cut = hasattr(samples, "is_cut") and samples.is_cut(index)
        return {"sample": samples.sample_name(index), **({"truncated": True} if is_cut else {})}

    return _samples(OpenSplit.of(samples), describe)


def _rows(
    loaded: Loaded, loader: Loader, inputs: Inputs, parts: Parts, top_k: int, world: World, notices: WarnsOnce
) -> list[Row]:
    predictions: Iterator[Row] = iter(())
    if loaded.batch is not None:
        output, predict = _output(parts, loader.finish(world.upload(loaded.batch)), notices), parts.task.predict
        predictions = iter(predict(output, top_k) if predict else output_rows(output, len(loaded.samples)))
    errors = (loaded.unreadable.get(place) for place in range(len(loaded.micro_batch.samples)))
    return [
        {**inputs.describe(key), **({"error": error.removeprefix(f"{key}: ")} if error else next(predictions))}
        for key, error in zip(loaded.micro_batch.samples, errors, strict=True)
    ]


def _output(parts: Parts, batch: Any, notices: WarnsOnce) -> Any:
    # Samples may come with a target or without one.
    batch = [batch] if isinstance(batch, torch.Tensor) else batch
    if isinstance(parts.task.source, WholeBatch):
        return parts.task.around(functools.partial(parts.task.source.embeddings, parts.model, batch))
    if not hasattr(parts.task.source, "reader") and (named := named_inputs(batch, parts.model)):
        return parts.model(**named)
    trained_parts = parts.info.sample_parts if hasattr(parts.task.source, "reader") else None
    inputs_in_training = trained_parts - 1 if trained_parts else max(len(required_arguments(parts.model)), 1)
    if isinstance(batch, list) and len(batch) <= inputs_in_training:
        batch = [*batch, None]
    arguments, keywords = parts.task.model_inputs(batch, parts.model)
    unset = argument_names(parts.model)[len(arguments) :]
    if (
        unset
        and not trained_parts
        and isinstance(batch, list)
        and len(batch) > len(arguments)
        and isinstance(batch[len(arguments)], torch.Tensor)
    ):
        notices.warn_once(
            f"part {len(arguments) + 1} of a sample is taken for its target, so the model's {unset[0]} keeps its "
            "default. If it is an input, make the samples dicts with the names of the model's arguments."
        )
    output = parts.model(*arguments, **keywords)
    return parts.task.built_in.at_input_size(output, [*arguments, *keywords.values()])

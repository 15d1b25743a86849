"""A row for each image, or the continuation of a prompt."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trainer.api.parts import Parts
from trainer.api.placing import move, place
from trainer.api.session import Session
from trainer.config import Config
from trainer.data.unlabelled import Listing, UnlabelledImages
from trainer.distributed.devices import autocast
from trainer.distributed.world import World
from trainer.errors import UserError, some
from trainer.feed.loaded import Feed, Loaded
from trainer.feed.plan import Slot, ceil_div, evaluation_batch_size
from trainer.feed.split import OpenSplit
from trainer.report.console import progress_bar
from trainer.tasks.batches import split_output, value_rows

log = logging.getLogger(__name__)

Row = dict[str, Any]


def continue_prompt(config: Config, parts: Parts, world: World) -> str:
    assert parts.task.continue_text
    move(parts, world)
    return parts.task.continue_text(
        parts.model, config.input or "", config.predict.tokens, config.predict.temperature, config.seed
    )


def label_images(config: Config, parts: Parts, session: Session) -> Iterator[Row]:
    """On rank 0, a row for each file in the order of their paths. Every rank must run it to its end."""
    world = session.world
    if not {"size", "mean", "std"} <= parts.info.preprocessing.keys():
        raise UserError(
            "this run does not say how a file becomes an input. For images, give the training dataset a "
            "`preprocessing` attribute with size, mean and std; otherwise use command=export."
        )
    if not config.input:
        raise UserError("command=predict needs input=: an image, a folder or a pattern.")
    listing = Listing(config.input)
    if len(set(world.all_gather_object(listing.count))) > 1:
        raise UserError(
            f"the ranks see different files in input={config.input}. Use a folder that is complete and shared."
        )
    if listing.skipped:
        log.warning(
            "skipped %d hidden or other files, such as %s",
            listing.skipped,
            some(listing.skipped_examples),
        )
    session.tune(config)
    batch_size, precision = evaluation_batch_size(config.train), session.precision(config)
    feed = session.feeds({"input": OpenSplit.of(UnlabelledImages(parts.info.preprocessing))}, config, parts.info)[
        "input"
    ]
    place(parts, [feed], Slot(0, 0, np.array(next(listing.batches(2)), dtype=object), 0), config, world)
    if not parts.task.predict:
        log.info(
            "the task has no predict method, so these are the model's raw outputs; task=classification gives classes"
        )
    own = itertools.islice(listing.batches(batch_size), world.rank, None, world.size)
    batches = feed.read(Slot(0, 0, np.array(paths, dtype=object), 0) for paths in own)
    with progress_bar(listing.count, "image", shown=world.rank == 0) as bar:
        for _ in range(ceil_div(listing.count, batch_size * world.size)):
            world.beacon.enter("evaluation")
            loaded = next(batches, None)
            with torch.no_grad(), autocast(precision, world.device):
                rows = _rows(loaded, feed, parts, config.predict.top_k, world) if loaded else []
            # Batches are dealt in turn, so the order of the ranks is the order of the files.
            for row in itertools.chain.from_iterable(world.gather_object(rows)):
                yield row
                bar.update()


def _rows(loaded: Loaded, feed: Feed, parts: Parts, top_k: int, world: World) -> list[Row]:
    predictions: Iterator[Row] = iter(())
    if loaded.batch is not None:
        output = parts.model(feed.finish(world.upload(loaded.batch))[0])
        predict = parts.task.predict
        predictions = iter(predict(output, top_k) if predict else value_rows(split_output(output)[0], "output"))
    errors = (loaded.unreadable.get(place) for place in range(len(loaded.slot.samples)))
    return [
        {"path": path, **({"error": error.removeprefix(f"{path}: ")} if error else next(predictions))}
        for path, error in zip(loaded.slot.samples, errors, strict=True)
    ]

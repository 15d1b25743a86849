"""command=predict: a row for each image, or the continuation of a prompt."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.cli.jobs import Job
from trainer.commands.context import Context
from trainer.commands.parts import Parts, place
from trainer.commands.trained import check_output, find_weights, load_trained, writing
from trainer.data.unlabelled import Listing, UnlabelledImages
from trainer.engine.loader import Loaded, Loader
from trainer.engine.plan import Slot, ceil_div, evaluation_batch_size
from trainer.engine.precision import autocast
from trainer.errors import UserError, some
from trainer.report.console import progress_bar
from trainer.report.tables import csv_rows
from trainer.storage.files import replacing, to_json
from trainer.tasks.batches import split_output

log = logging.getLogger(__name__)

Row = dict[str, Any]


def run(job: Job, context: Context) -> int:
    weights = find_weights(job, context)
    parts = load_trained(job, weights)
    if hasattr(parts.task, "continue_text") and parts.info.vocabulary:
        context.world.on_first(lambda: _continue_prompt(job, context, parts))
    elif {"size", "mean", "std"} <= parts.info.preprocessing.keys():
        _label_images(job, context, parts)
    else:
        raise UserError(
            "this run does not say how a file becomes an input. For images, give the training dataset a "
            "`preprocessing` attribute with size, mean and std; otherwise use command=export."
        )
    return 0


def _continue_prompt(job: Job, context: Context, parts: Parts) -> None:
    config = job.config
    output = check_output(job, None, (".txt",)) if config.output else None
    place(parts, config, context.world)
    text = parts.task.continue_text(
        parts.model, config.input or "", config.predict.tokens, config.predict.temperature, config.seed
    )
    log.info("%s", text)
    if output:
        with writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            with replacing(output) as aside:
                aside.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def _label_images(job: Job, context: Context, parts: Parts) -> None:
    config, world = job.config, context.world
    if not config.input:
        raise UserError("command=predict needs input=: an image, a folder or a pattern.")
    output = world.on_first(lambda: check_output(job, "predictions.csv", (".csv", ".jsonl")))
    listing = Listing(config.input)
    if len(set(world.gather(listing.count))) > 1:
        raise UserError(
            f"the ranks see different files in input={config.input}. Use a folder that is complete and shared."
        )
    if listing.passed_over:
        log.warning(
            "passed over %d hidden or other files, such as %s",
            listing.passed_over,
            some(listing.passed_over_examples),
        )
    context.tune(config)
    size, channels = parts.info.preprocessing["size"], len(parts.info.preprocessing["mean"])
    blank = torch.zeros(1, channels, size, size, device=world.device)
    with torch.no_grad():
        place(parts, config, world, lambda: parts.model(blank))
        top_k = min(config.predict.top_k, split_output(parts.model(blank))[0].shape[1])
    batch_size, precision = evaluation_batch_size(config.train), context.precision(config)
    loader = context.loader(UnlabelledImages(parts.info.preprocessing), config)
    own = itertools.islice(listing.batches(batch_size), world.rank, None, world.size)
    batches = loader.read(Slot(0, 0, np.array(paths, dtype=object), 0) for paths in own)
    failed = 0
    with ExitStack() as stack:
        bar = stack.enter_context(progress_bar(listing.count, "image", shown=world.rank == 0))
        write = stack.enter_context(_row_writer(output, top_k)) if world.rank == 0 else None
        for _ in range(ceil_div(listing.count, batch_size * world.size)):
            world.beacon.enter("evaluation")
            loaded = next(batches, None)
            with torch.no_grad(), autocast(precision, world.device):
                rows = _rows(loaded, loader, parts, top_k) if loaded else []
            # Batches are dealt in turn, so the order of the ranks is the order of the files.
            for row in itertools.chain.from_iterable(world.collect(rows)):
                assert write
                write(row)
                failed += "error" in row
                bar.update()
    log.info("%d images labelled%s: %s", listing.count - failed, f", {failed} unreadable" if failed else "", output)


def _rows(loaded: Loaded, loader: Loader, parts: Parts, top_k: int) -> list[Row]:
    ranked: Iterator[Any] = iter(())
    if loaded.batch is not None:
        logits, _ = split_output(parts.model(loader.to_device(loaded.batch)[0]))
        # A stable sort breaks ties as evaluation's argmax does.
        chances, numbers = logits.float().softmax(1).sort(dim=1, descending=True, stable=True)
        ranked = zip(numbers[:, :top_k].tolist(), chances[:, :top_k].tolist(), strict=True)
    rows, names = [], parts.info.classes or []
    for place_in_batch, path in enumerate(loaded.slot.samples):
        if reason := loaded.unreadable.get(place_in_batch):
            rows.append({"path": path, "error": reason.removeprefix(f"{path}: ")})
            continue
        top = [
            {
                "class": names[number] if number < len(names) else str(number),
                "probability": float(f"{chance:.6g}"),
            }
            for number, chance in zip(*next(ranked), strict=True)
        ]
        rows.append({"path": path, **top[0], "top_k": top})
    return rows


@contextmanager
def _row_writer(output: Path, top_k: int) -> Iterator[Callable[[Row], object]]:
    with ExitStack() as stack:
        with writing(output):
            os.makedirs(output.parent, exist_ok=True)
            if output.suffix.lower() == ".jsonl":
                file = stack.enter_context(open(stack.enter_context(replacing(output)), "w"))
            else:
                write_cells = stack.enter_context(csv_rows(output))
                places = ["", *(f"_{place}" for place in range(2, top_k + 1))]
                write_cells(
                    [
                        "path",
                        *(f"{name}{place}" for place in places for name in ("class", "probability")),
                        "error",
                    ]
                )

        def write(row: Row) -> None:
            with writing(output):
                if output.suffix.lower() == ".jsonl":
                    file.write(to_json(row) + "\n")
                else:
                    cells = [value for guess in row.get("top_k", []) for value in guess.values()] or [None] * 2 * top_k
                    write_cells([row["path"], *cells, row.get("error")])

        yield write
        with writing(output):
            stack.close()

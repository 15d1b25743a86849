"""command=predict for a task that reads texts and rows itself, as one that generates does.

Such a task has `answers`, whose `ask(text or row)` makes an input, and whose `answer(model, inputs)` makes their rows.
"""

import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trainer.assembly.for_inference import Trained
from trainer.assembly.placement import move, prepare_task
from trainer.device.choice import autocast
from trainer.errors import UserError
from trainer.loader.base import seed_micro_batch
from trainer.loader.sampler import MicroBatch, ceil_div, evaluation_batch_size
from trainer.loader.seeds import derive
from trainer.report.console import progress_bar
from trainer.runtime.session import Session
from trainer.splits.questions import Questions, names_file
from trainer.splits.unlabelled import beside_predictions
from trainer.text.chat.messages import BadSample

Row = dict[str, Any]

_OUTPUTS = ("finished", "entities", "vector")


def can_answer(parts: Trained, given: Any = None) -> bool:
    """`given` are a Python call's inputs. Samples that are already tokens go to the model as they are."""
    if not parts.task.built_in.needs.raw_inputs or parts.info.tokenizer is None:
        return False
    if given is None:
        return not parts.task.continue_text or names_file(parts.config.input or "")
    first = given[0] if hasattr(given, "__len__") and hasattr(given, "__getitem__") and len(given) else None
    return (
        isinstance(first, str) or _is_conversation(first) or (isinstance(first, Mapping) and "input_ids" not in first)
    )


def _is_conversation(question: Any) -> bool:
    return isinstance(question, list) and all(isinstance(entry, Mapping | str) for entry in question)


def answer(parts: Trained, session: Session, given: Any = None) -> Iterator[Row]:
    """Yield a row for each input on rank 0, in order. Every rank must run this iterator to its end."""
    config, world = parts.config, session.world
    if given is None and not config.input:
        raise UserError("command=predict needs input=: a text, a .txt file with one on each line, or a table.")
    if given is None:
        is_file = names_file(str(config.input))
        given = Questions(os.path.expanduser(str(config.input)), config.data) if is_file else [config.input]
    if len(set(world.all_gather_object(len(given)))) > 1:
        raise UserError(f"the ranks see different inputs in {config.input}. Use a place that is complete and shared.")
    session.tune(config, parts.info, parts.shard_ranks > 1)
    move(parts, world)
    prepare_task(parts, config, session)
    answers, size = parts.task.built_in.predictor, evaluation_batch_size(config.train)
    with progress_bar(len(given), "input", shown=world.rank == 0 and len(given) > 1) as bar:
        for turn in range(ceil_div(len(given), size * world.size)):
            # The batches and their seeds are the same on any number of ranks, and so are the answers.
            start = (turn * world.size + world.rank) * size
            questions = [given[index] for index in range(start, min(start + size, len(given)))]
            world.heartbeat.enter("evaluation")
            seed_micro_batch(MicroBatch(0, 0, None, derive(config.seed, "answers", start)), world)
            with torch.no_grad(), autocast(session.precision(config), world.device):
                rows = _rows(parts, answers, questions)
            for row in itertools.chain.from_iterable(world.gather_object(rows)):
                yield row
                bar.update()


def _rows(parts: Trained, answers: Any, questions: list[Any]) -> list[Row]:
    rows, inputs = [], []
    for question in questions:
        if isinstance(question, list) and question and isinstance(question[0], Mapping):
            question = {"messages": question}
        rows.append(beside_predictions(question, _OUTPUTS) if isinstance(question, Mapping) else {"input": question})
        try:
            inputs.append(answers.ask(question))
        except BadSample as error:
            rows[-1]["error"] = str(error)
        except LookupError as error:
            raise UserError(f"the input {error.args[0]}") from None
    if not inputs and parts.sharding:  # the other ranks need this one's share of the weights
        inputs.append(answers.ask("a"))
    found = iter(parts.task.around(functools.partial(answers.answer, parts.model, inputs)) if inputs else ())
    return [row if "error" in row else row | next(found) for row in rows]

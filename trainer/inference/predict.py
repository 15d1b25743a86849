"""Runs a trained model on inputs that have no targets: a row for each input, or the continuation of a prompt."""

import functools
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from trainer.assembly.for_inference import Trained, find_weights, load_trained
from trainer.assembly.loaders import build_loaders
from trainer.assembly.placement import move, place, prepare_task, shard
from trainer.config.job import Job
from trainer.device.choice import autocast
from trainer.device.cuda import without_cudnn_attention
from trainer.errors import UserError
from trainer.interfaces.data_inputs import BadSample, RawInputs, Row, SampleInputs, SampleKeys
from trainer.interfaces.model_io import inferred_rows, named_inputs, output_rows
from trainer.interfaces.signatures import argument_names, required_arguments
from trainer.interfaces.task import SupervisedTask
from trainer.loader.base import Loaded, seed_micro_batch
from trainer.loader.sampler import MicroBatch, ceil_div, evaluation_batch_size
from trainer.loader.seeds import derive
from trainer.loader.split import OpenSplit
from trainer.loader.stream import StreamLoader
from trainer.protocols import WholeBatch
from trainer.report.console import progress_bar
from trainer.runtime.session import Session
from trainer.step.padding import Padding

log = logging.getLogger(__name__)


def load_for_prediction(job: Job, session: Session) -> Trained:
    parts = load_trained(job, find_weights(job, session), world=session.world)
    shard(parts, job, session)
    return parts


def takes_raw_inputs(parts: Trained) -> bool:
    """Whether the task will have a Predictor, which tokenises texts and rows by itself."""
    return parts.task.built_in.needs.raw_inputs and parts.info.tokenizer is not None


def continues_text(parts: Trained) -> bool:
    return bool(parts.task.continue_text and (parts.info.vocabulary or parts.info.tokenizer is not None))


def continue_prompt(parts: Trained, session: Session, prompt: str) -> str:
    """Return rank 0's text on all ranks."""
    config = parts.config
    world = session.world

    def generate() -> str:
        assert parts.task.continue_text
        settings = config.predict.tokens, config.predict.temperature, config.seed
        return parts.task.around(functools.partial(parts.task.continue_text, parts.model, prompt, *settings))

    move(parts, world)
    precision = "fp32" if parts.info.tokenizer is None else session.precision(config)
    with autocast(precision, world.device), without_cudnn_attention():
        if not parts.sharding:
            return world.on_first(generate)
        text = generate()  # the ranks need each other's weights, so all generate it, from the same seed
        return world.on_first(lambda: text)


def predict(parts: Trained, session: Session, inputs: RawInputs | SampleInputs) -> Iterator[Row]:
    """Yield a row for each input on rank 0, in order. Every rank must run this iterator to its end."""
    config = parts.config
    world = session.world
    work = _work_for(parts, session, inputs)
    if len(set(world.all_gather_object(work.count))) > 1:
        raise UserError(f"the ranks see different inputs in {config.input}. Use a place that is complete and shared.")
    session.tune(config, parts.info, parts.shard_ranks > 1)
    precision = session.precision(config)
    work.prepare()
    with progress_bar(work.count, "input", shown=world.rank == 0 and work.count != 1) as bar:
        for turn in work.turns(evaluation_batch_size(config.train)):
            world.heartbeat.enter("evaluation")
            with torch.no_grad(), autocast(precision, world.device):
                rows = work.rows(turn)
            # Batches are dealt in turn, so the order of the ranks is the order of the inputs.
            for row in itertools.chain.from_iterable(world.gather_object(rows)):
                yield row
                bar.update()


class _Work(Protocol):
    """One rank's part of turning the inputs into rows."""

    count: int  # the inputs of all ranks, or 0 for a stream

    def prepare(self) -> None:
        """Put the model on its device. This is a collective."""

    def turns(self, batch_size: int) -> Iterator[Any]:
        """Yield this rank's batches. All ranks take equally many turns, so the last may be empty."""

    def rows(self, turn: Any) -> list[Row]:
        """Run the model on what `turns` has yielded."""


def _work_for(parts: Trained, session: Session, inputs: RawInputs | SampleInputs) -> _Work:
    if isinstance(inputs, SampleInputs):
        return _Forwarding(parts, session, inputs)
    return _Answering(parts, session, inputs)


class _Answering:
    """Gives texts and rows to the task's Predictor."""

    def __init__(self, parts: Trained, session: Session, inputs: RawInputs) -> None:
        self._parts = parts
        self._session = session
        self._inputs = inputs
        self.count = len(inputs)

    def prepare(self) -> None:
        move(self._parts, self._session.world)
        prepare_task(self._parts, self._parts.config, self._session)

    def turns(self, batch_size: int) -> Iterator[range]:
        world = self._session.world
        for turn in range(ceil_div(self.count, batch_size * world.size)):
            # The batches are the same on any number of ranks, so they round alike. Only beams draw from this seed.
            start = (turn * world.size + world.rank) * batch_size
            seed_micro_batch(MicroBatch(0, 0, None, derive(self._parts.config.seed, "answers", start)), world)
            yield range(start, min(start + batch_size, self.count))

    def rows(self, turn: range) -> list[Row]:
        parts = self._parts
        predictor = parts.task.built_in.predictor
        assert predictor
        rows = []
        asked = []
        seeds = []
        for index in turn:
            question, row = self._inputs.question(index)
            rows.append(row)
            try:
                asked.append(predictor.ask(question))
                seeds.append(derive(parts.config.seed, "answer", index))
            except BadSample as error:
                row["error"] = str(error)
            except LookupError as error:
                raise UserError(f"the input {error.args[0]}") from None
        if not asked and parts.sharding:  # the other ranks need this one's share of the weights
            asked.append(predictor.ask(parts.task.built_in.any_input))
            seeds.append(0)
        if not asked:
            return rows
        answers = iter(parts.task.around(functools.partial(predictor.answer, parts.model, asked, seeds)))
        return [row if "error" in row else _joined(row, next(answers)) for row in rows]


def _joined(row: Row, answer: Row) -> Row:
    """A column of the input is kept, even if the answer has one of its name."""
    return {f"input_{name}" if name in answer else name: cell for name, cell in row.items()} | answer


@dataclass
class _Numbers:
    """The keys of an ordinary dataset."""

    count: int

    def batches(self, size: int) -> Iterator[np.ndarray]:
        for start in range(0, self.count, size):
            yield np.arange(start, min(start + size, self.count))


class _Forwarding:
    """Loads samples as evaluation does, calls the model on them, and has the task's `predict` read its output."""

    def __init__(self, parts: Trained, session: Session, inputs: SampleInputs) -> None:
        self._parts = parts
        self._session = session
        self._columns = inputs.columns
        self._split = inputs.dataset if isinstance(inputs.dataset, OpenSplit) else OpenSplit.of(inputs.dataset)
        self._keys: SampleKeys = inputs.keys or _Numbers(len(self._split))
        self._has_warned = False
        self.count = self._keys.count

    def prepare(self) -> None:
        parts = self._parts
        world = self._session.world
        self._loader = build_loaders({"input": self._split}, parts.config, parts.info, self._session)["input"]
        first = MicroBatch(0, 0, np.arange(2) if self._split.is_stream else next(self._keys.batches(2)), 0)
        place(parts, [self._loader], first, parts.config, world)
        self._padding = Padding(parts, self._loader, first, world) if parts.equal_passes else None
        if not (parts.task.predict or parts.task.infer):
            log.info(
                "the task has no predict method, so these are the model's raw outputs; task=classification gives "
                "classes"
            )

    def turns(self, batch_size: int) -> Iterator[Loaded | None]:
        world = self._session.world
        if isinstance(self._loader, StreamLoader):
            for loaded in self._loader.read_through(batch_size, give_up=lambda: False):
                yield None if loaded.batch is None else loaded
            return
        mine = itertools.islice(self._keys.batches(batch_size), world.rank, None, world.size)
        batches = self._loader.read(MicroBatch(0, 0, keys, 0) for keys in mine)
        for _ in range(ceil_div(self.count, batch_size * world.size)):
            world.heartbeat.enter("evaluation")
            yield next(batches, None)

    def rows(self, turn: Loaded | None) -> list[Row]:
        predictions: Iterator[Row] = iter(())
        if turn and turn.batch is not None:
            predictions = iter(self._predictions(turn))
        elif self._padding:
            with self._padding.applied():
                self._output(self._loader.finish(self._padding.batch()))
        if turn is None:
            return []
        rows = []
        for position, key in enumerate(turn.micro_batch.samples):
            error = turn.unreadable.get(position)
            found = {"error": error.removeprefix(f"{key}: ")} if error else next(predictions)
            rows.append({**self._columns(key), **found})
        return rows

    def _predictions(self, loaded: Loaded) -> list[Row]:
        parts = self._parts
        output = self._output(self._loader.finish(self._session.world.upload(loaded.batch)))
        if parts.task.infer:
            return inferred_rows(output, len(loaded.samples))
        if parts.task.predict:
            return parts.task.predict(output, parts.config.predict.top_k)
        return output_rows(output, len(loaded.samples))

    def _output(self, batch: Any) -> Any:
        """Call the model. The samples may come with a target or without one."""
        task = self._parts.task
        model = self._parts.model
        if task.infer:
            return task.around(functools.partial(task.infer, model, batch))
        if isinstance(batch, torch.Tensor):
            batch = [batch]
        if isinstance(task.source, WholeBatch):
            return task.around(functools.partial(task.source.embeddings, model, batch))
        has_reader = isinstance(task.source, SupervisedTask)
        if not has_reader and (named := named_inputs(batch, model)):
            return model(**named)
        trained_parts = self._parts.info.sample_parts if has_reader else None
        inputs_in_training = trained_parts - 1 if trained_parts else max(len(required_arguments(model)), 1)
        if isinstance(batch, list) and len(batch) <= inputs_in_training:
            batch = [*batch, None]  # stands for the target
        arguments, keywords = task.model_inputs(batch, model)
        if not trained_parts:
            self._warn_of_unused_part(batch, len(arguments))
        output = model(*arguments, **keywords)
        return task.built_in.at_input_size(output, [*arguments, *keywords.values()])

    def _warn_of_unused_part(self, batch: Any, used: int) -> None:
        """The run does not say how many parts its samples had, so a tensor after the inputs may be one more input."""
        unset = argument_names(self._parts.model)[used:]
        has_more = isinstance(batch, list) and len(batch) > used and isinstance(batch[used], torch.Tensor)
        if unset and has_more and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"part {used + 1} of a sample is taken for its target, so the model's {unset[0]} keeps its default. "
                "If it is an input, make the samples dicts with the names of the model's arguments."
            )

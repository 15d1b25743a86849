"""Exact evaluation: each sample scored once, by the bare model, with float64 sums that are added up once."""

import functools
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.assembly.modes import evaluation_mode
from trainer.assembly.parts import Parts
from trainer.assembly.task import OwnState
from trainer.compat import tree_map_only
from trainer.config.schema import Config, LoaderConfig
from trainer.device.choice import autocast
from trainer.errors import UserError, some
from trainer.inference.fingerprint import fingerprint
from trainer.inference.groups import Groups
from trainer.inference.metrics import StatefulMetrics
from trainer.interfaces.rollouts import Moment, Prompts
from trainer.loader.base import Loaded, Loader, load, seed_micro_batch
from trainer.loader.sampler import MicroBatch, evaluation_batch_size, evaluation_micro_batches
from trainer.loader.seeds import derive
from trainer.loader.split import OpenSplit
from trainer.loader.stream import StreamLoader
from trainer.parallel.buffers import Buffers
from trainer.parallel.world import World
from trainer.protocols import Outcome, WholeBatch
from trainer.state.recurrent import RecurrentState
from trainer.step.mean_check import MeanCheck
from trainer.step.padding import Padding

log = logging.getLogger(__name__)

Metrics = dict[str, float]
_DIVISOR = " (divisor)"


def never() -> bool:
    return False


def most_unreadable(config: LoaderConfig, total: int) -> float:
    return min(config.max_unreadable, max(config.max_unreadable_share * total, 2))


def refuse_too_many_unreadable(count: int, total: int, reasons: list[str], config: LoaderConfig) -> None:
    if count > most_unreadable(config, total):
        key = "max_unreadable" if count > config.max_unreadable else "max_unreadable_share"
        raise UserError(
            f"{count} samples could not be read, more than loader.{key}={getattr(config, key)}: {some(reasons, 3)}. "
            "Repair or remove them, or raise the limit."
        )


@dataclass
class _Share:
    """One rank's results over its share of the batches."""

    sums: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    per_sample: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # by each batch's first sample
    examined: list[tuple[int, list[Any]]] = field(default_factory=list)  # the examiner's records, likewise
    unreadable: list[str] = field(default_factory=list)
    samples: int = 0
    fingerprint: int = 0
    states: list[Any] = field(default_factory=list)


class Evaluator:
    """Scores the model on a split. Each rank takes a share of the samples, and all get the same metrics."""

    def __init__(
        self,
        parts: Parts,
        metrics: dict[str, Any],
        *,
        config: Config,
        precision: str,
        world: World,
        pads: bool = False,
        is_task_new: bool = False,
    ) -> None:
        """With `pads`, all ranks make equally many passes. `is_task_new` says that no run has trained with the task."""
        self._parts = parts
        self._model = parts.model
        self._task = parts.task
        self._config = config
        self.precision = precision
        self.world = world
        self._pads = pads or parts.equal_passes
        self._stateful = StatefulMetrics(metrics, parts.task.source, world.device)
        self._mean_check = MeanCheck(parts, precision, world.device, is_new=is_task_new)
        self._buffers = Buffers(parts.model)
        size = config.train.eval_batch_size or config.train.batch_size
        self._groups = Groups(parts, size, world) if isinstance(parts.task.source, WholeBatch) else None
        self._arrange = parts.arranger()
        self.fingerprint = 0  # of the split that was scored last
        self._examiner = parts.task.built_in.examiner
        self._moment = Moment()
        self._has_begun = False
        self._is_shared = True  # each rank scores a share of the samples, and not all of them

    def stand_at(self, step: int, epoch_steps: int) -> None:
        """Say after which step the weights are scored, for reward functions that go by it."""
        self._moment = Moment(step, self._config.train.total_steps(epoch_steps), step / epoch_steps)

    def score(
        self,
        loader: Loader,
        observe: Callable[[Loaded, Outcome], None] | None = None,
        give_up: Callable[[], bool] = never,
    ) -> Metrics | None:
        """Return the same metrics on every rank, or None on all of them if any rank gave up."""
        may_tally = self._is_shared and self.world.size > 1 and not self._parts.calls_collectives
        before = self._task.own_state() if may_tally else None
        metrics = self._score(loader, observe, give_up, before)
        if before and not self._is_shared:
            before.restore()
            metrics = self._score(loader, None, give_up)
        return metrics

    def _score(
        self,
        loader: Loader,
        observe: Callable[[Loaded, Outcome], None] | None,
        give_up: Callable[[], bool],
        before: OwnState | None = None,
    ) -> Metrics | None:
        world = self.world
        world.heartbeat.enter("evaluation")
        self._stateful.reset()
        if self._groups:
            self._groups.clear()
        buffers = self._buffers.snapshot()
        try:
            with evaluation_mode(self._task.module), evaluation_mode(self._model):
                own = self._score_own_share(loader, observe if self._is_shared or not world.rank else None, give_up)
                gathered = world.all_gather_object(own)
        finally:
            self._buffers.restore(buffers)  # a detector gives its loss only in training mode, which a task may enter
        shares = [share for share in gathered if share]
        if len(shares) < len(gathered):  # a rank has given up
            return None
        if not self._is_shared:
            shares = shares[:1]
        unreadable = [reason for share in shares for reason in share.unreadable]
        total = sum(share.samples for share in shares)
        refuse_too_many_unreadable(len(unreadable), total, unreadable, self._config.loader)
        self.fingerprint = sum(share.fingerprint for share in shares) % 2**62
        tallied = before.changes() if before else []
        collectives = world.heartbeat.count_collectives()
        with world.heartbeat.flag("patient"):  # a metric such as detection's mAP may compute for minutes
            metrics = self._summarize(shares)
        self._stateful.reset()
        if before and collectives == world.heartbeat.count_collectives():  # or else it has pooled its tallies itself
            self._stop_sharing_if(tallied, loader)
        # Every decision needs one value on all ranks.
        return world.on_first(lambda: {**metrics, "unreadable": len(unreadable)} if unreadable else metrics)

    def _stop_sharing_if(self, tallied: list[str], loader: Loader) -> None:
        """A task that keeps tallies of its own for `summarize` is right only if it sees all samples."""
        names = [name for of_rank in self.world.all_gather_object(tallied) for name in of_rank]
        if not names:
            return
        remedy = "Return Outcome(..., per_sample=...), or use a torchmetrics metric."
        if loader.split.is_stream:
            raise UserError(f"the task's {names[0]} would count only one rank's share of the stream. {remedy}")
        self._is_shared = False
        text = "the task counts for itself in its %s, so each rank scores all samples, which is slower. %s"
        log.warning(text, names[0], remedy)

    def fingerprint_at(self, loader: Loader, batch_size: int) -> int:
        """Return the split's fingerprint in batches of another size, whose padding differs. This is a collective."""
        config = replace(self._config, train=replace(self._config.train, eval_batch_size=batch_size))
        mine = 0
        for loaded in self._batches(loader, never, config):
            self.world.heartbeat.tick()
            mine += 0 if loaded.batch is None else _fingerprint(loader, loaded)
        return (sum(self.world.all_gather_object(mine)) if self._is_shared else mine) % 2**62

    @property
    def batch_size(self) -> int:
        return evaluation_batch_size(self._config.train, self._parts.info.input_shape, self.world.on_gpu)

    @torch.no_grad()
    def sample_text(self) -> str | None:
        """Return the text from the task's `show`, such as a language model's sample."""
        if not self._task.show or (self.world.rank and not self._pads):
            return None
        with evaluation_mode(self._model), autocast(self.precision, self.world.device):
            return self._task.around(functools.partial(self._task.show, self._model))

    @torch.no_grad()
    def _score_own_share(
        self, loader: Loader, observe: Callable[[Loaded, Outcome], None] | None, give_up: Callable[[], bool]
    ) -> _Share | None:
        world = self.world
        share = _Share()
        recurrent = RecurrentState(loader.split.stream_count, world)
        batches = self._batches(loader, give_up, self._config)
        if self._pads:
            batches = self._in_lockstep(batches, loader)
        for loaded in batches:
            world.heartbeat.tick()
            share.samples += len(loaded.micro_batch.samples)
            share.unreadable += loaded.unreadable.values()
            outcome = None if loaded.batch is None else self._pass(loaded, loader, share, recurrent)
            if self._groups and self._ends_group(loaded, loader):
                outcome = self._groups.outcome()
            if outcome is not None:
                self._add(share, int(loaded.micro_batch.samples[0]), outcome)
            if observe and outcome is not None:
                observe(loaded, outcome)
        world.marks.record("data")
        if give_up():
            return None
        share.sums = {
            name: value.cpu().numpy() if getattr(value, "ndim", 0) else float(value)
            for name, value in share.sums.items()
        }
        share.states = self._stateful.own_states()
        return share

    def _pass(self, loaded: Loaded, loader: Loader, share: _Share, recurrent: RecurrentState) -> Outcome | None:
        world = self.world
        is_first = not self._has_begun
        self._has_begun = True
        share.fingerprint += _fingerprint(loader, loaded)
        world.marks.record("evaluation")
        seed_micro_batch(loaded.micro_batch, world)
        batch = loaded.batch
        if self._examiner:
            with world.slow_start() if is_first else nullcontext():
                batch, records = self._examine(self._prompts(loaded))
            share.examined.append((int(loaded.micro_batch.samples[0]), records))
        batch = loader.finish(world.upload(self._arrange(batch)))
        is_checked = self._mean_check.is_due
        if is_checked:
            self._mean_check.before_forward(batch, len(loaded.samples))
        with autocast(self.precision, world.device), world.slow_start() if is_first else nullcontext():
            if self._groups:
                self._groups.add(batch, len(loaded.samples))
                return None
            outcome = self._task(self._model, batch, recurrent.before(loaded.micro_batch))
        if is_checked:
            self._mean_check.before_backward(outcome)
            self._mean_check.after_backward()
        recurrent.after(loaded.micro_batch, recurrent.cleaned(outcome.state))
        return outcome

    def _prompts(self, loaded: Loaded) -> Prompts:
        """A prompt has the same noise in every validation, so that only the model makes a difference."""
        return Prompts(loaded.batch, [derive(self._config.seed, "answer", int(index)) for index in loaded.samples])

    def _examine(self, prompts: Prompts | None) -> tuple[Any, list[Any]]:
        assert self._examiner
        with autocast(self.precision, self.world.device):
            return self._examiner.examine(self._model, prompts, self._moment)

    def _ends_group(self, loaded: Loaded, loader: Loader) -> bool:
        if loader.split.is_stream:
            return True
        stop = int(loaded.micro_batch.samples[-1]) + 1
        return stop == len(loader.split) or stop % self._groups.size == 0  # type: ignore[union-attr]

    def _batches(self, loader: Loader, give_up: Callable[[], bool], config: Config) -> Iterator[Loaded]:
        world = self.world
        shape = self._parts.info.input_shape
        group = self._groups.size if self._groups else None
        if isinstance(loader, StreamLoader):
            return loader.read_through(group or evaluation_batch_size(config.train, shape, world.on_gpu), give_up)
        rank, ranks = (world.rank, world.size) if self._is_shared else (0, 1)
        micro_batches = evaluation_micro_batches(
            loader.split, config.train, config.seed, rank, ranks, shape, world.on_gpu, group
        )
        return itertools.takewhile(lambda _: not give_up(), loader.read(micro_batches))

    def _in_lockstep(self, batches: Iterator[Loaded], loader: Loader) -> Iterator[Loaded]:
        """Yield the batches, and make a pass over padding whenever only other ranks have one."""
        world = self.world
        first = first_in_evaluation(loader.split, self._config, world.rank, world.size)
        padding = Padding(self._parts, loader, first, world)
        while True:
            loaded = next(batches, None)
            if world.all_agree(loaded is None):
                return
            if loaded:
                yield loaded
            if not loaded or loaded.batch is None:
                if self._examiner:
                    self._examine(None)
                with padding.applied(), self._stateful.unchanged(), autocast(self.precision, world.device):
                    batch = loader.finish(padding.batch())
                    if self._groups:
                        self._groups.add(batch, None)
                    else:
                        self._task(self._model, batch, None)

    def _add(self, share: _Share, place: int, outcome: Outcome) -> None:
        figures = dict(outcome.metrics or {})
        if outcome.loss is not None:
            figures["loss"] = outcome.loss
        # A figure that only some batches have is a mean over those.
        divisors = {name + _DIVISOR: outcome.weight if name == "loss" else outcome.count for name in figures}
        for name, value in {**figures, **divisors, "count": outcome.count}.items():
            share.sums[name] = share.sums[name] + (value.double() if isinstance(value, Tensor) else value)
        if outcome.per_sample:
            share.per_sample.append((place, tree_map_only(Tensor, Tensor.cpu, dict(outcome.per_sample))))
        self._stateful.after_batch(place, outcome.scored)

    def _summarize(self, shares: list[_Share]) -> Metrics:
        names = dict.fromkeys(name for share in shares for name in share.sums)
        totals = {name: _total([share.sums[name] for share in shares if name in share.sums]) for name in names}
        if not (count := totals.pop("count", 0.0)):
            raise UserError("evaluation found nothing to score: every sample is unreadable or ignored. Check the data.")
        means = {}
        for name in sorted((name for name in totals if not name.endswith(_DIVISOR)), key=lambda name: name != "loss"):
            # What is only for `summarize` may be combined there, and so needs a common divisor.
            divisor = count if name.startswith("_") else totals[name + _DIVISOR]
            means[name] = totals[name] / divisor if divisor else math.nan
        means.update(self._stateful.merged([share.states for share in shares]))
        batches = sorted((pair for share in shares for pair in share.per_sample), key=lambda pair: pair[0])
        per_sample = {name: _joined([own[name] for _, own in batches]) for name in (batches[0][1] if batches else ())}
        means.update({str(name): float(value) for name, value in self._task.summarize(means, per_sample).items()})
        if self._examiner:
            examined = sorted((pair for share in shares for pair in share.examined), key=lambda pair: pair[0])
            means.update(self._examiner.summarize([record for _, records in examined for record in records]))
        reported = {name: value for name, value in means.items() if not name.startswith("_")}
        return {**reported, "count": int(count) if count.is_integer() else count}


def first_in_evaluation(split: OpenSplit, config: Config, rank: int, ranks: int) -> MicroBatch:
    """The rank's first micro-batch, or rank 0's if it has none. A stream offers two samples that it has read ahead."""
    if split.is_stream:
        return MicroBatch(0, 0, np.arange(2), 0)
    own, first = (evaluation_micro_batches(split, config.train, config.seed, each, ranks) for each in (rank, 0))
    return next(itertools.chain(own, first))


def _fingerprint(loader: Loader, loaded: Loaded) -> int:
    if loader.split.sample_keys:
        return sum(loader.split.sample_keys(loaded.micro_batch.samples).tolist())
    return fingerprint(
        load(loader.split, loaded.micro_batch).batch if loader.regular else loaded.batch, len(loaded.samples)
    )


def _total(values: list[Any]) -> Any:
    are_finite = all(isinstance(value, float) and math.isfinite(value) for value in values)
    return math.fsum(values) if are_finite else sum(values)


def _joined(parts: list[Any]) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else [entry for part in parts for entry in part]

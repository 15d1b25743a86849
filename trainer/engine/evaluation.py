"""Exact evaluation: each sample scored once, by the bare model, with float64 sums that are added up once."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config import Config
from trainer.distributed.devices import autocast
from trainer.distributed.world import World
from trainer.engine.fingerprint import fingerprint
from trainer.engine.modes import evaluation_mode
from trainer.engine.recurrent_state import RecurrentState
from trainer.engine.step import seed_slot
from trainer.engine.task import BoundTask
from trainer.errors import UserError, some
from trainer.feed.loaded import Feed, Loaded, load
from trainer.feed.plan import evaluation_slots
from trainer.protocols import DataInfo, Outcome

Metrics = dict[str, float]


def refuse_too_many_unreadable(count: int, reasons: list[str], limit: int) -> None:
    if count > limit:
        raise UserError(
            f"{count} samples could not be read, more than loader.max_unreadable={limit}: {some(reasons, 3)}. "
            "Repair or remove them, or raise the limit."
        )


@dataclass
class Evaluator:
    model: nn.Module
    task: BoundTask
    config: Config
    precision: str
    world: World
    info: DataInfo
    fingerprint: int = 0  # of the split that was scored last
    _has_begun: bool = False

    def score(
        self,
        feed: Feed,
        observe: Callable[[Loaded, Outcome], None] | None = None,
        give_up: Callable[[], bool] = bool,
    ) -> Metrics | None:
        """The same metrics on every rank; None on all if any rank gave up."""
        self.world.beacon.enter("evaluation")
        with evaluation_mode(self.model):
            parts = self.world.all_gather_object(self._sum_own_share(feed, observe, give_up))
        if any(part is None for part in parts):
            return None
        totals: dict[str, list[float]] = defaultdict(list)
        unreadable: list[str] = []
        for sums, reasons, _ in filter(None, parts):
            unreadable += reasons
            for name, value in sums.items():
                totals[name].append(value)
        self.fingerprint = sum(part[2] for part in parts if part) % 2**62
        refuse_too_many_unreadable(len(unreadable), unreadable, self.config.loader.max_unreadable)
        metrics = self._means({name: _add(values) for name, values in totals.items()})
        return {**metrics, "unreadable": len(unreadable)} if unreadable else metrics

    @torch.no_grad()
    def sample_text(self) -> str | None:
        """What the task shows of the model, such as a language model's sample."""
        if not self.task.show:
            return None
        with evaluation_mode(self.model):
            return self.task.show(self.model)

    @torch.no_grad()
    def _sum_own_share(
        self, feed: Feed, observe: Callable[[Loaded, Outcome], None] | None, give_up: Callable[[], bool]
    ) -> tuple[dict[str, float], list[str], int] | None:
        world, recurrent = self.world, RecurrentState(feed.split.stream_count, self.world)
        sums: dict[str, Any] = defaultdict(float)
        unreadable: list[str] = []
        seen = 0
        slots = evaluation_slots(
            feed.split, self.config.train, self.config.seed, world.rank, world.size, self.info.input_shape, world.on_gpu
        )
        for loaded in feed.read(slots):
            if give_up():
                return None
            world.beacon.tick()
            unreadable += loaded.unreadable.values()
            if loaded.batch is None:
                continue
            seen += fingerprint(
                load(feed.split, loaded.slot).batch if feed.regular else loaded.batch, len(loaded.samples)
            )
            world.marks.record("evaluation")
            seed_slot(loaded.slot, world)
            batch = feed.finish(world.upload(loaded.batch))
            with autocast(self.precision, world.device), nullcontext() if self._has_begun else world.slow_start():
                outcome = self.task(self.model, batch, recurrent.before(loaded.slot))
            self._has_begun = True
            recurrent.after(loaded.slot, recurrent.cleaned(outcome.state))
            figures = {"loss": outcome.loss, "count": outcome.count, "_weight": outcome.weight}
            for name, value in {**(outcome.metrics or {}), **figures}.items():
                sums[name] = sums[name] + (value.double() if isinstance(value, Tensor) else value)
            if observe:
                observe(loaded, outcome)
        world.marks.record("data")
        return {name: float(value) for name, value in sums.items()}, unreadable, seen

    def _means(self, totals: dict[str, float]) -> Metrics:
        count, weight, loss = (totals.pop(name, 0.0) for name in ("count", "_weight", "loss"))
        if not count:
            raise UserError("evaluation found nothing to score: every sample is unreadable or ignored. Check the data.")
        means = {
            "loss": loss / weight if weight else math.nan,
            **{name: total / count for name, total in totals.items()},
        }
        means.update({str(name): float(value) for name, value in self.task.summarize(means).items()})
        return {**means, "count": int(count) if count.is_integer() else count}


def _add(values: list[float]) -> float:
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)

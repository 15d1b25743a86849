"""Takes some steps of a job, and keeps of each its loss and a sketch of every gradient."""

import functools
import math
import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.parallel.buffers import Buffers, Snapshot
from trainer.step.observer import StepObserver
from trainer.storage.shard_files import span
from trainer.training.trainer import Trainer
from trainer.trials.calm import calm
from trainer.trials.sketches import Sketcher, Sketches


@dataclass
class StepRecord:
    """What one step has computed. It is the same on all ranks."""

    number: int
    loss: float
    gradient_norm: float
    is_skipped: bool
    gradients: Sketches
    weights: Sketches  # after the update; empty if the weights are held


class Recording(StepObserver):
    """With `holds_weights`, every pass starts from the same weights and buffers, with dropout turned off."""

    def __init__(self, holds_weights: bool) -> None:
        self.holds_weights = holds_weights
        self.has_drawn = False  # the job has drawn random numbers for a whole micro-batch, on this rank
        self._sketch = Sketcher()
        self._gradients: dict[str, Tensor] = {}  # a graph writes to these tensors
        self._shards: dict[str, tuple[int, int]] = {}  # this rank's first row of a parameter, and the number of all
        self._buffers_before: Snapshot = []
        self._generators: Any = None

    def record(self, trainer: Trainer, last_step: int) -> list[StepRecord]:
        self._trainer = trainer
        self._buffers = Buffers(trainer.parts.modules)
        if sharding := trainer.parts.sharding:
            rows = {name: len(parameter) for name, parameter in sharding.names.items()}
            self._shards = {name: (span(n, sharding.number, sharding.count)[0], n) for name, n in rows.items()}
        split = trainer.loaders["train"].split
        if self.holds_weights and not trainer.session.worker_count and not split.is_stream:  # workers get a pickle
            split.collate_samples = functools.partial(self._noting_draws, split.collate_samples)
            if split.get_samples:
                split.get_samples = functools.partial(self._noting_draws, split.get_samples)
        self._begin_step()
        records = []
        for result in trainer.rehearse(last_step):
            loss = result.loss_sum / result.weight if result.weight else math.nan
            weights = {} if self.holds_weights else self._sketch_all(trainer.state.trained)
            gradients = self._gathered(self._gradients)
            number = trainer.progress.step
            records.append(
                StepRecord(number, loss, result.gradient_norm, result.skipped, gradients, self._gathered(weights))
            )
            self._begin_step()
        return records

    def _begin_step(self) -> None:
        self._buffers_before = []
        for sketch in self._gradients.values():
            sketch.zero_()
        if self.holds_weights:
            calm(self._trainer.parts.modules)

    def before_pass(self) -> None:
        if not self.holds_weights:
            return
        if self._buffers_before:
            self._buffers.restore(self._buffers_before)
        else:
            self._buffers_before = self._buffers.snapshot()
        self._generators = self._read_generators()

    @torch.no_grad()
    def before_update(self, trained: dict[str, nn.Parameter], divisor: Tensor) -> None:
        if self.holds_weights:
            self.has_drawn |= self._generators != self._read_generators()
            self._buffers.restore(self._buffers_before)
        gradients = {name: parameter.grad for name, parameter in trained.items() if parameter.grad is not None}
        for name, sketch in self._sketch_all(gradients).items():
            if name not in self._gradients:
                self._gradients[name] = torch.zeros_like(sketch)
            self._gradients[name].addcdiv_(sketch, divisor.float())  # several phases may train a parameter

    @torch.no_grad()
    def _sketch_all(self, tensors: dict[str, Any]) -> dict[str, Tensor]:
        return {name: self._sketch(tensor, *self._shards.get(name, ())) for name, tensor in tensors.items()}

    def _gathered(self, own: dict[str, Tensor]) -> Sketches:
        """Add up the shards of one copy of the model. Of all else, take rank 0's."""
        world = self._trainer.world
        values = torch.stack(list(own.values())).tolist() if own else []
        everyones = world.all_gather_object(dict(zip(own, values, strict=True)))
        holders = everyones[: self._trainer.parts.shard_ranks]
        return {
            name: np.sum([each[name] for each in holders] if name in self._shards else [first], 0)
            for name, first in everyones[0].items()
        }

    def _noting_draws(self, work: Callable[[Any], Any], samples: Any) -> Any:
        before = self._read_generators(with_gpu=False)
        result = work(samples)
        self.has_drawn |= before != self._read_generators(with_gpu=False)
        return result

    def _read_generators(self, with_gpu: bool = True) -> Any:
        states = [torch.get_rng_state()]
        if with_gpu and self._trainer.world.on_gpu:
            states.append(torch.cuda.get_rng_state(self._trainer.world.device))
        return random.getstate(), pickle.dumps(np.random.get_state()), [state.numpy().tobytes() for state in states]

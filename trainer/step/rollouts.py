"""Has the model answer a step's prompts, which gives the step its passes."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from trainer.assembly.memory.pass_limits import PassLimits
from trainer.assembly.modes import evaluation_mode
from trainer.assembly.parts import Parts
from trainer.config.schema import TrainConfig
from trainer.device.choice import autocast
from trainer.interfaces.rollouts import Moment, OnPolicy, Prompts, Rollout, RolloutRequest
from trainer.loader.base import Loaded
from trainer.loader.sampler import BatchSampler
from trainer.loader.seeds import derive
from trainer.parallel.strategy import Strategy
from trainer.step.types import Prepared, PreparedStep

log = logging.getLogger(__name__)

_IDLE_STEPS = 5  # so many steps in a row with nothing to learn are no accident


class RolloutAbandoned(Exception):
    """Raised by all ranks when one is to stop. A whole step could take longer than a scheduler waits for the save."""


@dataclass(kw_only=True)
class Rollouts:
    """The BatchStage of a task that learns from the model's own answers. It keeps nothing from step to step."""

    on_policy: OnPolicy
    parts: Parts
    strategy: Strategy
    sampler: BatchSampler
    limits: PassLimits
    config: TrainConfig
    precision: str
    pads: bool  # all ranks must make equally many passes
    gives_up: Callable[[], bool]
    _idle_steps: int = 0

    def begin(self, step: int, micro_batches: list[Loaded], passes: int) -> PreparedStep:
        world = self.strategy.world
        self.strategy.zero_grad()  # the cache can use the gradients' memory
        world.enter("sampling")
        rollout = self._roll_out(step, micro_batches)
        prepared = []
        for loaded, own in zip(micro_batches, rollout.passes, strict=True):
            prepared += [Prepared(loaded._replace(batch=batch), None, tokens, count) for batch, tokens, count in own]
        world.enter("reduce")
        reports = world.all_gather_object((self.gives_up(), rollout.failure, rollout.has_signal, len(prepared)))
        stops, failures, signals, counts = zip(*reports, strict=True)
        if any(stops):
            raise RolloutAbandoned
        for failure in filter(None, failures):
            raise failure
        self._note_signal(any(signals))
        passes = max(counts) if self.pads else len(prepared)
        return PreparedStep(prepared, max(passes, 1), rollout.figures, rollout.text)

    @torch.no_grad()
    def _roll_out(self, step: int, micro_batches: list[Loaded]) -> Rollout:
        seeds = self._seeds(step)
        epoch_steps = self.sampler.steps_per_epoch
        request = RolloutRequest(
            prompts=[Prompts(loaded.batch, seeds[loaded.micro_batch.index]) for loaded in micro_batches],
            moment=Moment(step, self.config.total_steps(epoch_steps), step / epoch_steps),
            keeps_apart=self.config.invariant,
            cache_tokens=self.limits.cache_tokens,
            pass_tokens=self.limits.tokens,
            gives_up=self.gives_up,
        )
        with evaluation_mode(self.parts.model), autocast(self.precision, self.strategy.world.device):
            return self.on_policy.roll_out(self.parts.model, request)

    def _seeds(self, step: int) -> list[list[int]]:
        """Return the seeds of each micro-batch's prompts. A prompt that the step has twice gets two."""
        copies: Counter[int] = Counter()
        seeds = []
        for micro_batch in self.sampler.micro_batches(step):
            own = []
            for index in micro_batch.samples.tolist():
                own.append(derive(micro_batch.step_seed, "prompt", index, copies[index]))
                copies[index] += 1
            seeds.append(own)
        return seeds

    def _note_signal(self, has_signal: bool) -> None:
        self._idle_steps = 0 if has_signal else self._idle_steps + 1
        if self._idle_steps == _IDLE_STEPS:
            log.warning(
                "in %d steps, all answers to each prompt got the same reward or none, so the model learns nothing. "
                "Look at train/answers in TensorBoard: the task may be too hard, too easy, or cut off.",
                _IDLE_STEPS,
            )

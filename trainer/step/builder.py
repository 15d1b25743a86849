"""Builds all that depends on which parameters are trained, and builds it again when users' code changes that."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from trainer.assembly.memory.pass_limits import PassLimits
from trainer.assembly.optimizer import build_optimizer, build_scheduler
from trainer.assembly.parts import Parts
from trainer.assembly.placement import compiles_blocks
from trainer.assembly.task import BoundTask
from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.interfaces.phases import Phases
from trainer.loader.base import Loader
from trainer.loader.sampler import BatchSampler, MicroBatch
from trainer.optim.schedule import Schedule
from trainer.parallel.ddp import DDPStrategy
from trainer.parallel.fsdp import FSDPStrategy
from trainer.parallel.invariant import InvariantStrategy
from trainer.parallel.strategy import ModelWithLoss, Strategy
from trainer.parallel.sync_batchnorm import sync_norms
from trainer.parallel.world import World
from trainer.protocols import WholeBatch
from trainer.state.train_state import TrainState
from trainer.step.cuda_graph.graphed_step import GraphedStep
from trainer.step.first_gradients import FirstGradients
from trainer.step.host import DeviceHalf, TrainStep
from trainer.step.mean_check import MeanCheck
from trainer.step.memory_guard import MemoryGuard
from trainer.step.padding import Padding
from trainer.step.whole_batch import Coupling

log = logging.getLogger(__name__)


@dataclass
class StepBuilder:
    parts: Parts
    loader: Loader
    sampler: BatchSampler
    first: MicroBatch  # its samples serve as padding
    finish_batch: Callable[[Any], Any]
    mean_check: MeanCheck
    sparse: set[nn.Parameter]
    config: Config
    precision: str
    world: World
    limits: PassLimits
    _built: ExitStack = field(default_factory=ExitStack)
    _padding: Padding | None = None
    _has_rebuilt: bool = False
    _coupling: Coupling | None = None

    def strategy(self, task: BoundTask | None = None) -> Strategy:
        """`task` is a phase's, if the job has phases."""
        parts, config, world = self.parts, self.config, self.world
        if isinstance(parts.task.source, WholeBatch):
            if self.loader.split.stream_count:
                raise UserError("a WholeBatch carries no recurrent state. Give it a dataset with no stream_count.")
            self._coupling = Coupling(parts, self.finish_batch, self.mean_check, self.precision, world)
            task = replace(parts.task, source=self._coupling)
        trained = list(parts.trained().values())
        replica = ModelWithLoss(parts.model, trained, task or parts.task, config, world, compiles_blocks(parts, config))
        strategy: Strategy
        if parts.sharding:
            strategy = FSDPStrategy(replica, parts.trained(), parts.modules, parts.sharding, world)
        elif config.train.invariant:
            most_micro_batches = math.ceil(self.sampler.batch_size / self.sampler.micro_batch_size)
            strategy = InvariantStrategy(replica, parts.modules, most_micro_batches, world)
        else:
            strategy = DDPStrategy(replica, parts.modules, config, world)
        self._built.callback(strategy.close)
        return strategy

    def optimizer(self, members: dict[str, nn.Parameter]) -> Any:
        return build_optimizer(self.parts, members, self.config, self.world, self.sparse)

    def step(self, state: TrainState) -> Any:
        parts, config, world = self.parts, self.config, self.world
        watched = {} if state.strategy.checks_gradients else state.trained
        first = FirstGradients(watched, parts.held(), config.distributed.find_unused_parameters)
        self._built.callback(first.close)
        device_half = DeviceHalf(state, self.finish_batch, first, self.mean_check, config, self.precision, world)
        graphed = GraphedStep(device_half, state, parts.task, self.sampler, self.loader, config, world)
        self._built.callback(graphed.release)
        if world.size > 1 and (
            self._coupling or state.strategy.equal_passes or parts.equal_passes or sync_norms(parts.modules)
        ):
            self._padding = self._padding or Padding(parts, self.loader, self.first, world)
        schedule = Schedule(config.schedule, state.steps_per_epoch, config.train.total_steps(state.steps_per_epoch))
        return TrainStep(
            state,
            device_half,
            graphed,
            self.sampler,
            schedule,
            self._padding,
            world,
            parts.arranger(),
            self._coupling,
            self.limits.recomputing,
            MemoryGuard(self.limits, state.strategy, world) if self._can_repeat_steps(state) else None,
        )

    def _can_repeat_steps(self, state: TrainState) -> bool:
        """Whether a step that ran out of memory can be taken again. Otherwise the job ends, and restarts smaller."""
        parts, config = self.parts, self.config
        if not self.limits.tokens or config.train.invariant or state.stream or isinstance(parts.task.source, Phases):
            return False
        # Only the trainer's own collectives can be completed for a pass that has failed.
        has_others = self._coupling or parts.calls_collectives or sync_norms(parts.modules)
        return self.world.size == 1 or not (has_others or config.distributed.find_unused_parameters)

    def rebuild(self, state: TrainState, old: Any) -> Any:
        """Bring the state in line with the sampler and the parameters trained now. All ranks must call it."""
        self.close()
        with self.world.slow_start():
            state.strategy = self.strategy()
            state.trained = {name: state.strategy.own(parameter) for name, parameter in self.parts.trained().items()}
            self._renew_optimizer(state, state.freezing.optimized())
        step = self.step(state)
        step.graphed.replayed_steps = old.graphed.replayed_steps
        return step

    def announce_trained(self, state: TrainState) -> None:
        size = sum(parameter.numel() for parameter in self.parts.trained().values())
        message = f"from step {state.progress.step + 1} on, {size:,} parameters are trained"
        log.info(message, extra={"file_only": self._has_rebuilt})  # a hook may do this in every step
        self._has_rebuilt = True

    def _renew_optimizer(self, state: TrainState, members: dict[str, nn.Parameter]) -> None:
        if len(members) <= state.optimizer.size:
            return
        optimizer = self.optimizer(members)
        optimizer.take_over(state.optimizer)
        scheduler = build_scheduler(self.config, optimizer, state.steps_per_epoch, has_val=True)
        if scheduler and state.scheduler:
            scheduler.take_over(state.scheduler)
        state.optimizer, state.scheduler = optimizer, scheduler

    def close(self) -> None:
        self._built.close()

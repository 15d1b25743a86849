"""Builds all that depends on which parameters are trained, and builds it again when users' code changes that."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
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
from trainer.optim.optimizer import Optimizer
from trainer.optim.schedule import Schedule
from trainer.optim.torch_schedule import TorchSchedule
from trainer.parallel.buffers import Buffers
from trainer.parallel.ddp import DDPStrategy
from trainer.parallel.fsdp import FSDPStrategy
from trainer.parallel.invariant import InvariantStrategy
from trainer.parallel.strategy import ModelWithLoss, Strategy
from trainer.parallel.sync_batchnorm import sync_norms
from trainer.parallel.world import World
from trainer.protocols import WholeBatch
from trainer.state.train_state import OptimizerState, TrainState
from trainer.step.cuda_graph.graphed_step import GraphedStep
from trainer.step.device import DeviceHalf
from trainer.step.first_gradients import FirstGradients
from trainer.step.host import TrainStep
from trainer.step.mean_check import MeanCheck
from trainer.step.memory_guard import MemoryGuard
from trainer.step.observer import StepObserver
from trainer.step.padding import Padding
from trainer.step.rollouts import Rollouts
from trainer.step.types import BatchStage, Step
from trainer.step.whole_batch import CoupledTask, Coupling


@dataclass(kw_only=True)
class StepInputs:
    """What a step is built from, besides the state."""

    parts: Parts
    config: Config
    precision: str
    world: World
    loader: Loader
    sampler: BatchSampler
    limits: PassLimits
    first: MicroBatch  # its samples serve as padding
    finish_batch: Callable[[Any], Any]
    sparse: set[nn.Parameter]  # the weights of embeddings that asked for sparse gradients
    gives_up: Callable[[], bool]  # whether this rank wants to stop without finishing its rollout
    observer: StepObserver | None = None


class StepBuilder:
    """Builds the strategy, then the optimizer, and then the step. Each needs the one before it."""

    _optimizer: Optimizer

    def __init__(self, inputs: StepInputs, task: BoundTask | None = None) -> None:
        """`task` is a phase's, if the job has phases."""
        self.inputs = inputs
        self._task = task or inputs.parts.task
        self._mean_check = MeanCheck(replace(inputs.parts, task=self._task), inputs.precision, inputs.world.device)
        self._built = ExitStack()
        self._padding: Padding | None = None
        self._coupled: CoupledTask | None = None

    def strategy(self) -> Strategy:
        inputs = self.inputs
        parts = inputs.parts
        replica = ModelWithLoss(
            parts.model,
            list(parts.trained().values()),
            self._task_of_passes(),
            config=inputs.config,
            world=inputs.world,
            compiles_blocks=compiles_blocks(parts, inputs.config),
        )
        strategy: Strategy
        if parts.sharding:
            strategy = FSDPStrategy(replica, parts.trained(), parts.modules, parts.sharding, inputs.world)
        elif inputs.config.train.invariant:
            most_micro_batches = math.ceil(inputs.sampler.batch_size / inputs.sampler.micro_batch_size)
            if rollouts := parts.task.built_in.needs.rollouts:  # each answer may have a pass of its own
                most_micro_batches = inputs.sampler.batch_size * rollouts.answers
            strategy = InvariantStrategy(replica, parts.modules, most_micro_batches, inputs.world)
        else:
            strategy = DDPStrategy(replica, parts.modules, inputs.config, inputs.world)
        self._built.callback(strategy.close)
        return strategy

    def _task_of_passes(self) -> BoundTask:
        if not isinstance(self._task.source, WholeBatch):
            return self._task
        if self.inputs.loader.split.stream_count:
            raise UserError("a WholeBatch carries no recurrent state. Give it a dataset with no stream_count.")
        self._coupled = CoupledTask(self._task.source, self._mean_check, self.inputs.world)
        return replace(self._task, source=self._coupled)

    def optimizer(self, members: dict[str, nn.Parameter]) -> OptimizerState:
        inputs = self.inputs
        self._optimizer = build_optimizer(inputs.parts, members, inputs.config, inputs.world, inputs.sparse)
        return self._optimizer

    def scheduler(self, has_val: bool) -> TorchSchedule | None:
        """Return the torch scheduler that schedule=custom names."""
        return build_scheduler(self.inputs.config, self._optimizer, self.inputs.sampler.steps_per_epoch, has_val)

    def step(self, state: TrainState) -> Step:
        inputs = self.inputs
        config = inputs.config
        device_half = self._device_half(state)
        graphed = GraphedStep(
            device_half,
            state,
            self._optimizer,
            task=inputs.parts.task,
            sampler=inputs.sampler,
            loader=inputs.loader,
            config=config,
        )
        self._built.callback(graphed.release)
        if self._padding is None and self._needs_equal_passes(state):
            self._padding = Padding(inputs.parts, inputs.loader, inputs.first, inputs.world)
        total_steps = config.train.total_steps(state.steps_per_epoch)
        schedule = Schedule(config.schedule, state.steps_per_epoch, total_steps)
        return TrainStep(
            state=state,
            optimizer=self._optimizer,
            schedule=(inputs.observer and inputs.observer.schedule) or schedule,
            sampler=inputs.sampler,
            device_half=device_half,
            graphed=graphed,
            world=inputs.world,
            arrange=inputs.parts.arranger(),
            padding=self._padding,
            batch_stage=self._batch_stage(state),
            recomputing=inputs.limits.recomputing,
            guard=MemoryGuard(inputs.limits, state.strategy, inputs.world) if self._can_repeat_steps(state) else None,
        )

    def _device_half(self, state: TrainState) -> DeviceHalf:
        inputs = self.inputs
        watched = {} if state.strategy.checks_gradients else state.trained
        first_gradients = FirstGradients(watched, inputs.parts.held(), inputs.config.distributed.find_unused_parameters)
        self._built.callback(first_gradients.close)
        return DeviceHalf(
            state,
            self._optimizer,
            finish_batch=inputs.finish_batch,
            first_gradients=first_gradients,
            mean_check=self._mean_check,
            config=inputs.config.train,
            precision=inputs.precision,
            observer=inputs.observer,
        )

    def _batch_stage(self, state: TrainState) -> BatchStage | None:
        inputs = self.inputs
        if on_policy := inputs.parts.task.built_in.on_policy:
            return Rollouts(
                on_policy=on_policy,
                parts=inputs.parts,
                strategy=state.strategy,
                sampler=inputs.sampler,
                limits=inputs.limits,
                config=inputs.config.train,
                precision=inputs.precision,
                pads=self._padding is not None,
                gives_up=inputs.gives_up,
            )
        if self._coupled is None:
            return None
        return Coupling(
            task=self._coupled,
            replica=state.strategy.replica,
            buffers=Buffers(inputs.parts.modules),
            padding=self._padding,
            finish_batch=inputs.finish_batch,
            precision=inputs.precision,
            seed=inputs.sampler.seed,
            world=inputs.world,
        )

    def _needs_equal_passes(self, state: TrainState) -> bool:
        """Whether each pass holds a collective. A rank with fewer micro-batches would then leave the others waiting."""
        if self.inputs.world.size == 1:
            return False
        return state.strategy.equal_passes or self.inputs.parts.equal_passes or self._has_other_collectives()

    def _has_other_collectives(self) -> bool:
        """Whether a pass holds collectives besides the strategy's."""
        parts = self.inputs.parts
        return self._coupled is not None or parts.calls_collectives or bool(sync_norms(parts.modules))

    def _can_repeat_steps(self, state: TrainState) -> bool:
        """Whether a step that ran out of memory can be taken again. Otherwise the job ends, and restarts smaller."""
        inputs = self.inputs
        has_phases = isinstance(inputs.parts.task.source, Phases)
        if not inputs.limits.tokens or inputs.config.train.invariant or state.stream or has_phases:
            return False
        if inputs.world.size == 1:
            return True
        # Only the strategy's own collectives can be completed for a pass that has failed.
        return not (self._has_other_collectives() or inputs.config.distributed.find_unused_parameters)

    def rebuild(self, state: TrainState, old: Step) -> Step:
        """Bring the state in line with the sampler and the parameters trained now. All ranks must call it."""
        self.close()
        with self.inputs.world.slow_start():
            state.strategy = self.strategy()
            state.trained = own_parameters(self.inputs.parts, state.strategy)
            self._renew_optimizer(state, state.freezing.optimized())
        step = self.step(state)
        step.graphed.replayed_steps = old.graphed.replayed_steps
        return step

    def _renew_optimizer(self, state: TrainState, members: dict[str, nn.Parameter]) -> None:
        if len(members) <= state.optimizer.size:  # it has every parameter that was ever trained
            return
        optimizer = self.optimizer(members)
        optimizer.take_over(state.optimizer)
        scheduler = self.scheduler(has_val=True)
        if scheduler and state.scheduler:
            scheduler.take_over(state.scheduler)
        state.optimizer = optimizer
        state.scheduler = scheduler

    def use_sampler(self, sampler: BatchSampler) -> None:
        """It takes effect with the next `rebuild`."""
        self.inputs.sampler = sampler

    def close(self) -> None:
        self._built.close()


def own_parameters(parts: Parts, strategy: Strategy) -> dict[str, nn.Parameter]:
    """Return the trained parameters, or if they are sharded, this rank's rows of them."""
    return {name: strategy.own(parameter) for name, parameter in parts.trained().items()}

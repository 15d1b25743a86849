"""A step of several phases. Each is a whole step of its own, with a strategy and an optimizer for its parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from trainer.assembly.task import BoundTask
from trainer.config.schema import Config, OptimizerConfig, ParameterGroup
from trainer.config.value_checks import check
from trainer.device.cuda import map_tensors
from trainer.errors import UserError, some, suggest
from trainer.loader.base import Loaded
from trainer.loader.seeds import derive
from trainer.optim.groups import matching
from trainer.optim.optimizer import Optimizer
from trainer.parallel.strategy import Strategy
from trainer.protocols import Phase
from trainer.state.train_state import TrainState
from trainer.step.builder import StepBuilder
from trainer.step.host import PendingStep, StepResult, TrainStep
from trainer.step.mean_check import MeanCheck


@contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    for parameter in (changed := [parameter for parameter in parameters if parameter.requires_grad]):
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad = True


@dataclass
class _Lane:
    """All that belongs to one phase."""

    phase: Phase
    builder: StepBuilder
    task: BoundTask
    others: list[nn.Parameter]  # the parameters that are frozen while it acts
    strategy: Any = None  # None while all of its parameters are frozen
    optimizer: Any = None
    step: TrainStep = field(init=False)


class PhaseOptimizers:
    """The phases' optimizers as one part of the checkpoint, with keys such as `d/critic.0.weight`."""

    def __init__(self, optimizers: dict[str, Optimizer], size: int) -> None:
        self._optimizers, self.size = optimizers, size

    def take_over(self, old: "PhaseOptimizers") -> None:
        for name, optimizer in old._optimizers.items():
            self._optimizers[name].take_over(optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {f"{name}/{k}": v for name, each in self._optimizers.items() for k, v in each.state_dict().items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if unknown := {key.partition("/")[0] for key in saved} - self._optimizers.keys():
            raise UserError(
                f"the run had the phase or parameter {some(sorted(unknown))}. Give it the task that it had."
            )
        for name, optimizer in self._optimizers.items():
            if own := {key.partition("/")[2]: value for key, value in saved.items() if key.startswith(f"{name}/")}:
                optimizer.load_state_dict(own)


class PhasedStepBuilder(StepBuilder):
    _lanes: tuple[_Lane, ...] = ()

    def _plan(self) -> tuple[_Lane, ...]:
        parts, lanes = self.parts, []
        obstacles = {
            "a sharded model (set distributed.strategy=ddp)": parts.sharding,
            "schedule=custom": self.config.schedule.name == "custom",
            "a dataset that has stream_count": self.loader.split.stream_count,
        }
        if found := [name for name, holds in obstacles.items() if holds]:
            raise UserError(f"a task with phases cannot work with {found[0]}.")
        for phase in parts.task.source.phases:
            patterns = [phase.parameters] if isinstance(phase.parameters, str) else phase.parameters
            key = f"the parameters of phase {phase.name}"
            own = {p for pattern in patterns for p in matching(parts.model, parts.task.trainable, pattern, key)}
            task = BoundTask.of(phase.loss)
            mean_check = MeanCheck(replace(parts, task=task), self.precision, self.world.device)
            feed = parts, self.loader, self.sampler, self.first, self.finish_batch, mean_check, self.sparse
            builder = StepBuilder(*feed, _config_of(phase, self.config), self.precision, self.world, self.limits)
            lanes.append(_Lane(phase, builder, task, [p for p in parts.parameters().values() if p not in own]))
        return tuple(lanes)

    def strategy(self, task: BoundTask | None = None) -> Strategy:
        self._lanes, trained = self._lanes or self._plan(), self.parts.trained()
        in_none = set.intersection(*(set(lane.others) for lane in self._lanes))
        if idle := [name for name, parameter in trained.items() if parameter in in_none]:
            raise UserError(f"no phase trains {some(idle)}. Name it in a phase's parameters, or freeze it.")
        for lane in self._lanes:
            with _frozen(lane.others):
                lane.strategy = lane.builder.strategy(lane.task) if self.parts.trained() else None
            self._built.callback(lane.builder.close)
        if not any(lane.strategy and lane.phase.every == 1 for lane in self._lanes):
            raise UserError("some steps would train nothing. Give every=1 to a phase that has parameters to train.")
        return next(lane.strategy for lane in self._lanes if lane.strategy)

    def optimizer(self, members: dict[str, nn.Parameter]) -> PhaseOptimizers:
        for lane in self._lanes:
            others = set(lane.others)
            with _frozen(lane.others):
                own = {name: parameter for name, parameter in members.items() if parameter not in others}
                lane.optimizer = lane.builder.optimizer(own) if own else None
        return PhaseOptimizers(
            {lane.phase.name: lane.optimizer for lane in self._lanes if lane.optimizer}, len(members)
        )

    def step(self, state: TrainState) -> "PhasedStep":
        for lane in (lanes := [lane for lane in self._lanes if lane.strategy]):
            with _frozen(lane.others):
                own = {"strategy": lane.strategy, "optimizer": lane.optimizer, "trained": self.parts.trained()}
                lane.step = lane.builder.step(replace(state, **own, ema=None, stream=None))
        return PhasedStep(state, lanes)


def _config_of(phase: Phase, config: Config) -> Config:
    changes = dict(phase.optimizer) if isinstance(phase.optimizer, Mapping) else None
    if changes is None:
        raise UserError(f'the optimizer of phase {phase.name} must be a dict of changes, such as {{"lr": 0.001}}.')
    known = vars(OptimizerConfig()).keys() - {"freeze", "unfreeze"}
    if unknown := [key for key in changes if key not in known]:
        raise UserError(f"the optimizer of phase {phase.name} has no key {unknown[0]}. {suggest(unknown[0], known)}")
    kind = changes.get("name", config.optimizer.name)
    applies = {"sgd": ("momentum", "nesterov"), "adamw": ("betas", "eps")}
    stray = [key for name, keys in applies.items() if name != kind for key in keys if key in changes]
    if stray or kind not in (*applies, config.optimizer.name):
        what = f"{stray[0]} means nothing to optimizer={kind}" if stray else "its optimizer's name must be sgd or adamw"
        raise UserError(f"in phase {phase.name}, {what}.")
    try:
        changes |= {"groups": [ParameterGroup(**group) for group in changes["groups"]]} if "groups" in changes else {}
        train = replace(config.train, clip_norm=phase.clip_norm or config.train.clip_norm)
        check(changed := replace(config, optimizer=replace(config.optimizer, **changes), train=train))
    except (UserError, TypeError) as error:
        raise UserError(f"in phase {phase.name}, {error}") from None
    return changed


class PhasedStep:
    def __init__(self, state: TrainState, lanes: list[_Lane]) -> None:
        self._state, self._lanes, first = state, lanes, lanes[0].step
        self.graphed, self._sampler, self._world = first.graphed, first.sampler, first.world

    def __call__(self, step: int, batches: Iterator[Loaded], stop: bool = False, save: bool = False) -> PendingStep:
        state, world, pending = self._state, self._world, dict[str, PendingStep]()
        world.heartbeat.enter("data", step + 1)
        if state.stream:
            state.stream.deal(self._sampler.micro_batches(step))
        held = [next(batches) for _ in self._sampler.dealt(step, world.rank, world.size)]
        for lane in self._lanes:
            if step % lane.phase.every == 0:
                with _frozen(lane.others):
                    own = (_for_phase(loaded, lane.phase.name) for loaded in held)
                    try:
                        pending[lane.phase.name] = lane.step(step, own, stop, save)
                    except UserError as error:
                        raise UserError(f"in phase {lane.phase.name}, {error}") from None
        if state.ema:
            state.ema.set_decay(step)
            state.ema.update()
        return next(iter(pending.values()))._replace(result=lambda: self._merged(pending))

    def _merged(self, pending: dict[str, PendingStep]) -> StepResult:
        """The step's loss is the sum of the means of the phases that were not skipped."""
        results, metrics = {name: each.result() for name, each in pending.items()}, dict[str, Any]()
        taken = {name: result for name, result in results.items() if not result.skipped}
        for name, result in taken.items():
            metrics |= {f"{name}/{key}": pair for key, pair in result.own_metrics.items()}
            if self._world.rank == 0:  # these are the same on all ranks
                metrics[f"{name}/loss"] = result.loss_sum, result.weight
                metrics |= {f"{name}/lr": (pending[name].lr, 1), f"{name}/grad_norm": (result.gradient_norm, 1)}
        return replace(
            next(iter((taken or results).values())),
            loss_sum=sum(result.loss_sum / result.weight for result in taken.values()),
            weight=1.0,
            own_metrics=metrics,
            phases=tuple((lane.phase, results[lane.phase.name]) for lane in self._lanes if lane.phase.name in results),
        )


def _for_phase(loaded: Loaded, name: str) -> Loaded:
    """Each phase draws numbers of its own, and gets a batch that no other has changed."""
    micro_batch = replace(loaded.micro_batch, step_seed=derive(loaded.micro_batch.step_seed, name))
    return loaded._replace(micro_batch=micro_batch, batch=map_tensors(Tensor.clone, loaded.batch))

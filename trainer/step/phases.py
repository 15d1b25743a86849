"""A step of several phases. Each is a whole step of its own, with a strategy and an optimizer for its parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from trainer.assembly.task import BoundTask
from trainer.config.schema import Config, OptimizerConfig, ParameterGroup
from trainer.config.value_checks import check
from trainer.device.cuda import map_tensors
from trainer.errors import UserError, some, suggest
from trainer.loader.base import Loaded
from trainer.loader.sampler import BatchSampler
from trainer.loader.seeds import derive
from trainer.optim.groups import matching
from trainer.parallel.strategy import Strategy
from trainer.protocols import Phase
from trainer.state.train_state import OptimizerState, TrainState
from trainer.step.builder import StepBuilder, StepInputs
from trainer.step.host import own_micro_batches
from trainer.step.types import PendingStep, Step, StepResult

_KEYS_OF_OPTIMIZERS = {"sgd": ("momentum", "nesterov"), "adamw": ("betas", "eps")}


@contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    changed = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in changed:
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
    others: list[nn.Parameter]  # the parameters that are frozen while it acts
    strategy: Strategy | None = None  # None while all of its parameters are frozen
    optimizer: OptimizerState | None = None


class PhaseOptimizers:
    """The phases' optimizers as one part of the checkpoint, with keys such as `d/critic.0.weight`."""

    def __init__(self, optimizers: dict[str, OptimizerState], size: int) -> None:
        self._optimizers = optimizers
        self.size = size

    def take_over(self, old: "PhaseOptimizers") -> None:
        for name, optimizer in old._optimizers.items():
            self._optimizers[name].take_over(optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {
            f"{name}/{key}": value
            for name, optimizer in self._optimizers.items()
            for key, value in optimizer.state_dict().items()
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if unknown := {key.partition("/")[0] for key in saved} - self._optimizers.keys():
            raise UserError(
                f"the run had the phase or parameter {some(sorted(unknown))}. Give it the task that it had."
            )
        for name, optimizer in self._optimizers.items():
            if own := {key.partition("/")[2]: value for key, value in saved.items() if key.startswith(f"{name}/")}:
                optimizer.load_state_dict(own)


class PhasedStepBuilder(StepBuilder):
    """Builds a task with phases, through an ordinary StepBuilder for each."""

    def __init__(self, inputs: StepInputs) -> None:
        super().__init__(inputs)
        obstacles = {
            "a sharded model (set distributed.strategy=ddp)": inputs.parts.sharding,
            "schedule=custom": inputs.config.schedule.name == "custom",
            "a dataset that has stream_count": inputs.loader.split.stream_count,
        }
        if found := [name for name, holds in obstacles.items() if holds]:
            raise UserError(f"a task with phases cannot work with {found[0]}.")
        self._lanes = [self._lane_of(phase) for phase in inputs.parts.task.source.phases]

    def _lane_of(self, phase: Phase) -> _Lane:
        parts = self.inputs.parts
        patterns = [phase.parameters] if isinstance(phase.parameters, str) else phase.parameters
        own: set[nn.Parameter] = set()
        for pattern in patterns:
            own.update(matching(parts.model, parts.task.trainable, pattern, f"the parameters of phase {phase.name}"))
        inputs = replace(self.inputs, config=_config_of(phase, self.inputs.config))
        others = [parameter for parameter in parts.parameters().values() if parameter not in own]
        return _Lane(phase, StepBuilder(inputs, BoundTask.of(phase.loss)), others)

    def strategy(self) -> Strategy:
        """Build each phase's strategy, and return the first, through which the state is saved."""
        parts = self.inputs.parts
        in_no_phase = set.intersection(*(set(lane.others) for lane in self._lanes))
        if idle := [name for name, parameter in parts.trained().items() if parameter in in_no_phase]:
            raise UserError(f"no phase trains {some(idle)}. Name it in a phase's parameters, or freeze it.")
        for lane in self._lanes:
            with _frozen(lane.others):
                lane.strategy = lane.builder.strategy() if parts.trained() else None
            self._built.callback(lane.builder.close)
        if not any(lane.strategy and lane.phase.every == 1 for lane in self._lanes):
            raise UserError("some steps would train nothing. Give every=1 to a phase that has parameters to train.")
        return next(lane.strategy for lane in self._lanes if lane.strategy)

    def optimizer(self, members: dict[str, nn.Parameter]) -> PhaseOptimizers:
        for lane in self._lanes:
            others = set(lane.others)
            own = {name: parameter for name, parameter in members.items() if parameter not in others}
            with _frozen(lane.others):
                lane.optimizer = lane.builder.optimizer(own) if own else None
        optimizers = {lane.phase.name: lane.optimizer for lane in self._lanes if lane.optimizer}
        return PhaseOptimizers(optimizers, len(members))

    def use_sampler(self, sampler: BatchSampler) -> None:
        super().use_sampler(sampler)
        for lane in self._lanes:
            lane.builder.use_sampler(sampler)

    def scheduler(self, has_val: bool) -> None:
        """Phases take no torch scheduler."""

    def step(self, state: TrainState) -> "PhasedStep":
        steps = []
        for lane in self._lanes:
            if not (lane.strategy and lane.optimizer):
                continue
            with _frozen(lane.others):
                # The EMA and the stream move once in a step, and not in each phase.
                own_state = replace(
                    state,
                    strategy=lane.strategy,
                    optimizer=lane.optimizer,
                    trained=self.inputs.parts.trained(),
                    ema=None,
                    stream=None,
                )
                steps.append((lane, lane.builder.step(own_state)))
        return PhasedStep(state, steps, self.inputs.sampler)


def _config_of(phase: Phase, config: Config) -> Config:
    """Return the job's config with the phase's changes to the optimizer."""
    if not isinstance(phase.optimizer, Mapping):
        raise UserError(f'the optimizer of phase {phase.name} must be a dict of changes, such as {{"lr": 0.001}}.')
    changes = dict(phase.optimizer)
    _check_keys(phase, config.optimizer.name)
    try:
        if "groups" in changes:
            changes["groups"] = [ParameterGroup(**group) for group in changes["groups"]]
        train = replace(config.train, clip_norm=phase.clip_norm or config.train.clip_norm)
        changed = replace(config, optimizer=replace(config.optimizer, **changes), train=train)
        check(changed)
    except (UserError, TypeError) as error:
        raise UserError(f"in phase {phase.name}, {error}") from None
    return changed


def _check_keys(phase: Phase, usual_optimizer: str) -> None:
    known = vars(OptimizerConfig()).keys() - {"freeze", "unfreeze"}
    if unknown := [key for key in phase.optimizer if key not in known]:
        raise UserError(f"the optimizer of phase {phase.name} has no key {unknown[0]}. {suggest(unknown[0], known)}")
    kind = phase.optimizer.get("name", usual_optimizer)
    of_others = [key for name, keys in _KEYS_OF_OPTIMIZERS.items() if name != kind for key in keys]
    if stray := [key for key in of_others if key in phase.optimizer]:
        raise UserError(f"in phase {phase.name}, {stray[0]} means nothing to optimizer={kind}.")
    if kind not in (*_KEYS_OF_OPTIMIZERS, usual_optimizer):
        raise UserError(f"in phase {phase.name}, its optimizer's name must be sgd or adamw.")


class PhasedStep:
    """Takes each phase's step in turn on the same samples, and reports them as one."""

    def __init__(self, state: TrainState, steps: list[tuple[_Lane, Step]], sampler: BatchSampler) -> None:
        self._state = state
        self._steps = steps
        self._sampler = sampler
        self._world = state.strategy.world
        self.graphed = steps[0][1].graphed

    def __call__(self, step: int, batches: Iterator[Loaded], stop: bool = False, save: bool = False) -> PendingStep:
        state = self._state
        self._world.heartbeat.enter("data", step + 1)
        held = list(own_micro_batches(step, batches, self._sampler, state, self._world))
        pending: list[tuple[Phase, PendingStep]] = []
        for lane, take_step in self._steps:
            phase = lane.phase
            if step % phase.every:
                continue
            own = (_for_phase(loaded, phase.name) for loaded in held)
            try:
                with _frozen(lane.others):
                    pending.append((phase, take_step(step, own, stop, save)))
            except UserError as error:
                raise UserError(f"in phase {phase.name}, {error}") from None
        if state.ema:
            state.ema.set_decay(step)
            state.ema.update()
        return pending[0][1]._replace(result=lambda: self._merged(pending))

    def _merged(self, pending: list[tuple[Phase, PendingStep]]) -> StepResult:
        """The step's loss is the sum of the means of the phases that were not skipped."""
        results = []
        taken = []
        metrics: dict[str, tuple[float, float]] = {}
        for phase, step in pending:
            result = step.result()
            results.append((phase, result))
            if result.skipped:
                continue
            taken.append(result)
            metrics |= {f"{phase.name}/{key}": pair for key, pair in result.own_metrics.items()}
            if self._world.rank == 0:  # these are the same on all ranks
                metrics[f"{phase.name}/loss"] = (result.loss_sum, result.weight)
                metrics[f"{phase.name}/lr"] = (step.lr, 1)
                metrics[f"{phase.name}/grad_norm"] = (result.gradient_norm, 1)
        return replace(
            taken[0] if taken else results[0][1],
            loss_sum=sum(result.loss_sum / result.weight for result in taken),
            weight=1.0,
            own_metrics=metrics,
            phases=tuple(results),
        )


def _for_phase(loaded: Loaded, name: str) -> Loaded:
    """Each phase draws numbers of its own, and gets a batch that no other has changed."""
    micro_batch = replace(loaded.micro_batch, step_seed=derive(loaded.micro_batch.step_seed, name))
    return loaded._replace(micro_batch=micro_batch, batch=map_tensors(Tensor.clone, loaded.batch))

"""Decides when the device half of a step is replayed as a CUDA graph, and when it runs eagerly.

NCCL requires that all ranks replay a collective or none does, so all ranks make each choice here together.
"""

import logging
from collections.abc import Callable
from typing import Any

from trainer.assembly.task import BoundTask
from trainer.config.options import is_hub_model, is_option
from trainer.config.schema import Config, flatten
from trainer.device import host
from trainer.device.cuda import blocks_launches
from trainer.errors import UserError, headline
from trainer.loader.base import Loader
from trainer.loader.sampler import BatchSampler
from trainer.optim.optimizer import Optimizer
from trainer.parallel.world import World
from trainer.state.train_state import TrainState
from trainer.step.cuda_graph.attributes import AttributeWatch
from trainer.step.cuda_graph.capture import CapturedStep, Layout
from trainer.step.cuda_graph.capture_check import CaptureCheck
from trainer.step.cuda_graph.replay_check import ReplayCheck
from trainer.step.device import DeviceHalf
from trainer.step.types import Executed, Staged

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 11  # DDP times its first ten iterations with events, and waits for them
_CHECKED_FROM = 8
_KNOWN_LIBRARIES = ("torch.nn.", "torchvision.", "timm.")  # their modules keep no Python state that changes
OWN_CODE = "the model, the task or a hook is your own or the hub's, and may have Python state that no check sees"


def obstacle(config: Config, sampler: BatchSampler, world: World) -> str | None:
    """Return the reason why no step of this job can be replayed, or None."""
    train = config.train
    distributed = config.distributed
    micro_batches = len(sampler.dealt(0, 0, 1))
    obstacles = {
        "train.graph is false": train.graph is False,
        "the job does not run on GPUs": not world.on_gpu,
        "train.fast_paths is false": not train.fast_paths,
        "CUDA_LAUNCH_BLOCKING is set": blocks_launches(),
        "train.activation_checkpointing cannot be captured": train.activation_checkpointing is True,
        "train.invariant cannot be captured": train.invariant,
        "distributed.zero cannot be captured": distributed.zero and world.size > 1,
        "distributed.find_unused_parameters cannot be captured": distributed.find_unused_parameters,
        "distributed.sync_batchnorm cannot be captured": distributed.sync_batchnorm is True and world.size > 1,
        f"train.compile_mode={train.compile_mode} makes graphs of its own": train.compiles_graphs,
        "the job accumulates micro-batches, and so is not bound by launches": micro_batches > world.size,
        "some ranks get no samples": micro_batches < world.size,
        "each micro-batch is padded to a length of its own": sampler.lengths is not None,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _is_known_code(config: Config, loader: Loader) -> bool:
    """Whether all that a step runs is built in, or comes from a library that is known to replay rightly."""
    nodes = flatten({"model": config.model, "task": config.task, "hooks": config.hooks})
    targets = [str(value) for key, value in nodes.items() if key.endswith("._target_")]
    on_device: list[Callable[..., Any]] = [loader.split.finish_on_device]
    if loader.split.resident:
        on_device.append(loader.split.resident.take)
    are_known = [call.__module__.startswith(("trainer.", *_KNOWN_LIBRARIES)) for call in on_device]
    return all(are_known) and all(map(_is_known_target, targets))


def _is_known_target(target: str) -> bool:
    node = {"_target_": target}
    is_built_in = is_option("task", node) or (is_option("model", node) and not is_hub_model(node))
    return is_built_in or target.startswith(_KNOWN_LIBRARIES)


class GraphedStep:
    """Runs the device half eagerly while it warms up, then captures it, checks the capture, and replays it."""

    def __init__(
        self,
        device_half: DeviceHalf,
        state: TrainState,
        optimizer: Optimizer,
        *,
        task: BoundTask,
        sampler: BatchSampler,
        loader: Loader,
        config: Config,
    ) -> None:
        self._device_half = device_half
        self._state = state
        self._optimizer = optimizer
        self._config = config.train
        self._world = state.strategy.world
        self._regular = loader.regular
        self._attributes = AttributeWatch(state.model, task.source, self._world.device)
        self._capture_check = CaptureCheck(self._attributes, self._world.device)
        self._captured: CapturedStep | None = None
        self._layout: Layout | None = None
        self._warm_steps = 0
        self.replayed_steps = 0
        self.given_up = obstacle(config, sampler, self._world) or self._obstacle_in_parts(config, task, loader)
        if self.given_up and config.train.graph is True:
            log.warning("train.graph=true has no effect: %s", self.given_up)

    def _obstacle_in_parts(self, config: Config, task: BoundTask, loader: Loader) -> str | None:
        if self._state.strategy.shard_count > 1:
            return "a sharded step cannot be captured"
        if task.is_composite:
            return "a step with a WholeBatch or with phases cannot be captured"
        if task.built_in.on_policy:
            return "the model's answers differ in length from step to step"
        if self._optimizer.graph_obstacle:
            return self._optimizer.graph_obstacle
        if config.train.graph == "auto" and not _is_known_code(config, loader):
            return OWN_CODE
        return None

    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"replayed_steps": self.replayed_steps}
        if self.given_up or not self.replayed_steps:
            summary["reason"] = self.given_up or "too few steps had a batch of the full size"
        return summary

    def run(self, staged: Staged, complete: bool, reseed: Callable[[], None]) -> Executed:
        """Run a step of the full size. `complete` says that no sample of this rank's micro-batch was skipped."""
        layout = Layout(staged)
        is_warm = self._warm_steps >= _WARM_UP_STEPS
        has_captured_layout = is_warm and self._layout is not None and layout.matches(self._layout)
        is_usual = complete and (has_captured_layout or not is_warm)
        if not self._regular:  # then one rank's batch may be odd, and all ranks must take the same path
            is_usual = self._world.all_agree(is_usual)
        if not is_usual:
            return self._device_half.run([staged])
        if not is_warm:
            return self._warm_up(staged, layout)
        if self._captured and self._hyperparameters != self._optimizer.frozen:
            self.release()
        if not self._captured:
            with self._world.heartbeat.inside("graph"):
                return self._capture_and_check(staged, layout, reseed)
        self.replayed_steps += 1
        self._world.enter("forward", replayed=True)
        with self._world.heartbeat.inside("graph"):
            executed = self._captured.replay(layout)
        self._world.marks.record("data")
        return executed

    def _warm_up(self, staged: Staged, layout: Layout) -> Executed:
        """Take an eager step. The last few are watched for anything that a graph would freeze."""
        self._warm_steps += 1
        if self._warm_steps <= _CHECKED_FROM:
            return self._device_half.run([staged])
        with self._capture_check.watching():
            executed = self._device_half.run([staged])
        problem = self._capture_check.problem
        if not problem and self._layout is not None and not layout.matches(self._layout):
            problem = "the batches' shapes or Python values change"
        layout.tensors = []  # only its form is compared, so the batch may be freed
        self._layout = layout
        if problem := self._world.first_problem(problem):
            if self._config.graph is True:
                raise UserError(
                    f"train.graph=true cannot work, since {problem}. A graph repeats one step's operations and runs "
                    "no Python. Change that, or set train.graph=auto."
                )
            self._give_up(problem)
        return executed

    def _capture_and_check(self, staged: Staged, layout: Layout, reseed: Callable[[], None]) -> Executed:
        """Capture and replay the step, undo that, and compare it with an eager pass, which counts as the step."""
        world = self._world
        problem = None
        with world.slow_start():
            try:
                replay_check = self._capture(staged)
            except Exception as error:
                problem = f"the capture failed ({headline(error)})"
            if problem := world.first_problem(problem):
                self._give_up(problem)
                self._state.strategy.reset()
                world.count_collectives_from_here()  # the ranks' captures stopped at different points
            elif self._captured:
                reseed()
                replay_check.keep_and_undo(self._captured.replay(layout))
            reseed()
            executed = self._device_half.run([staged])
            if not problem:
                problem = world.first_problem(replay_check.disagreement(executed, self._config.deterministic))
                if problem:
                    self._give_up(problem)
        if not problem and not self.replayed_steps:
            log.info("from step %d on, the step is replayed as a CUDA graph", self._state.progress.step + 2)
        self._frozen = self._attributes.read()
        self._hyperparameters = self._optimizer.frozen
        return executed

    def _capture(self, staged: Staged) -> ReplayCheck:
        size = sum(tensor.nbytes for tensors in self._state.live_tensors().values() for tensor in tensors)
        if 4 * size * self._world.local_size > host.free_memory_bytes():
            raise MemoryError("the host has no room for the copies that the first replay is checked against")
        replay_check = ReplayCheck(self._state)
        self._captured = CapturedStep(self._state.model, self._world.device)
        with self._world.marks.capturing():
            self._captured.capture(self._device_half, staged, self._capture_check.draw_sizes)
        return replay_check

    def _give_up(self, reason: str) -> None:
        self.given_up = reason
        self.release()
        self._world.heartbeat.give_up("graph")
        log.info("the step runs eagerly, since %s", reason)

    def review(self) -> None:
        """Drop the graph if evaluation or a hook has replaced anything that it reads. All ranks must call it."""
        if self._captured and not self._world.all_agree(self._attributes.read() == self._frozen):
            self.release()

    def release(self) -> None:
        captured = self._captured
        self._captured = None
        if captured:
            captured.graph.release()

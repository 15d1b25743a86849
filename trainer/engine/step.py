"""The host half of a step: it picks the samples, seeds the generators and writes what changes into tensors."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from trainer.checkpoint.state import TrainState
from trainer.device import cuda
from trainer.engine.cuda_graph.graphed_step import GraphedStep
from trainer.engine.device_half import DeviceHalf, Staged, StepResult
from trainer.loader.base import Loaded
from trainer.loader.sampler import BatchSampler, MicroBatch
from trainer.loader.seeds import derive, seed_host
from trainer.optim.schedule import Schedule
from trainer.parallel.world import World


class PendingStep(NamedTuple):
    number: int  # counted from 1
    lr: float
    own_work: int  # this rank's samples, or their padded tokens
    result: Callable[[], StepResult]  # on a GPU this waits for its own step, and for no later one


def seed_micro_batch(micro_batch: MicroBatch, world: World) -> None:
    seed = derive(micro_batch.step_seed, micro_batch.index)
    seed_host(seed)
    if world.on_gpu:
        cuda.seed(world.device, seed)


class TrainStep:
    def __init__(
        self,
        state: TrainState,
        device_half: DeviceHalf,
        graphed: GraphedStep,
        sampler: BatchSampler,
        schedule: Schedule,
        world: World,
    ) -> None:
        self._state, self._device_half, self._sampler, self._schedule = state, device_half, sampler, schedule
        self._graphed, self._world = graphed, world

    def __call__(self, step: int, batches: Iterator[Loaded], stop: bool = False, save: bool = False) -> PendingStep:
        """`stop` and `save` are this rank's requests; the result tells every rank if any made them."""
        state, world, device_half = self._state, self._world, self._device_half
        factor = self._schedule.factor(step, state.progress.plateau_drops)
        scheduled = state.scheduler.at(step) if state.scheduler else None
        lr = state.optimizer.set_lr(factor, step // state.steps_per_epoch, scheduled)
        if state.ema:
            state.ema.set_decay(step)
        count, samples = len(self._sampler.dealt(step, world.rank, world.size)), self._sampler.span(step)[1]
        taken: list[Loaded] = []
        if state.stream:
            world.heartbeat.enter("data", step + 1)
            state.stream.deal(self._sampler.micro_batches(step))

        def stage() -> Staged:
            world.heartbeat.enter("data", step + 1)
            loaded = next(batches) if count else None
            device_half.set_controls(samples, len(loaded.unreadable) if loaded else 0, stop, save)
            if loaded is None:
                return Staged()
            taken.append(loaded)
            seed_micro_batch(loaded.micro_batch, world)
            return Staged(world.upload(loaded.batch), state.recurrent.before(loaded.micro_batch))

        if self._graphed.given_up or not self._is_usual(step):
            executed = device_half.run((stage() for _ in range(count or 1)), count or 1)
        else:
            executed = self._graphed.run(
                stage(), not taken[0].unreadable, lambda: seed_micro_batch(taken[0].micro_batch, world)
            )
        for loaded, recurrent in zip(taken, executed.states, strict=False):
            state.recurrent.after(loaded.micro_batch, recurrent)
        figures, own_work = (
            world.download(executed.figures),
            sum(self._sampler.work(loaded.micro_batch) for loaded in taken),
        )
        return PendingStep(step + 1, lr, own_work, lambda: device_half.result(figures(), executed.metric_names))

    def after_other_code(self) -> None:
        """For when anything but a step has had the model. A collective."""
        self._graphed.review()

    def _is_usual(self, step: int) -> bool:
        """Of the first step's size, and not at the streams' start, where there is no state to carry."""
        position, samples = self._sampler.span(step)
        starts_streams = self._state.recurrent.stream_count and position % self._sampler.size == 0
        return samples == self._sampler.span(0)[1] and not starts_streams

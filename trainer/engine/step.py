"""The host half of a step: it picks the samples, seeds the generators and writes what changes into tensors."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from trainer.distributed import cuda
from trainer.distributed.world import World
from trainer.engine.device_half import DeviceHalf, Staged, StepResult
from trainer.engine.state import TrainState
from trainer.feed.loaded import Loaded
from trainer.feed.plan import Plan, Slot
from trainer.feed.seeds import derive, seed_host
from trainer.optim.schedule import Schedule


class PendingStep(NamedTuple):
    number: int  # counted from 1
    lr: float
    own_samples: int
    result: Callable[[], StepResult]  # on a GPU this waits for its own step, and for no later one


def seed_slot(slot: Slot, world: World) -> None:
    seed = derive(slot.step_seed, slot.index)
    seed_host(seed)
    if world.on_gpu:
        cuda.seed(world.device, seed)


class TrainStep:
    def __init__(
        self, state: TrainState, device_half: DeviceHalf, plan: Plan, schedule: Schedule, world: World
    ) -> None:
        self._state, self._device_half, self._plan, self._schedule = state, device_half, plan, schedule
        self._world = world

    def __call__(self, step: int, batches: Iterator[Loaded], stop: bool = False, save: bool = False) -> PendingStep:
        """`stop` and `save` are this rank's requests; the result tells every rank if any made them."""
        state, world, device_half = self._state, self._world, self._device_half
        factor = self._schedule.factor(step, state.progress.plateau_drops)
        lr = state.optimizer.set_lr(factor, step // state.steps_per_epoch)
        if state.ema:
            state.ema.set_decay(step)
        count, samples = len(self._plan.dealt(step, world.rank, world.size)), self._plan.span(step)[1]
        slots: list[Slot] = []

        def stage() -> Staged:
            world.beacon.enter("data", step + 1)
            loaded = next(batches) if count else None
            device_half.set_controls(samples, len(loaded.unreadable) if loaded else 0, stop, save)
            if loaded is None:
                return Staged()
            slots.append(loaded.slot)
            seed_slot(loaded.slot, world)
            return Staged(world.upload(loaded.batch), state.recurrent.before(loaded.slot))

        executed = device_half.run((stage() for _ in range(count or 1)), count or 1)
        for slot, recurrent in zip(slots, executed.states, strict=False):
            state.recurrent.after(slot, recurrent)
        figures = world.download(executed.figures)
        return PendingStep(
            step + 1, lr, sum(len(slot.samples) for slot in slots), lambda: device_half.result(figures())
        )

"""What a checkpoint holds: the one map from names to the run's live objects, and back."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from trainer.distributed.world import World
from trainer.engine.average import Average
from trainer.engine.progress import Progress
from trainer.engine.step import Stepper
from trainer.storage.checkpoints import FORMAT


@dataclass
class TrainingState:
    stepper: Stepper
    average: Average | None
    progress: Progress
    # Plain facts that go into every checkpoint: `info`, `train_size` and `config`.
    facts: dict[str, Any]
    world: World

    def capture(self) -> dict[str, Any]:
        """Complete on rank 0, and still sharing memory with the live tensors. A collective."""
        stepper = self.stepper
        return {
            "format": FORMAT,
            "step": self.progress.step,
            "epoch": self.progress.step // stepper.plan.steps_per_epoch,
            "model": stepper.model.state_dict(),
            "averaged": self.average.state() if self.average else None,
            "optimizer": stepper.optimizer.state(),
            "loss_scale": stepper.loss_scale.state() if stepper.loss_scale else None,
            "carried": stepper.carried.state(self.world),
            "progress": dataclasses.asdict(self.progress),
            **self.facts,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """All but the model's weights, which are loaded before DDP and the average first see them."""
        stepper, world = self.stepper, self.world
        vars(self.progress).update(saved["progress"])
        stepper.optimizer.load(saved["optimizer"])
        if self.average and saved["averaged"]:
            self.average.load(saved["averaged"])
        if stepper.loss_scale and saved["loss_scale"]:
            stepper.loss_scale.load(saved["loss_scale"])
        slots = stepper.plan.slots(self.progress.step, world.rank, world.size)
        stepper.carried.load(saved["carried"], slots, world.device)

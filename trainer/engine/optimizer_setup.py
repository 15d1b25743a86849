"""The optimizer and scheduler that a config names."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from trainer.config.schema import Config
from trainer.config.targets import build
from trainer.engine.parts import Parts
from trainer.errors import UserError
from trainer.optim.custom import CustomOptimizer
from trainer.optim.groups import parameter_groups
from trainer.optim.optimizer import FusedOptimizer, Optimizer
from trainer.optim.torch_schedule import TorchSchedule
from trainer.parallel.world import World
from trainer.storage.torch_files import refuse_unloadable


@contextmanager
def dense_gradients(model: nn.Module) -> Iterator[set[nn.Parameter]]:
    """Give sparse embeddings dense gradients, since NCCL cannot add up sparse tensors. Yield their weights."""
    sparse = [
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    ]
    for module in sparse:
        module.sparse = False
    yield {module.weight for module in sparse}  # type: ignore[misc]
    for module in sparse:
        module.sparse = True


def build_optimizer(parts: Parts, config: Config, world: World, sparse: set[nn.Parameter]) -> Optimizer:
    groups = parameter_groups(parts.model, config.optimizer, parts.task.source)
    names = {parameter: name for name, parameter in parts.trained().items()}
    if config.optimizer.name != "custom":
        return FusedOptimizer(groups, names, config.optimizer, world, config.distributed.zero)
    make = build("optimizer", {**config.targets["optimizer"], "_partial_": True})
    return CustomOptimizer(groups, names, config.optimizer, make, sparse)


def build_scheduler(config: Config, optimizer: Optimizer, steps_per_epoch: int, has_val: bool) -> TorchSchedule | None:
    if config.schedule.name != "custom":
        return None
    make = build("schedule", {**config.targets["schedule"], "_partial_": True})
    steps_per_turn = steps_per_epoch if config.schedule.per == "epoch" else 1
    scheduler = TorchSchedule(make, optimizer.base, steps_per_turn, config.train.total_steps(steps_per_epoch))
    if scheduler.needs_scores and not has_val:
        raise UserError("this scheduler needs a validation split. Add one, or choose another schedule.")
    refuse_unloadable({"its state_dict": scheduler.state_dict()}, "the scheduler")
    return scheduler

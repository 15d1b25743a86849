"""The optimizer and scheduler that a config names."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from trainer.assembly.parts import Parts
from trainer.config.schema import Config
from trainer.config.targets import build
from trainer.errors import UserError
from trainer.optim.custom import CustomOptimizer, require_elementwise
from trainer.optim.groups import parameter_groups
from trainer.optim.optimizer import FusedOptimizer, Optimizer, built_in_optimizer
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


def build_optimizer(
    parts: Parts, members: dict[str, nn.Parameter], config: Config, world: World, sparse: set[nn.Parameter]
) -> Optimizer:
    names = {parameter: name for name, parameter in members.items()}
    groups = parameter_groups(parts.model, config.optimizer, parts.task.trainable, names)
    if sharding := parts.sharding:  # the optimizer sees this rank's rows as parameters of their own
        names = {sharding.own(parameter): name for parameter, name in names.items()}
        groups = [{**group, "params": list(map(sharding.own, group["params"]))} for group in groups]
    if config.optimizer.name == "custom":
        make = build("optimizer", {**config.targets["optimizer"], "_partial_": True})
        if sharding:
            require_elementwise(make, world.device)
    elif any(parameter.is_complex() for parameter in names):  # the fused kernels take real numbers only
        if config.distributed.zero:
            raise UserError("distributed.zero cannot shard the state of complex parameters. Turn it off.")
        make = built_in_optimizer(config.optimizer)
    else:
        return FusedOptimizer(groups, names, config.optimizer, world, config.distributed.zero)
    return CustomOptimizer(groups, names, config.optimizer, make, sparse)


def build_scheduler(config: Config, optimizer: Optimizer, steps_per_epoch: int, has_val: bool) -> TorchSchedule | None:
    if config.schedule.name != "custom":
        return None
    make = build("schedule", {**config.targets["schedule"], "_partial_": True})
    steps_per_turn = steps_per_epoch if config.schedule.per == "epoch" else 1
    total_steps = config.train.total_steps(steps_per_epoch)
    TorchSchedule(make, optimizer.base, steps_per_turn, total_steps).try_out(
        min(config.train.max_steps or total_steps, total_steps)
    )
    scheduler = TorchSchedule(make, optimizer.base, steps_per_turn, total_steps)
    if scheduler.needs_scores and not has_val:
        raise UserError("this scheduler needs a validation split. Add one, or choose another schedule.")
    refuse_unloadable({"its state_dict": scheduler.state_dict()}, "the scheduler")
    return scheduler

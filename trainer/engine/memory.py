"""How much memory a model's state takes under each strategy. Activations are not counted."""

from dataclasses import dataclass

from torch import nn

from trainer.config.schema import Config
from trainer.parallel.sharding import is_sharded, units_of
from trainer.report.tables import aligned

GB = 10**9
_NF4_BYTES = 0.5 + 4 / 64  # four bits, and a float32 for each block of 64


@dataclass
class Need:
    """Bytes under one strategy. All but `host` are for one rank."""

    strategy: str
    shard_ranks: int
    weights: float
    gradients: float
    optimizer: float  # with the EMA
    gathered: float  # the blocks that a sharded model has whole at one time
    host: float  # the copy that a node holds while a checkpoint is written

    @property
    def state(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> float:
        return self.state + self.gathered


def needs(model: nn.Module, config: Config, ranks: int, node_ranks: int, is_training: bool = True) -> list[Need]:
    """Return the need of each strategy that this many ranks allow, with the least communication first."""
    shard_ranks = config.distributed.shard_ranks or node_ranks
    options = {"ddp": 1, **({"hsdp": shard_ranks} if 1 < shard_ranks < ranks and not ranks % shard_ranks else {})}
    options |= {"fsdp": ranks} if ranks > 1 else {}
    return [_need(name, count, model, config, ranks, node_ranks, is_training) for name, count in options.items()]


def _need(
    name: str, count: int, model: nn.Module, config: Config, ranks: int, node_ranks: int, is_training: bool
) -> Need:
    moments = config.optimizer.moments
    is_zero = name == "ddp" and config.distributed.zero and config.optimizer.name != "custom"
    weights = trained = 0.0
    for parameter in model.parameters():
        size = _bytes(parameter) / (count if is_sharded(parameter) else 1)
        weights, trained = weights + size, trained + size * (parameter.requires_grad and is_training)
    has_reference = config.choices.get("task") == "dpo" and not config.model.get("lora_rank")
    saved = trained if config.model.get("lora_rank") else weights * is_training
    averaged = saved * bool(config.train.ema_decay)
    gradients = trained * (3 if config.train.invariant else 1)
    optimizer = moments * trained / (ranks if is_zero else 1) + averaged
    host = (saved + moments * trained + averaged) * min(count, node_ranks)
    gathered = _gathered(model, config, is_training) if count > 1 else 0
    return Need(name, count, weights * (1 + has_reference), gradients, optimizer, gathered, host)


def _bytes(parameter: nn.Parameter) -> float:
    if nn.parameter.is_lazy(parameter):
        return 0
    return parameter.numel() * (
        _NF4_BYTES if getattr(parameter, "to_be_quantized", False) else parameter.element_size()
    )


def _gathered(model: nn.Module, config: Config, is_training: bool) -> float:
    """The rest of the model with its gradients, two units, and one unit's gradients on their way to the others."""

    def size(module: nn.Module) -> float:
        return sum(_bytes(p) for p in module.parameters() if is_sharded(p))

    def trained(module: nn.Module) -> float:
        return sum(_bytes(p) for p in module.parameters() if is_sharded(p) and p.requires_grad and is_training)

    units = sorted(units_of(model, config.distributed.blocks), key=size, reverse=True)
    rest = size(model) + trained(model) - sum(size(unit) + trained(unit) for unit in units)
    return rest + sum(map(size, units[:2])) + max(map(trained, units), default=0)


def table(found: list[Need], room: float) -> str:
    head = ["strategy", "weights", "gradients", "optimizer", "gathered", "GB a rank", "fits", "GB of a host"]
    rows = [
        [
            need.strategy,
            *(f"{part / GB:.3g}" for part in (need.weights, need.gradients, need.optimizer, need.gathered, need.total)),
            "yes" if need.total <= room else "no",
            f"{need.host / GB:.3g}",
        ]
        for need in found
    ]
    return aligned([head, *rows])

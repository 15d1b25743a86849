"""How much memory a job takes under each strategy, and how large its passes can then be."""

import math
from dataclasses import dataclass, field

import numpy as np
from torch import nn

from trainer.assembly.memory.sampling import Sampling, plan_sampling
from trainer.assembly.memory.workload import Workload
from trainer.config.options import is_hub_model
from trainer.interfaces.model import is_to_be_quantized
from trainer.loader.sampler import ceil_div
from trainer.parallel.blocks import find_blocks
from trainer.parallel.sharding import is_sharded, units_of
from trainer.report.tables import aligned

GB = 10**9
USABLE = 0.8  # of a device's memory; the rest is for the allocator's gaps, NCCL, and the estimate's error
_USABLE_BY_THE_STATE = 0.75  # where the activations are not known
_NF4_BYTES = 0.5 + 4 / 64  # four bits, and a float32 for each block of 64
_LEAST_USEFUL_TOKENS = 2048  # smaller passes lose more time than recomputing takes
_STEADY_TOKENS = 4096  # a CPU gains nothing from larger passes, and an invariant run's may not depend on its hardware
_CPU_ANSWER_TOKENS = 512  # a step of many answers would fill any budget, and this one keeps a CPU busy
_TOKEN_STEP = 256
_WHOLE_SHARE = 0.5  # of the spare memory; the rest is for the cache


@dataclass(frozen=True)
class Passes:
    """How large a job's passes are, in tokens, or in samples if those have no lengths."""

    tokens: int | None = None  # the budget, if there is one
    largest: int = 0  # a sample that is longer than the budget goes alone
    recompute_above: float = math.inf  # a larger pass recomputes its blocks
    memory: float | None = None  # in bytes, if the activations are known

    @property
    def recomputes(self) -> bool:
        return self.largest > self.recompute_above


@dataclass
class Need:
    """Bytes on one rank's device under one strategy."""

    strategy: str
    shard_ranks: int
    weights: float  # with a reference's and the teachers'
    gradients: float
    optimizer: float  # with the EMA
    copies: float  # autocast's weights and a gradient on its way, or the blocks that a sharded model has gathered
    passes: Passes = Passes()
    sampling: Sampling = field(default_factory=Sampling)
    gathers_once: bool = False  # whether a rank has room for the whole of a sharded model while it generates

    @property
    def transient(self) -> float:
        """Sampling and the passes take turns in the same memory."""
        return max(self.passes.memory or 0, self.sampling.memory)

    @property
    def state(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> float:
        return self.state + self.copies + self.transient

    def fits(self, room: float) -> bool:
        return self.total <= room * (_USABLE_BY_THE_STATE if self.passes.memory is None else USABLE)


def needs(workload: Workload) -> list[Need]:
    """Return the need of each strategy that this many ranks allow, with the least communication first."""
    ranks = workload.hardware.ranks
    shard_ranks = workload.config.distributed.shard_ranks or workload.hardware.node_ranks
    options = {"ddp": 1}
    if 1 < shard_ranks < ranks and ranks % shard_ranks == 0:
        options["hsdp"] = shard_ranks
    if ranks > 1:
        options["fsdp"] = ranks
    return [need_of(workload, name, count) for name, count in options.items()]


def need_of(workload: Workload, strategy: str, shard_ranks: int) -> Need:
    config = workload.config
    weights = sum(_share(p, shard_ranks) for module in (workload.model, *workload.frozen) for p in module.parameters())
    trained = sum(_share(parameter, shard_ranks) for parameter in _trained(workload))
    is_zero = strategy == "ddp" and config.distributed.zero and config.optimizer.name != "custom"
    averaged = _saved_weights(workload) / shard_ranks if config.train.ema_decay else 0
    need = Need(
        strategy,
        shard_ranks,
        weights,
        gradients=trained * (3 if config.train.invariant else 1),
        optimizer=config.optimizer.moments * trained / (workload.hardware.ranks if is_zero else 1) + averaged,
        copies=_gathered(workload) if shard_ranks > 1 else _copies_under_ddp(workload, trained),
    )
    spare = USABLE * workload.hardware.room - need.total
    whole = _whole_model(workload) if shard_ranks > 1 else 0
    need.gathers_once = whole <= _WHOLE_SHARE * spare
    if workload.is_training:
        need.passes = _plan_passes(workload, spare)
        need.sampling = plan_sampling(workload, spare, whole if need.gathers_once else 0)
    return need


def _whole_model(workload: Workload) -> float:
    """Return the bytes of the largest of the job's models, once all its blocks are gathered."""

    def gathered(model: nn.Module) -> float:
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        is_cast = workload.style.precision != "fp32"
        return sum(min(_bytes(p), 2 * p.numel()) if is_cast and p not in tables else _bytes(p) for p in _sized(model))

    return max(map(gathered, (workload.model, *workload.frozen)))


def _sized(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if _bytes(parameter)]


def _trained(workload: Workload) -> list[nn.Parameter]:
    return [parameter for parameter in workload.model.parameters() if parameter.requires_grad and workload.is_training]


def _bytes(parameter: nn.Parameter) -> float:
    if nn.parameter.is_lazy(parameter):
        return 0
    return parameter.numel() * (_NF4_BYTES if is_to_be_quantized(parameter) else parameter.element_size())


def _share(parameter: nn.Parameter, shard_ranks: int) -> float:
    return _bytes(parameter) / (shard_ranks if is_sharded(parameter) else 1)


def _saved_weights(workload: Workload) -> float:
    """A checkpoint of adapters leaves their base out."""
    saved = _trained(workload) if workload.config.model.get("lora_rank") else workload.model.parameters()
    return sum(map(_bytes, saved)) if workload.is_training else 0


def _copies_under_ddp(workload: Workload, trained: float) -> float:
    train = workload.config.train
    model = workload.model
    ranks = workload.hardware.ranks
    if not workload.is_training:
        return 0
    # The gradients lie in DDP's buckets, unless they add up over several passes that may each skip parameters.
    accumulates = workload.longest or _samples_in_a_pass(workload) < ceil_div(train.batch_size, ranks)
    are_apart = accumulates and workload.config.distributed.find_unused_parameters and not train.invariant
    buckets = trained if ranks > 1 and are_apart else 0
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    is_cast = workload.style.precision != "fp32"
    matrices = [p for p in model.parameters() if is_cast and _bytes(p) and p.ndim > 1 and p not in tables]
    casts = sum(2 * p.numel() for p in matrices if _bytes(p) == 4 * p.numel())
    return buckets + casts + max(map(_bytes, _trained(workload)), default=0)  # a gradient is whole before it is added


def _gathered(workload: Workload) -> float:
    """The rest of the model with its gradients, two units, and one unit's gradients on their way to the others."""
    model = workload.model
    is_trained = set(_trained(workload))

    def size(module: nn.Module) -> float:
        return sum(_bytes(p) for p in module.parameters() if is_sharded(p))

    def trained(module: nn.Module) -> float:
        return sum(_bytes(p) for p in module.parameters() if is_sharded(p) and p in is_trained)

    units = sorted(units_of(model, workload.config.distributed.blocks), key=size, reverse=True)
    rest = size(model) + trained(model) - sum(size(unit) + trained(unit) for unit in units)
    return rest + sum(map(size, units[:2])) + max(map(trained, units), default=0)


def _samples_in_a_pass(workload: Workload) -> int:
    train = workload.config.train
    share = ceil_div(train.batch_size, workload.hardware.ranks)
    if train.micro_batch_size == "auto":  # the search takes what fits
        return share if workload.longest and train.micro_batch_tokens else 1
    return min(train.micro_batch_size or share, share)


def _plan_passes(workload: Workload, spare: float) -> Passes:
    """Fit the passes into `spare` bytes, with as little recomputing as the settings allow."""
    activations = workload.activations
    longest = workload.longest or 1
    recomputes = _recomputing(workload)
    largest = _samples_in_a_pass(workload) * workload.sequences_of_a_sample * longest
    if activations is None:
        return Passes(None, largest, 0 if recomputes is True else math.inf)

    fitting = max(int(spare / activations.kept), 0)  # the largest pass that can keep all its activations
    above: float = fitting if recomputes else math.inf
    tokens = workload.config.train.micro_batch_tokens if workload.longest else None
    wanted = min(largest, _LEAST_USEFUL_TOKENS, tokens if type(tokens) is int else largest)
    if recomputes is True or (recomputes and fitting < wanted):  # then every pass recomputes, and can be larger
        above = 0
        fitting = max(int(spare / activations.recomputed), 0)

    if tokens == "auto":
        tokens = _budget(workload, fitting, longest)
    if tokens:
        largest = max(min(tokens, largest), longest)
    memory = activations.kept * min(largest, above)
    if largest > above:
        memory = max(memory, activations.recomputed * largest)
    return Passes(tokens, largest, above, memory)


def _recomputing(workload: Workload) -> bool | str:
    """Return whether passes recompute their blocks, or `auto` if only those do that would not fit otherwise."""
    config = workload.config
    if config.model.get("gradient_checkpointing"):
        return True
    if config.train.activation_checkpointing == "auto" and not find_blocks(workload.model, config.distributed.blocks):
        return False
    return config.train.activation_checkpointing or False


def _budget(workload: Workload, fitting: int, longest: int) -> int:
    """Round down coarsely, so that a little more or less free memory gives the same passes."""
    if workload.config.train.invariant:
        return useful_tokens(workload)
    unit = longest if fitting >= longest else min(_TOKEN_STEP, longest)
    return min(max(fitting // unit, 1) * unit, useful_tokens(workload))


def useful_tokens(workload: Workload) -> int:
    """Return the budget that ample memory gives. It is the same on any number of ranks."""
    train = workload.config.train
    whole_batch = train.batch_size * workload.sequences_of_a_sample * (workload.longest or 1)
    if train.invariant:
        return min(whole_batch, _STEADY_TOKENS)
    on_cpu = _CPU_ANSWER_TOKENS if workload.rollouts else _STEADY_TOKENS
    return whole_batch if workload.hardware.on_gpu else min(whole_batch, on_cpu)


def checkpoint_bytes(workload: Workload) -> float:
    config = workload.config
    trained = sum(map(_bytes, _trained(workload)))
    return _saved_weights(workload) * (2 if config.train.ema_decay else 1) + config.optimizer.moments * trained


def host_bytes(workload: Workload, need: Need) -> tuple[float, float]:
    """Return what a node's host holds beside the ranks' state: while the job starts, and while it saves."""
    model = workload.config.model
    node_ranks = workload.hardware.node_ranks
    sizes = [4 * p.numel() for module in (workload.model, *workload.frozen) for p in module.parameters() if _bytes(p)]
    # Pretrained weights go from their mapped file to the device, one tensor at a time.
    at_start = max(sizes, default=0) if is_hub_model(model) and model.get("pretrained") else sum(sizes)
    return at_start * node_ranks, checkpoint_bytes(workload) * min(need.shard_ranks, node_ranks) / need.shard_ranks


def in_gb(size: float) -> str:
    if size >= 100 * GB:
        return f"{size / GB:,.0f}"
    return np.format_float_positional(size / GB, 3, fractional=False, trim="-")


def table(found: list[Need], room: float) -> str:
    head = ["strategy", "weights", "gradients", "optimizer", "copies", "activations", "GB a rank", "fits"]
    rows = []
    for need in found:
        activations = None if need.passes.memory is None else need.transient
        parts = need.weights, need.gradients, need.optimizer, need.copies, activations, need.total
        sizes = ("?" if part is None else in_gb(part) for part in parts)
        rows.append([need.strategy, *sizes, _whether_it_fits(need, room)])
    return aligned([head, *rows])


def _whether_it_fits(need: Need, room: float) -> str:
    if need.fits(room):
        return "yes"
    return "barely" if need.total <= room else "no"


def describe(passes: Passes) -> str:
    """Say how passes are cut by tokens, and which of them recompute their blocks."""
    text = f"a pass takes up to {passes.tokens or passes.largest:,} tokens"
    if passes.tokens and passes.largest > passes.tokens:
        text += f", or one sample of up to {passes.largest:,}"
    if not passes.recompute_above:
        return f"{text}, and recomputes its blocks"
    if passes.recomputes:
        return f"{text}, and recomputes its blocks if it has more than {passes.recompute_above:,}"
    return text

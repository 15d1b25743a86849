"""Moving a model to the rank's device, in the fastest layout that it can take."""

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer import compat, deferred
from trainer.assembly.modes import evaluation_mode
from trainer.assembly.parts import Parts
from trainer.assembly.rope import rotate_each_sample
from trainer.compat import forward_replaced
from trainer.compat.peft import spare_casts
from trainer.compat.transformers import config_of, text_config
from trainer.config.job import Job
from trainer.config.schema import Config
from trainer.device import host
from trainer.device.choice import DTYPES, autocast
from trainer.device.cuda import map_tensors
from trainer.interfaces.model import info_of
from trainer.interfaces.task import Setup
from trainer.loader.base import Loader
from trainer.loader.sampler import MicroBatch
from trainer.loader.seeds import HostGenerators, derive, seed_host
from trainer.parallel.blocks import Recomputing, find_blocks
from trainer.parallel.own_pace import at_own_pace
from trainer.parallel.sharding import Sharding
from trainer.parallel.strategy import compiled
from trainer.parallel.world import World
from trainer.runtime.session import Session

log = logging.getLogger(__name__)

# How torch refuses `.view` on channels_last activations.
_NEEDS_PLAIN_LAYOUT = ("view size is not compatible", "must be contiguous")
_ALIGNMENT = 64  # in bytes, of all that torch allocates


def shard(parts: Parts, job: Job, session: Session) -> None:
    """Shard the model if its strategy says so. That also moves it to the device."""
    if parts.shard_ranks == 1:
        return
    config = job.config

    def sharded(module: nn.Module, own_config: Config, given_as: str) -> Sharding:
        precision = session.precision(config)
        sharding = Sharding(module, own_config, precision, shard_ranks=parts.shard_ranks, world=session.world)
        session.cleanup.callback(sharding.close)
        with session.world.slow_start():
            # A caller in this process goes on to use the object that it gave.
            sharding.apply(restores=given_as in job.given.objects and not job.given.parcel)
        return sharding

    parts.sharding = sharded(parts.model, config, "model")
    parts.task.around = parts.sharding.gathered
    for module in parts.task.frozen.values():  # each is gathered by itself, when the task calls it
        present = {type(part).__name__ for part in module.modules()}
        blocks = [name for name in config.distributed.blocks if name in present]
        own_config = replace(config, distributed=replace(config.distributed, blocks=blocks))
        parts.sharding.companions.append(sharded(module, own_config, "task"))


def prepare_task(
    parts: Parts,
    config: Config,
    session: Session,
    first_batch: Callable[[int], Any] | None = None,
    longest: int | None = None,
) -> None:
    """Let a built-in task try the model out, and set its modes."""
    world = session.world
    precision = session.precision(config)
    spare_casts(parts.model, world.device, session.cleanup)
    for module in (parts.model, *parts.task.frozen.values()):
        rotate_each_sample(module, session.cleanup)
    setup = Setup(
        config=config,
        device=world.device,
        is_sharded=parts.sharding is not None,
        agree=world.all_agree,
        undo=session.cleanup,
        first_batch=first_batch,
        dtype=DTYPES.get(precision, torch.float32),
        rewarding=world.heartbeat.rewarding,
        showing=world.heartbeat.showing,
        seeded=lambda seed: HostGenerators.seeded(seed).applied,
        rank=world.rank,
        longest=longest,
    )
    if parts.sharding:
        setup.abandon_pass = parts.sharding.abandon_pass
        setup.at_own_pace = functools.partial(_at_own_pace, parts, world)
    if parts.task.built_in.prepares:
        with world.slow_start(), evaluation_mode(parts.model), torch.no_grad(), autocast(precision, world.device):
            parts.task.built_in.prepare(parts.model, setup)
    if config.command == "train":
        parts.task.built_in.set_modes(parts.model)


def _at_own_pace(parts: Parts, world: World, model: nn.Module, work: Callable[[], Any]) -> Any:
    assert parts.sharding
    (sharding,) = (each for each in (parts.sharding, *parts.sharding.companions) if each.model is model)
    # The idle calls that keep the ranks in step cannot stand for an encoder's. Such models are small.
    has_encoder = getattr(config_of(model), "is_encoder_decoder", False)
    return at_own_pace(sharding, work, parts.gathers_once or has_encoder, world)


def compiles_blocks(parts: Parts, config: Config) -> bool:
    """Whether train.compile takes the model block by block, and not as a whole.

    All blocks of a language model then share one graph, and its packing and its head stay outside.
    """
    is_language_model = text_config(parts.model) is not None and not config.train.compiles_graphs
    has_blocks = config.train.compile and bool(find_blocks(parts.model, config.distributed.blocks))
    return bool(parts.sharding) or (is_language_model and has_blocks)


def prepare_blocks(
    parts: Parts, config: Config, recomputing: Recomputing | None, world: World, undo: ExitStack
) -> None:
    """Compile the blocks, and have them recomputed. The compiler never has to look into the recomputing."""
    if config.train.compile and compiles_blocks(parts, config):
        # A reference must round as the model does, or the two would differ before any training.
        models = filter(None, (parts.model, parts.task.built_in.reference))
        dynamic = True if text_config(parts.model) else None
        for block in (block for model in models for block in find_blocks(model, config.distributed.blocks)):
            fast = compiled(block.forward, config, world, dynamic)
            forward = functools.partial(_in_training, parts.model, fast, block.forward)
            undo.enter_context(forward_replaced(block, forward))
    elif config.train.compile:
        undo.enter_context(compat.compiling_recomputed_blocks())
    if recomputing:
        recomputing.install(parts.model, config.distributed.blocks, undo)


def _in_training(model: nn.Module, fast: Any, plain: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Generating would make a graph for each layer's cache, until torch compiles nothing any more."""
    return (fast if model.training else plain)(*arguments, **keywords)


def _fill(module: nn.Module, world: World) -> None:
    """Give the placeholders their values on the device, one tensor at a time. All ranks must call it."""
    if not any(map(deferred.is_placeholder, module.parameters())):
        _align(module)
        return
    with ExitStack() as undo:
        if world.on_gpu:  # torchrun has left each rank one thread
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(int(host.usable_cores(host.allowed_cores()) / world.local_size), 1))
        if hub := info_of(module).hub:
            hub.quantize(module, world.device, world)
        for parameter in filter(deferred.is_placeholder, module.parameters()):
            deferred.fill(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device=world.device))
            world.heartbeat.tick()


def _align(module: nn.Module) -> None:
    """A CPU rounds the product with a vector by the matrix's address, and a matrix in a mapped file may have any."""
    for model in filter(lambda each: info_of(each).hub, (module, *module.children())):
        for parameter in model.parameters():
            if parameter.ndim == 2 and parameter.data_ptr() % _ALIGNMENT:
                parameter.data = parameter.data.clone()


def move(parts: Parts, world: World) -> None:
    """Put the model and the task on the rank's device. All ranks must call it."""
    for module in (parts.model, parts.task.module):
        _fill(module, world)
    if parts.sharding and parts.task.frozen:  # those are on the device already
        for tensor in (*parts.task.module.parameters(), *parts.task.module.buffers()):
            if tensor.device != world.device:
                tensor.data = tensor.data.to(world.device)
    else:
        parts.task.module.to(world.device)
    if parts.sharding:
        return
    parts.model.to(world.device)
    for parameter in parts.model.parameters():
        # Fused kernels walk memory, not indices, so a slice of a larger tensor needs memory of its own.
        is_lazy = nn.parameter.is_lazy(parameter)
        if not is_lazy and torch.empty_like(parameter, device="meta").stride() != parameter.stride():
            parameter.data = parameter.data.contiguous()


def place(parts: Parts, loaders: list[Loader], first: MicroBatch, config: Config, world: World) -> None:
    """Move the model, initialise lazy modules and try channels_last. `first` is the first loader's next micro-batch."""
    model = parts.model
    move(parts, world)
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]
    # FSDP cuts plain rows, and the trial's batch may not reach the convolutions of a chat model.
    tries_layout = config.train.channels_last and bool(convolutions) and not parts.sharding
    tries_layout &= "images" not in parts.info.preprocessing
    sent = loaders[0].peek(first) if tries_layout or _is_lazy(model) else None

    def batch(plain_layout: bool) -> Any:
        for loader in loaders:
            loader.split.plain_layout = plain_layout
        return None if sent is None else loaders[0].finish(map_tensors(Tensor.clone, world.upload(sent)))

    with evaluation_mode(model), torch.no_grad():
        if _is_lazy(model):
            seed_host(derive(config.seed, "lazy"))
            if _try_model(parts, batch(plain_layout=True)):  # only the task knows how the model is called
                parts.task.copied().source(model, batch(plain_layout=True), None)
        if tries_layout:
            _lay_out(convolutions, torch.channels_last)
            error = _try_model(parts, batch(plain_layout=False)) if sent is not None else None
            if any(words in str(error) for words in _NEEDS_PLAIN_LAYOUT):
                log.info("the model cannot take channels_last, which is faster; .reshape in place of .view allows it")
            if world.all_agree(error is None):
                return
            _lay_out(convolutions, torch.contiguous_format)
    for loader in loaders:
        loader.split.plain_layout = True


def _is_lazy(model: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(parameter) for parameter in model.parameters())


def _try_model(parts: Parts, batch: Any) -> Exception | None:
    """Call the model without the task, and return any exception. A real bug shows again in the first step."""
    try:
        arguments, keywords = parts.task.model_inputs(batch, parts.model)
        parts.model(*arguments, **keywords)
    except Exception as error:
        return error
    return None


def _lay_out(convolutions: list[Any], layout: torch.memory_format) -> None:
    for module in convolutions:
        weight = compat.own_parameter(module, "weight")
        if weight is not None:
            weight.data = torch.empty_like(weight, memory_format=layout).copy_(weight.data)

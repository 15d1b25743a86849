"""Cuts a model's matrices into rows with FSDP2, so that each rank holds a share and gathers one block at a time.

Vectors, such as norms and biases, stay whole on every rank. They are tiny, and a block that is gathered in bf16 then
computes as it does under DDP's autocast.
"""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer import compat, deferred
from trainer.compat import forward_replaced
from trainer.compat.peft import bare_model
from trainer.config.schema import Config
from trainer.device.choice import DTYPES, autocast
from trainer.errors import UserError, some
from trainer.interfaces.model import info_of
from trainer.parallel.blocks import find_blocks
from trainer.parallel.lockstep import Lockstep
from trainer.parallel.rendezvous import NO_TIMEOUT
from trainer.parallel.shard_guards import Slot, WriteWatch, no_partial_numbers
from trainer.parallel.world import World
from trainer.storage.shard_files import Pieces, span

T = TypeVar("T")


@dataclass
class ShardRows:
    """A rank's rows of a tensor that has `total`."""

    own: Tensor
    total: int


def is_sharded(parameter: Tensor) -> bool:
    return parameter.ndim > 1


def units_of(model: Any, classes: list[str]) -> list[nn.Module]:
    """Return the modules that are gathered one at a time. The rest of the model is gathered for a whole pass."""
    units = find_blocks(model, classes)
    hub = info_of(model).hub
    if hub and hub.sees_images:  # each rank calls the image encoder as often as its own samples need
        of_text = set(bare_model(model).get_decoder().modules())
        units = [unit for unit in units if unit in of_text]
    if hub and not hub.takes_images and model.can_generate():
        units += filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(p for part in module.modules() for p in part.parameters(recurse=False) if is_sharded(p))

    everywhere = uses(model)  # a tied weight cannot belong to two units

    def owns_its_weights(unit: nn.Module) -> bool:
        own = uses(unit)
        return bool(own) and all(everywhere[parameter] == count for parameter, count in own.items())

    return list(filter(owns_its_weights, dict.fromkeys(units)))


class _Root(nn.Module):
    """The outermost unit. A task runs within it, and so may call any part of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Sharding:
    """Holds a model in shards, and gathers its weights for the calls that are made within `gathered`."""

    def __init__(self, model: nn.Module, config: Config, precision: str, shard_ranks: int, world: World) -> None:
        """The model is on the host, and its matrices may be placeholders. `shard_ranks` ranks hold one copy of it."""
        if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
            raise UserError(f"{some(lazy, 2)} is lazy, and so has no shape to shard yet. Give its layer the sizes.")
        self.model = model
        self._precision = precision
        self._world = world
        self._config = config
        self.count = shard_ranks
        self.number = world.rank % shard_ranks  # which of the shares this rank holds
        self.is_training_pass = False
        self._is_inside = False  # of a call of `gathered`
        self._is_whole = False  # all units are gathered, so a call needs no other rank
        self.on_gathered: Callable[[nn.Parameter, nn.Parameter], object] = lambda _sharded, _whole: None
        self.companions: list[Sharding] = []  # those of the frozen modules that a pass also calls
        self._own: dict[Tensor, nn.Parameter] = {}
        self._undo = ExitStack()

    def apply(self, restores: bool) -> None:
        """Shard the model and move it to the device. With `restores`, `close` gives it its former self back."""
        model = self.model
        world = self._world
        device = self._world.device
        if restores:
            self._undo.callback(_restore, {module: (type(module), _attributes(module)) for module in model.modules()})
        self._units = units = units_of(model, self._config.distributed.blocks)
        self.root = _Root(model)
        names = {module: name for name, module in model.named_modules()}
        places = [*(names[unit] for unit in units), "the start of a pass"]
        with world.heartbeat.flag("waiting"):
            self._lockstep = Lockstep(places, world)
            self._mesh = self._make_mesh()
        self._undo.callback(dist.destroy_process_group, self._lockstep.group)
        world.heartbeat.signal.sharded = 1
        self._undo.callback(setattr, world.heartbeat.signal, "sharded", 0)
        self._whole = {parameter for parameter in model.parameters() if not is_sharded(parameter)}
        for tensor in (*self._whole, *model.buffers()):
            tensor.data = tensor.data.to(device)
        # The backward pass begins with the last unit, and so would only gather it again at once.
        self._kept: list[Any] = [self.root, *[unit for unit in units if not isinstance(unit, nn.Embedding)][-1:]]
        for place, unit in enumerate([*units, self.root]):
            self._shard(unit, place, restores)
            world.heartbeat.tick()
        self.names = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p in self._own}
        self.can_skip_parameters = hasattr(self.root, "set_reduce_scatter_unused_params")
        if self.can_skip_parameters:  # or ranks that use other parameters of a block would add up unrelated gradients
            self.root.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
        self._undo.enter_context(no_partial_numbers())
        # `generate` passes positions only to a forward whose signature has them.
        forward = functools.update_wrapper(functools.partial(self._call, model.forward), model.forward)
        self._undo.enter_context(forward_replaced(model, forward))

    def _make_mesh(self) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        kind = self._world.device.type
        size = self._world.size
        ranks = torch.arange(size, device="cpu").view(-1, self.count)
        if len(ranks) == 1:
            return DeviceMesh.from_group(dist.group.WORLD, kind)  # type: ignore[arg-type]
        groups: Any = [dist.new_subgroups_by_enumeration(each.tolist(), NO_TIMEOUT)[0] for each in (ranks.T, ranks)]
        return DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=("replicate", "shard"))

    def _shard(self, unit: Any, place: int, keeps_values: bool) -> None:
        """Move one unit's matrices to the device, and keep only this rank's rows of them."""
        slots = [
            (module, name, parameter)
            for module in unit.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if is_sharded(parameter) and parameter not in self._own
        ]
        on_host = {parameter: parameter.data for _, _, parameter in slots}
        sources = {p: deferred.take_values(p) for p in on_host if deferred.is_placeholder(p)}
        for parameter, values in on_host.items():
            room = torch.empty(values.shape, dtype=values.dtype, device=self._world.device)
            parameter.data = room if parameter in sources else room.copy_(values)
        self._world.broadcast(parameter for parameter in on_host if parameter not in sources)
        self._hand_to_fsdp(unit, place)
        sharded = [(module, name, getattr(module, name)) for module, name, _ in slots]
        unit.register_forward_pre_hook(lambda *_: self._announce(sharded))
        writes = WriteWatch(unit, sharded)
        unit.register_forward_pre_hook(writes.begin)
        unit.register_forward_hook(writes.end, prepend=True)
        for (_, _, before), (_, _, parameter) in zip(slots, sharded, strict=True):
            own = self._own.setdefault(parameter, nn.Parameter(parameter.detach().to_local()))
            source = sources.pop(before, None)
            if source is not None:
                self.copy_own_rows(source, own.data)
            before.data = on_host[before] if keeps_values else before.data.new_empty(0)

    def _hand_to_fsdp(self, unit: Any, place: int) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        # Autocast would cast these weights anyway, and autograd would then keep a copy of every block on every rank.
        is_cast = unit is not self.root and not any(isinstance(part, nn.Embedding) for part in unit.modules())
        is_lookup = type(unit) is nn.Embedding
        gathered_as = DTYPES.get(self._precision) if is_cast else None
        policy = MixedPrecisionPolicy(gathered_as, gathered_as and torch.float32, cast_forward_inputs=False)
        if unit is not self.root:
            unit.register_forward_hook(_without_views)
        fully_shard(
            unit,
            mesh=self._mesh,
            mp_policy=policy,
            ignored_params=self._whole,
            reshard_after_forward=unit not in self._kept,
        )
        # It must come before FSDP's own hook, which starts the all-gather.
        unit.register_forward_pre_hook(lambda *_: self._reach(place), prepend=True)
        compat.around_exchanges(unit, self._world.exchanging)
        if is_lookup:  # its backward pass does not read the table
            unit.set_unshard_in_backward(False)

    def _reach(self, place: int) -> None:
        if self._is_inside and not self._is_whole:
            self._lockstep.reach(place)

    def _announce(self, sharded: list[Slot]) -> None:
        """Tell `on_gathered` which whole parameter stands for each sharded one in this pass."""
        if self.is_training_pass:
            for module, name, parameter in sharded:
                self.on_gathered(parameter, getattr(module, name))

    def _call(self, forward: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return self.gathered(functools.partial(forward, *arguments, **keywords))

    def gathered(self, work: Callable[[], T]) -> T:
        """Do `work`, which may call the model or any part of it. All ranks must call the same blocks."""
        if self._is_inside:
            return work()
        device = self._world.device
        self._is_inside = True
        self._lockstep.begin_pass()
        try:
            with nullcontext() if torch.is_autocast_enabled(device.type) else autocast(self._precision, device):
                result = self.root(work)
            self._lockstep.end_pass()
        finally:
            self._is_inside = False
        if not self.is_training_pass:  # no backward pass follows
            for unit in self._kept:
                unit.reshard()
        return result

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Gather every unit once, for passes without gradients. All ranks must enter it, within `gathered`."""
        units: list[Any] = self._units
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
            with self._world.exchanging():
                unit.unshard()
        self._is_whole = True
        try:
            yield
        finally:
            self._is_whole = False
            for unit in units:
                unit.set_reshard_after_forward(unit not in self._kept, recurse=False)
                unit.reshard()
            compat.forget_forward_order(self.root)

    def abandon_pass(self) -> None:
        """Forget a pass that an error has ended halfway. This calls no collective."""
        for sharding in (self, *self.companions):
            compat.abandon_sharded_pass(sharding.root)

    def bookmark(self) -> Callable[[], AbstractContextManager[Any]]:
        """Call this before a pass. If the pass fails, the result gives a context in which another takes its place.

        That one leaves out the collectives which the failed one has called. The other ranks then get just the calls
        that they wait for, though with values that mean nothing.
        """
        # After a validation, this pass would prefetch a unit of that one's, and the pass in its place would not.
        compat.forget_forward_order(self.root)
        shardings = [self, *self.companions]
        groups = [group for each in shardings for group in (each._lockstep.group, *each._mesh.get_all_groups())]
        before = {group: compat.collectives_so_far(group) for group in groups}
        calls = [each._lockstep.calls for each in shardings]

        def taking_its_place() -> AbstractContextManager[Any]:
            self.abandon_pass()
            for each, count in zip(shardings, calls, strict=True):
                each._lockstep.calls = count
            return compat.SkippedCollectives({g: compat.collectives_so_far(g) - count for g, count in before.items()})

        return taking_its_place

    @contextmanager
    def training_pass(self) -> Iterator[None]:
        self.is_training_pass = True
        try:
            yield
        finally:
            self.is_training_pass = False

    def own(self, tensor: Any) -> Any:
        """Return this rank's rows of a sharded parameter, as a plain one that shares their memory."""
        return self._own.get(tensor, tensor) if isinstance(tensor, nn.Parameter) else tensor

    def copy_own_rows(self, whole: Tensor, target: Tensor | None = None) -> Tensor:
        start, stop = span(len(whole), self.number, self.count)
        if target is None and not isinstance(whole, Pieces):
            return whole[start:stop]
        target = torch.empty((stop - start, *whole.shape[1:]), dtype=whole.dtype) if target is None else target
        return whole.copy_rows(target, start) if isinstance(whole, Pieces) else target.copy_(whole[start:stop])

    def close(self) -> None:
        self._undo.close()


def _without_views(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    """FSDP hangs its backward hook on a block's output, and an in-place change to a view, as ReLU's, would drop it."""
    return output.clone() if isinstance(output, Tensor) and output.requires_grad and compat.is_view(output) else output


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: copy.copy(value) if name.startswith("_") and isinstance(value, dict) else value
        for name, value in vars(module).items()
    }


def _restore(former: dict[nn.Module, tuple[type[nn.Module], dict[str, Any]]]) -> None:
    for module, (kind, attributes) in former.items():
        compat.forget_sharding(module)
        module.__class__ = kind
        vars(module).clear()
        vars(module).update(attributes)

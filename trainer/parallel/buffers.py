"""Putting a model's buffers back, so that a forward pass leaves no trace in BatchNorm's statistics."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from trainer import compat
from trainer.parallel.world import World

Snapshot = list[Tensor]


class Buffers:
    """Snapshots are one flat tensor per dtype: a few kernels, however many buffers there are."""

    def __init__(self, model: nn.Module, without: Callable[[nn.Module], bool] = lambda _: False) -> None:
        saved = model.state_dict().keys()
        by_dtype: dict[torch.dtype, list[tuple[nn.Module, str]]] = {}
        for path, buffer in model.named_buffers():
            owner, _, name = path.rpartition(".")
            module = model.get_submodule(owner)
            if path in saved and not without(module):
                by_dtype.setdefault(buffer.dtype, []).append((module, name))
        # Looked up by name each time, as a module may replace a buffer instead of changing it.
        self._places = list(by_dtype.values())

    def _groups(self) -> list[list[Tensor]]:
        return [[getattr(module, name) for module, name in places] for places in self._places]

    def tensors(self) -> list[Tensor]:
        return [tensor.detach() for group in self._groups() for tensor in group]

    def snapshot(self) -> Snapshot:
        if not self._places:
            return []
        with torch.no_grad():
            return [compat.flatten(group) if len(group) > 1 else group[0].flatten().clone() for group in self._groups()]

    @torch.no_grad()
    def restore(self, snapshot: Snapshot, only_if: Tensor | None = None) -> None:
        for group, saved in zip(self._groups(), snapshot, strict=True):
            now = compat.flatten(group)
            if len(now) == len(saved):  # a buffer that grows has no earlier value to go back to
                values = saved if only_if is None else torch.where(only_if, saved, now)
                compat.copy_all(group, compat.unflatten(values, group))


class MovingBuffers:
    """Keeps the ranks' buffers equal if training changes one that it reads: a codebook, but no norm's statistics."""

    def __init__(self, modules: nn.Module, world: World) -> None:
        self._world = world
        self._all = Buffers(modules)
        self._read = Buffers(modules, without=lambda module: hasattr(module, "track_running_stats"))
        self._initial = self._read.snapshot()
        self._do_move: bool | None = None if self._initial else False  # known after the first step

    def follow_first_rank(self) -> None:
        if self._do_move is None:
            same = all(map(torch.equal, self._read.snapshot(), self._initial))
            self._do_move = not self._world.all_agree(same)
            self._initial = []
        if self._do_move:
            self._world.broadcast(self._all.tensors())

"""Padding micro-batches, which give all ranks equally many passes and add nothing to any result."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from trainer import ambient
from trainer.assembly.parts import Parts
from trainer.errors import UserError
from trainer.loader.base import Loader
from trainer.loader.sampler import MicroBatch
from trainer.parallel.buffers import Buffers
from trainer.parallel.sync_batchnorm import bring_no_samples, sync_norms
from trainer.parallel.world import World


class Padding:
    """Holds one batch of real samples, which a rank passes through the model whenever it has none of its own."""

    def __init__(self, parts: Parts, loader: Loader, micro_batch: MicroBatch, world: World) -> None:
        self._modules = parts.modules
        self._world = world
        self._batch = loader.peek(micro_batch)
        if self._batch is None:
            raise UserError("none of the first samples can be read, and the ranks need some as padding. Repair them.")
        self._batch = parts.arranger()(self._batch)
        # A synchronised norm must keep what it learns from the other ranks in such a pass.
        self._buffers = Buffers(parts.modules, without=set(sync_norms(parts.modules)).__contains__)

    def batch(self) -> Any:
        return self._world.upload(copy.deepcopy(self._batch))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A pass within this block changes no gradient, no buffer and no norm's statistics."""
        with ExitStack() as undo:
            undo.callback(ambient.padding.reset, ambient.padding.set(True))
            undo.callback(self._buffers.restore, self._buffers.snapshot())
            for norm in sync_norms(self._modules):
                if norm.training:
                    bring_no_samples(norm, undo)
            for parameter in self._modules.parameters():
                if parameter.requires_grad:  # a loss multiplied by zero would still let NaN through
                    undo.enter_context(parameter.register_hook(lambda g: None if g is None else torch.zeros_like(g)))
            yield

"""Adding up gradients over micro-batches and ranks: in floats through DDP, or exactly in integers.

The ledger is a small extra parameter whose "gradient" is whatever else the ranks must add up in a step: the
loss, the count, a request to stop. It travels with the real gradients, so a step needs no second collective.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from trainer import compat
from trainer.config.schema import DistributedConfig
from trainer.parallel.world import World
from trainer.protocols import Outcome

LOSS, WEIGHT, UNREADABLE, STOP, SAVE = ENTRIES = range(5)


class GradientSum(Protocol):
    module: Any  # to be called for each micro-batch
    averaged_over: int

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        """Encloses a micro-batch's forward and backward pass."""

    def absorb(self, loss_scale: Tensor | None) -> None:
        """After each micro-batch."""

    def finish(self, loss_scale: Tensor | None) -> None:
        """After the last micro-batch. Leaves the result in each parameter's `.grad`."""

    def reset(self) -> None:
        """After a pass that may have been left half done on some rank. A collective."""

    def close(self) -> None:
        """Leaves no hook on the parameters."""


class ModelWithLoss(nn.Module):
    """What DDP wraps: the model, the task that calls it, and the ledger."""

    def __init__(
        self,
        model: nn.Module,
        trained: list[nn.Parameter],
        run: Callable[[Any, Any], Outcome],
        world: World,
        config: DistributedConfig,
    ) -> None:
        super().__init__()
        # In a type of its own, the ledger gets a bucket of its own, which compression leaves alone.
        dtype = torch.float32 if config.compress == "none" else torch.float64
        self.ledger = nn.Parameter(torch.zeros(len(ENTRIES), dtype=dtype, device=world.device))
        self.model = model
        own = set(model.parameters())
        self.of_the_task = nn.ParameterList([parameter for parameter in trained if parameter not in own])
        self.trained = trained
        self._run = run
        self._may_skip_parameters = config.find_unused_parameters

    def forward(self, batch: Any, state: Any) -> tuple[Tensor, Outcome]:
        # Made first, so that autograd reaches it last: its hook marks the end of this rank's own work.
        anchor = self.ledger.view(-1)
        if batch is not None:
            return anchor, self._run(batch, state)
        # With no samples a rank must still join the all-reduce, and brings zeros.
        touched = [anchor] if self._may_skip_parameters else self.trained
        nothing = torch.stack([tensor.sum(dtype=torch.float32) for tensor in touched]).sum() * 0
        return anchor, Outcome(nothing, 0, weight=0)


class FloatSum:
    """Micro-batches accumulate in `.grad`; the last one's backward pass runs DDP's all-reduce, which averages."""

    def __init__(self, replica: ModelWithLoss, world: World, config: DistributedConfig) -> None:
        self.module: Any = replica
        self.averaged_over = world.size
        self._replica, self._world, self._config = replica, world, config
        # A lone rank has nothing to add up. Compression rounds its gradients all the same.
        self._wrapped = world.size > 1 or (world.gradient_group is not None and config.compress != "none")
        self.reset()

    def close(self) -> None:
        if self.module is not self._replica:
            compat.unhook(self.module)
            self.module = self._replica

    def reset(self) -> None:
        if not self._wrapped:
            return
        self.close()
        world, config = self._world, self._config
        # Buffers are not sent with each forward pass: rank 0's are copied before evaluation.
        options = compat.without_buffer_sync()
        if config.bucket_mb != DistributedConfig.bucket_mb:
            options["bucket_cap_mb"] = config.bucket_mb  # naming even the default loses the small first bucket
        self._replica.zero_grad()
        with world.heartbeat.flag("waiting"):
            self.module = DistributedDataParallel(
                self._replica,
                process_group=world.gradient_group,
                gradient_as_bucket_view=True,
                find_unused_parameters=config.find_unused_parameters,
                **options,
            )
            compat.stop_timing_iterations(self.module)
            if config.compress != "none":
                self.module.register_comm_hook(world.gradient_group, _compressing_hook(config.compress))
            self._settle_buckets()

    def _settle_buckets(self) -> None:
        """DDP lays its buckets out anew after one backward pass, which changes the order of the additions.

        With that done before the first step, a continued run adds exactly as an unbroken one does.
        """
        anchor, outcome = self.module(None, None)
        torch.autograd.backward([outcome.loss, anchor], [None, torch.zeros_like(anchor)])  # type: ignore[list-item]
        with self.module.no_sync():
            self.module(None, None)
        self._replica.zero_grad()

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        return self.module.no_sync() if self._wrapped and not last else nullcontext()

    def absorb(self, loss_scale: Tensor | None) -> None:
        pass

    def finish(self, loss_scale: Tensor | None) -> None:
        pass


def _compressing_hook(kind: str) -> Callable[..., Any]:
    compress = default_hooks.bf16_compress_hook if kind == "bf16" else default_hooks.fp16_compress_hook

    def hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        lossy = bucket.buffer().dtype == torch.float32
        return (compress if lossy else default_hooks.allreduce_hook)(group, bucket)

    return hook


class ExactSum:
    """Rounds each micro-batch's gradient to a fixed grid and adds integers, for which order does not matter."""

    _GRID, _LEDGER_GRID = 2.0**40, 2.0**24
    _PIECE = 1 << 16  # on a CPU, converting in pieces keeps the temporaries in the cache

    def __init__(self, replica: ModelWithLoss, world: World, most_micro_batches: int) -> None:
        self.module, self.averaged_over = replica, 1
        self._world, self._parameters = world, [*replica.trained, replica.ledger]
        sizes = [parameter.numel() for parameter in self._parameters]
        # The last entry counts the micro-batches that the grid could not hold.
        self._totals = torch.zeros(sum(sizes) + 1, dtype=torch.int64, device=world.device)
        *self._parts, self._overflows = self._totals.split([*sizes, 1])
        self._limit = 2.0**62 / (most_micro_batches + 1)

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def reset(self) -> None:
        self._totals.zero_()

    def close(self) -> None:
        pass

    def _grid(self, parameter: Tensor, loss_scale: Tensor | None) -> Tensor | float:
        if parameter is self.module.ledger:
            return self._LEDGER_GRID
        return self._GRID if loss_scale is None else self._GRID / loss_scale

    def absorb(self, loss_scale: Tensor | None) -> None:
        """Move the micro-batch's gradients into the totals."""
        extremes = []
        for parameter, part in zip(self._parameters, self._parts, strict=True):
            if parameter.grad is None or not parameter.numel():
                continue
            values = _in_memory_order(parameter.grad)
            values = values if values.element_size() >= 4 else values.float()
            piece_size = len(values) if self._world.on_gpu else self._PIECE
            for piece, total in zip(values.split(piece_size), part.split(piece_size), strict=True):
                extremes += piece.mul_(self._grid(parameter, loss_scale)).round_().aminmax()
                if parameter is self.module.ledger:
                    piece.nan_to_num_(0.0, 0.0, 0.0)  # the requests beside a NaN loss must still count
                total += piece.to(torch.int64)
            parameter.grad = None
        self._overflows += ~(torch.stack(extremes).abs().max() < self._limit)

    def finish(self, loss_scale: Tensor | None) -> None:
        self._world.all_reduce(self._totals)
        for parameter, part in zip(self._parameters, self._parts, strict=True):
            total = torch.empty_like(parameter, dtype=torch.promote_types(parameter.dtype, torch.float32))
            _in_memory_order(total).copy_(part).div_(self._grid(parameter, loss_scale))
            parameter.grad = total.to(parameter.dtype)
        ledger: Any = self.module.ledger.grad
        # The step is then skipped like any other whose loss is not finite.
        ledger[LOSS] = torch.where(self._overflows[0] > 0, torch.nan, ledger[LOSS])
        self.reset()


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))

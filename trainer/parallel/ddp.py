"""The usual strategy: micro-batches accumulate in `.grad`, and the last backward pass runs DDP's all-reduce."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from trainer import compat
from trainer.config.schema import Config, DistributedConfig
from trainer.parallel.buffers import MovingBuffers, Snapshot
from trainer.parallel.strategy import ModelWithLoss, Strategy
from trainer.parallel.world import World


class DDPStrategy(Strategy):
    """Every rank holds the whole model, and torch's DDP averages the gradients."""

    def __init__(self, replica: ModelWithLoss, modules: nn.Module, config: Config, world: World) -> None:
        super().__init__(replica, world)
        self.averaged_over = world.size
        self._config = config.distributed
        self._compiles_graphs = world.on_gpu and config.train.compiles_graphs
        # A lone rank has nothing to add up, but compression rounds its gradients all the same.
        self._wrapped = world.size > 1 or (world.gradient_group is not None and self._config.compress != "none")
        self._buffers = MovingBuffers(modules, world)
        self._reached: set[Tensor] = set()  # by the backward pass since the bookmark
        self._hooks: list[Any] = []
        self._in_buckets: list[tuple[Tensor, Tensor]] = []  # each parameter, and its gradient's place in a bucket
        self.reset()

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        if last or not self._wrapped:
            return nullcontext()
        if self.replica.stats.grad is None:  # the step's first pass
            # Added up anywhere else, the gradients would take their memory a second time.
            for parameter, place in self._in_buckets:
                parameter.grad = place.zero_()
        return self.module.no_sync()

    def accumulate(self, number: int, count: int, buffers_before: Snapshot, loss_scale: Tensor | None) -> None:
        if self._compiles_graphs and number == 0 and count > 1 and not self._in_buckets:
            for parameter in self.replica.trained:  # the next pass overwrites the compiled graph's own memory
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()

    def reduce(self, loss_scale: Tensor | None) -> None:
        # The gradients need nothing: DDP has averaged them within the last backward pass.
        self._buffers.follow_first_rank()

    def bookmark(self, last: bool) -> Callable[[Callable[[], object]], object]:
        if not (self._wrapped and last):
            return super().bookmark(last)
        members = [*self.replica.trained, self.replica.stats]
        self._hooks = self._hooks or [each.register_post_accumulate_grad_hook(self._reached.add) for each in members]
        self._reached.clear()

        def finish(empty_pass: Callable[[], object]) -> None:
            if not self._reached:
                empty_pass()
            elif left := [parameter for parameter in members if parameter not in self._reached]:
                # Some buckets may be on their way, and DDP sends each of the others once it is full.
                torch.autograd.backward(left, [parameter.new_zeros(()).expand_as(parameter) for parameter in left])

        return finish

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self.module is not self.replica:
            compat.unhook(self.module)
            self.module = self.replica
        self._in_buckets = []
        super().close()

    def reset(self) -> None:
        if not self._wrapped:
            return
        self.close()
        world = self.world
        config = self._config
        # Buffers are not sent with each forward pass. Rank 0's are copied before evaluation.
        options = compat.without_buffer_sync()
        if config.bucket_mb != DistributedConfig.bucket_mb:
            options["bucket_cap_mb"] = config.bucket_mb  # passing even the default turns off DDP's small first bucket
        with world.heartbeat.flag("waiting"):
            self.module = DistributedDataParallel(
                self.replica,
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
        if not self.replica.may_skip_parameters:  # or a parameter that was skipped would seem to have a gradient
            members = [*self.replica.trained, self.replica.stats]
            self._in_buckets = [(each, each.grad) for each in members if each.grad is not None]
        self.replica.zero_grad()


def _compressing_hook(kind: str) -> Callable[..., Any]:
    compress = default_hooks.bf16_compress_hook if kind == "bf16" else default_hooks.fp16_compress_hook

    def hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        lossy = bucket.buffer().dtype == torch.float32
        return (compress if lossy else default_hooks.allreduce_hook)(group, bucket)

    return hook

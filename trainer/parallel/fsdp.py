"""The strategies fsdp and hsdp. Every backward pass leaves a rank with the gradients of its own rows."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer import compat
from trainer.errors import UserError, some
from trainer.parallel.buffers import MovingBuffers, Snapshot
from trainer.parallel.replicas import compare_replicas
from trainer.parallel.shard_guards import refuse_direct_gradient
from trainer.parallel.sharding import Sharding, ShardRows
from trainer.parallel.strategy import ModelWithLoss, Strategy
from trainer.parallel.world import World
from trainer.protocols import is_padding


class FSDPStrategy(Strategy):
    """Every rank holds some rows of each matrix, with their gradients and their optimizer state."""

    equal_passes = checks_gradients = True

    def __init__(
        self,
        replica: ModelWithLoss,
        named: dict[str, nn.Parameter],
        modules: nn.Module,
        sharding: Sharding,
        world: World,
    ) -> None:
        super().__init__(replica, world)
        if replica.may_skip_parameters and not sharding.can_skip_parameters:
            raise UserError(
                "distributed.find_unused_parameters needs a newer torch for a sharded model. Upgrade torch."
            )
        self.averaged_over = world.size
        self.shard_count = sharding.count
        self._sharding = sharding
        self._named = named
        self._buffers = MovingBuffers(modules, world)
        self._sharded = [parameter for parameter in replica.trained if sharding.own(parameter) is not parameter]
        self._whole = [parameter for parameter in replica.trained if sharding.own(parameter) is parameter]
        self._used: set[Tensor] = set()  # what has had a gradient in this pass, or with find_unused in this step
        self._hooks = {p: p.register_hook(functools.partial(self._note, p)) for p in self._whole}
        self._guards = [
            parameter.register_hook(functools.partial(refuse_direct_gradient, name))
            for name, parameter in named.items()
            if sharding.own(parameter) is not parameter
        ]
        sharding.on_gathered = self._watch

    def _watch(self, sharded: nn.Parameter, gathered: nn.Parameter) -> None:
        if sharded not in self._hooks and gathered.requires_grad:  # FSDP gathers into the same parameter each time
            self._hooks[sharded] = gathered.register_hook(functools.partial(self._note, sharded))

    def _note(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        if not (self._is_padding and self.replica.may_skip_parameters):
            self._used.add(parameter)
        return torch.zeros_like(gradient) if self._is_padding else gradient  # a factor of zero would let NaN through

    def own(self, tensor: Any) -> Any:
        return self._sharding.own(tensor)

    def zero_grad(self) -> None:
        super().zero_grad()
        for parameter in self._sharded:
            self.own(parameter).grad = None
        self._used.clear()

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        # Whole gradients would not fit, so each pass is scattered. Only the sum over hsdp's copies waits for the last.
        root: Any = self._sharding.root
        if self.shard_count < self.world.size:
            root.set_requires_all_reduce(last)
        self._is_padding = is_padding()  # the backward pass may run in another thread
        with self._sharding.training_pass():
            yield

    def accumulate(self, number: int, count: int, buffers_before: Snapshot, loss_scale: Tensor | None) -> None:
        if self.replica.may_skip_parameters:
            return
        if self._is_padding:
            self._used.update(self._named.values() if self._sharding.can_skip_parameters else self._whole)
        if unused := [name for name, parameter in self._named.items() if parameter not in self._used]:
            raise UserError(
                f"these parameters got no gradient: {some(unused, 8)}. If the model skips them on purpose, set "
                "distributed.find_unused_parameters=true; if it never uses them, list them in optimizer.freeze."
            )
        self._used.clear()

    @torch.no_grad()
    def reduce(self, loss_scale: Tensor | None) -> None:
        """One all-reduce adds up the vectors' gradients, the statistics, and the shards' parts of the norm."""
        stats = self.replica.stats
        whole = self._whole
        trained = self.replica.trained
        for parameter in self._sharded:
            self.own(parameter).grad = None if parameter.grad is None else parameter.grad.to_local()  # type: ignore[attr-defined]
        gradients = [self.own(parameter).grad for parameter in self._sharded]
        own = [gradient for gradient in gradients if gradient is not None and gradient.numel()]
        squares = compat.total_norm(own).float().square() if own else stats.new_zeros(())
        for parameter in whole:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        summed: list[Any] = [squares * self.shard_count, stats.grad, *(parameter.grad for parameter in whole)]
        if self.replica.may_skip_parameters:
            summed.append(torch.tensor([p in self._used for p in trained], dtype=stats.dtype, device=stats.device))
        flat = torch.cat([tensor.reshape(-1) for tensor in summed])
        self.world.all_reduce(flat)
        compat.copy_all(summed, compat.unflatten(flat.div_(self.world.size), summed))
        uses = zip(trained, summed[-1].tolist(), strict=True) if self.replica.may_skip_parameters else ()
        for parameter, is_used in uses:
            self.own(parameter).grad = self.own(parameter).grad if is_used else None
        self._shards_norm = summed[0].sqrt()
        self._buffers.follow_first_rank()

    def gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        of_vectors = [parameter.grad for parameter in self._whole if parameter.grad is not None]
        return compat.total_norm([self._shards_norm, *of_vectors])

    def bookmark(self, last: bool) -> Callable[[Callable[[], object]], object]:
        taking_its_place = self._sharding.bookmark()

        def finish(empty_pass: Callable[[], object]) -> None:
            with taking_its_place():
                empty_pass()

        return finish

    def reset(self) -> None:
        """Only a failed capture of a graph calls for this, and a sharded step is never captured."""

    def check_replicas(self, trained: dict[str, nn.Parameter]) -> None:
        if whole := {name: p for name, p in self._named.items() if self.own(p) is p}:
            compare_replicas(whole, self.world)

    def state_dict(self) -> dict[str, Any]:
        state = {name: self.own(value) for name, value in self.replica.model.state_dict(keep_vars=True).items()}
        return {name: value.detach() if isinstance(value, Tensor) else value for name, value in state.items()}

    def as_saved(self, by_name: dict[str, Any]) -> dict[str, Any]:
        return self._map_shards(by_name, lambda own, parameter: ShardRows(own, len(parameter)))

    def as_own(self, by_name: dict[str, Any]) -> dict[str, Any]:
        return self._map_shards(by_name, lambda whole, _: self._sharding.copy_own_rows(whole))

    def _map_shards(self, by_name: dict[str, Any], change: Any) -> dict[str, Any]:
        def mapped(value: Any, parameter: nn.Parameter) -> Any:
            if isinstance(value, dict):
                return {key: mapped(item, parameter) for key, item in value.items()}
            return change(value, parameter) if isinstance(value, Tensor) and value.ndim > 1 else value

        sharded = self._sharding.names
        return {name: mapped(value, sharded[name]) if name in sharded else value for name, value in by_name.items()}

    def close(self) -> None:
        for hook in (*self._hooks.values(), *self._guards):
            hook.remove()
        self.zero_grad()

"""Optimizers over parameter groups, with state that is stored by parameter name."""

import functools
import warnings
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from trainer import compat
from trainer.config.schema import OptimizerConfig
from trainer.device.host_values import HostValues
from trainer.parallel.transfer import broadcast, gather
from trainer.parallel.world import World
from trainer.storage.torch_files import copy_out

Group = dict[str, Any]


def built_in_optimizer(config: OptimizerConfig) -> functools.partial[Any]:
    if config.name == "adamw":
        return functools.partial(torch.optim.AdamW, betas=(config.betas[0], config.betas[1]), eps=config.eps)
    return functools.partial(torch.optim.SGD, momentum=config.momentum, nesterov=config.nesterov)


class Optimizer(ABC):
    """Learning rates and decays always come from the config, never from a checkpoint: a changed one takes effect."""

    graph_obstacle: str | None = None

    def __init__(self, groups: list[Group], names: dict[nn.Parameter, str], config: OptimizerConfig) -> None:
        self.groups = groups
        self._names = names
        self._config = config
        self.size = len(names)
        self.base = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        for base in self.base:
            base["lr"] = float(base["lr"])  # some optimizers keep a tensor, which each step overwrites
        self.frozen: list[Group] = []  # the hyperparameters that a CUDA graph would freeze

    def set_lr(self, factor: float, epochs_done: int, scheduled: list[Group] | None = None) -> float:
        """Set the rates and return the first group's. `scheduled` has a torch scheduler's values for each group."""
        decays = self._config.decay_epochs is None or epochs_done < self._config.decay_epochs
        wanted = scheduled or self.base
        self.frozen = [
            {
                **{key: values[key] for key in ("momentum", "betas") if key in values},
                "weight_decay": base["weight_decay"] * decays,
            }
            for values, base in zip(wanted, self.base, strict=True)
        ]
        for group, frozen in zip(self.groups, self.frozen, strict=True):
            group.update(frozen)
        self._write_lrs([values["lr"] * factor for values in wanted])
        return wanted[0]["lr"] * factor

    def take_over(self, old: "Optimizer") -> None:
        """Take the state of an optimizer that had fewer parameters. All ranks must call it."""
        self.load_state_dict(old.state_dict())

    @abstractmethod
    def _write_lrs(self, lrs: list[float]) -> None: ...

    @abstractmethod
    def step(self, divisor: Tensor, skip: Tensor) -> None:
        """Update the weights with the gradients divided by `divisor`. Do nothing if `skip` is 1."""

    @abstractmethod
    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Return the state, complete on rank 0. This is a collective when the state is sharded."""

    @abstractmethod
    def load_state_dict(self, saved: dict[str, dict[str, Any]]) -> None: ...


class FusedOptimizer(Optimizer):
    """SGD or AdamW, whose kernels divide the gradients and skip the step on the device, so the host never waits."""

    def __init__(
        self,
        groups: list[Group],
        names: dict[nn.Parameter, str],
        config: OptimizerConfig,
        world: World,
        shard: bool = False,
    ) -> None:
        self._world = world
        make = built_in_optimizer(config)
        kind: Any = make.func
        options = make.keywords
        self._sharded = shard and world.size > 1
        self._outer: Any
        if self._sharded:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self._outer = ZeroRedundancyOptimizer(groups, kind, world.gradient_group, fused=True, **options)
        else:
            self._outer = kind(groups, fused=True, **options)
        self._local = self._outer.optim if self._sharded else self._outer
        self._own = [parameter for group in self._local.param_groups for parameter in group["params"]]
        if config.name == "sgd" and config.momentum:
            # Fused SGD leaves these uninitialised if its very first step is skipped.
            for parameter in self._own:
                self._local.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        super().__init__(self._outer.param_groups, names, config)
        # The GPU's kernels take the rates in float32, and the CPU's in float64.
        self._lrs = HostValues(len(groups), torch.float32 if world.on_gpu else torch.float64, world.device)
        for group, lr in zip(self._outer.param_groups, self._lrs.tensor.unbind(), strict=True):
            group["lr"] = lr
            if world.on_gpu and "capturable" in group:
                group["capturable"] = True  # the fused kernel is the same either way
                warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")

    def take_over(self, old: Optimizer) -> None:
        state = old.state_dict()
        self.load_state_dict(broadcast(state, self._world.rank > 0, self._world) if self._sharded else state)

    def _write_lrs(self, lrs: list[float]) -> None:
        self._lrs.write(lrs)

    def step(self, divisor: Tensor, skip: Tensor) -> None:
        compat.set_divisor_and_skip(self._local, divisor, skip)
        if self._sharded:
            with self._world.heartbeat.flag("waiting"):
                self._outer.step()
        else:
            self._outer.step()

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        own = {self._names[parameter]: state for parameter, state in self._local.state.items() if state}
        parts = gather(own, self._world) if self._sharded else [own]
        return {name: state for part in parts for name, state in part.items()}

    def load_state_dict(self, saved: dict[str, dict[str, Tensor]]) -> None:
        for parameter in self._own:
            for key, value in saved.get(self._names[parameter], {}).items():
                # The kernels walk memory, not indices: state must be laid out as its parameter is.
                room = torch.empty_like(value if key == "step" else parameter, device=parameter.device)
                self._local.state[parameter][key] = copy_out(value, room)

"""Fused SGD and AdamW over parameter groups, with state that is stored by parameter name."""

import warnings
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from trainer import compat
from trainer.config import OptimizerConfig
from trainer.distributed.host_values import HostValues
from trainer.distributed.world import World
from trainer.errors import UserError, some


def freeze(model: nn.Module, config: OptimizerConfig) -> None:
    for pattern in config.freeze:
        for parameter in _matching(model, pattern, "optimizer.freeze"):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("the model has no parameter to train. Check optimizer.freeze and the model.")


def _matching(model: nn.Module, pattern: str, key: str) -> set[nn.Parameter]:
    named = list(model.named_parameters(remove_duplicate=False))
    found = {parameter for name, parameter in named if fnmatchcase(name, pattern)}
    if not found:
        names = [name for name, _ in named]
        raise UserError(f"{key}: the pattern {pattern} matches no parameter. They are named like {some(names, 4)}.")
    return found


def _head(model: Any) -> set[nn.Parameter]:
    named = model.get_classifier() if hasattr(model, "get_classifier") else []
    heads = [head for head in compat.tree_leaves(named) if isinstance(head, nn.Module)]  # a distilled model has two
    if not heads:
        layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)}
        if not layers:
            raise UserError("optimizer.head_lr is set, but the model has no Linear layer. Use optimizer.groups.")
        last_of_auxiliary = {
            name.split(".")[0]: layer for name, layer in layers.items() if name.lower().startswith("aux")
        }
        heads = [[*layers.values()][-1], *last_of_auxiliary.values()]
    return {parameter for head in heads for parameter in head.parameters()}


def parameter_groups(model: nn.Module, config: OptimizerConfig) -> list[dict[str, Any]]:
    """One group for each pair of lr and decay. The group at optimizer.lr comes first."""
    rules = [(rule, _matching(model, rule.match, "optimizer.groups")) for rule in config.groups]
    head = _head(model) if config.head_lr is not None else set()
    groups: dict[tuple[Any, float], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        lr = config.head_lr if parameter in head else config.lr
        decay = config.weight_decay if parameter.ndim > 1 or config.decay_norms_and_biases else 0.0
        if rule := next((rule for rule, members in rules if parameter in members), None):
            lr = lr if rule.lr is None else rule.lr
            decay = decay if rule.weight_decay is None else rule.weight_decay
        groups.setdefault((lr, decay), []).append(parameter)
    ordered = sorted(groups.items(), key=lambda item: item[0][0] != config.lr)
    return [{"params": members, "lr": lr, "weight_decay": decay} for (lr, decay), members in ordered]


class Optimizer:
    """Learning rates and decays always come from the config, never from a checkpoint: a changed one takes effect."""

    def __init__(self, model: nn.Module, config: OptimizerConfig, world: World, shard: bool = False) -> None:
        self._config, self._world = config, world
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        groups = parameter_groups(model, config)
        self._base = [(group["lr"], group["weight_decay"]) for group in groups]
        kind: Any = torch.optim.SGD
        options: dict[str, Any] = {"momentum": config.momentum, "nesterov": config.nesterov}
        if config.name == "adamw":
            kind, options = torch.optim.AdamW, {"betas": tuple(config.betas), "eps": config.eps}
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
        # The GPU's kernels take the rates in float32, and the CPU's in float64.
        self._lrs = HostValues(len(groups), torch.float32 if world.on_gpu else torch.float64, world.device)
        for group, lr in zip(self._outer.param_groups, self._lrs.tensor.unbind(), strict=True):
            group["lr"] = lr
            if world.on_gpu and "capturable" in group:
                group["capturable"] = True  # the fused kernel is the same either way
                warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        self.decays = True

    def set_lr(self, factor: float, epochs_done: int) -> float:
        """Returns the first group's."""
        self._lrs.write([lr * factor for lr, _ in self._base])
        self.decays = self._config.decay_epochs is None or epochs_done < self._config.decay_epochs
        for group, (_, decay) in zip(self._outer.param_groups, self._base, strict=True):
            group["weight_decay"] = decay * self.decays
        return self._base[0][0] * factor

    def step(self, divisor: Tensor, skip: Tensor) -> None:
        """The fused kernels divide the gradients and skip the step on the device, so the host never waits."""
        compat.set_divisor_and_skip(self._local, divisor, skip)
        if self._sharded:
            with self._world.beacon.flag("waiting"):
                self._outer.step()
        else:
            self._outer.step()

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """All of it on rank 0. A collective when the state is sharded."""
        own = {self._names[parameter]: state for parameter, state in self._local.state.items() if state}
        if not self._sharded:
            return own
        on_host = {name: {key: value.cpu() for key, value in state.items()} for name, state in own.items()}
        return {name: state for part in self._world.gather_object(on_host) for name, state in part.items()}

    def load_state_dict(self, saved: dict[str, dict[str, Tensor]]) -> None:
        for parameter in self._own:
            for key, value in saved.get(self._names[parameter], {}).items():
                # The kernels walk memory, not indices: state must be laid out as its parameter is.
                like = value.to(parameter.device) if key == "step" else parameter
                self._local.state[parameter][key] = torch.empty_like(like).copy_(value)

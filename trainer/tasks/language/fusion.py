"""Finds the norms, rotary embeddings and gates of a model that one kernel can compute, and puts it in their place.

A site is known by what it computes: its own code must give the formula's values on random inputs. So this needs no
list of architectures, and leaves alone a model that does anything more.
"""

import functools
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trainer.compat import forward_replaced
from trainer.tasks.language.kernels import FORMULAS, Kernels
from trainer.tasks.language.trials import Draw, difference

_ROWS = 2
_TOKENS = 5
_SAME_FORMULA = 1e-5
_ROPE = "apply_rotary_pos_emb"
_EPS_NAMES = ("variance_epsilon", "eps")


@dataclass(eq=False)
class Site(ABC):
    """A place in a model, with its own code and the call of a kernel as two functions of the same inputs."""

    name: ClassVar[str]
    module: Any

    @abstractmethod
    def kind(self) -> tuple[Any, ...]:
        """Sites of one kind compute the same, so that a trial of one serves for all."""

    @abstractmethod
    def inputs(self, draw: Draw) -> list[Tensor]: ...

    @abstractmethod
    def plain(self, *inputs: Tensor) -> Any: ...

    @abstractmethod
    def fused(self, kernels: Kernels, *inputs: Tensor) -> Any: ...

    @abstractmethod
    def fuse(self, kernels: Kernels, undo: ExitStack) -> None: ...

    def difference(self, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> float:
        return difference(functools.partial(self.fused, kernels), self.plain, self.inputs(Draw(device, dtype)))


@dataclass(eq=False)
class _Norm(Site):
    name = "RMSNorm"
    eps: float
    offset: float  # Gemma adds 1 to its weights

    def kind(self) -> tuple[Any, ...]:
        return type(self.module), self.module.weight.shape, self.eps, self.offset

    def inputs(self, draw: Draw) -> list[Tensor]:
        width = len(self.module.weight)
        sizes = draw.constant([10.0, self.eps**0.5])[:, None, None]  # eps shows only in small values
        return [(draw(_ROWS, _TOKENS, width).detach() * sizes).requires_grad_(), draw(width)]

    def plain(self, *inputs: Tensor) -> Tensor:
        return torch.func.functional_call(self.module, {"weight": inputs[1]}, inputs[0])

    def fused(self, kernels: Kernels, *inputs: Tensor) -> Tensor:
        return kernels.norm(inputs[0], inputs[1], self.eps, self.offset)

    def fuse(self, kernels: Kernels, undo: ExitStack) -> None:
        undo.enter_context(forward_replaced(self.module, functools.partial(self._forward, kernels)))

    def _forward(self, kernels: Kernels, hidden_states: Tensor) -> Tensor:
        return self.fused(kernels, hidden_states, self.module.weight)


@dataclass(eq=False)
class _Gate(Site):
    name = "gated MLP"
    kernel: str

    def kind(self) -> tuple[Any, ...]:
        return type(self.module), repr(self.module.act_fn), self.kernel

    def inputs(self, draw: Draw) -> list[Tensor]:
        width = getattr(self.module.gate_proj, "out_features", 64)
        return [draw(_ROWS, _TOKENS, width, spread=3.0), draw(_ROWS, _TOKENS, width, spread=30.0)]  # a clamp would show

    def plain(self, *inputs: Tensor) -> Tensor:
        gate, up = inputs
        # A forward that reads any other attribute fails on this stand-in.
        projections = {"gate_proj": lambda _: gate, "up_proj": lambda _: up, "down_proj": lambda hidden: hidden}
        return type(self.module).forward(SimpleNamespace(act_fn=self.module.act_fn, **projections), up)

    def fused(self, kernels: Kernels, *inputs: Tensor) -> Tensor:
        return getattr(kernels, self.kernel)(*inputs)

    def fuse(self, kernels: Kernels, undo: ExitStack) -> None:
        undo.enter_context(forward_replaced(self.module, functools.partial(self._forward, kernels)))

    def _forward(self, kernels: Kernels, x: Tensor) -> Tensor:
        return self.module.down_proj(self.fused(kernels, self.module.gate_proj(x), self.module.up_proj(x)))


@dataclass(eq=False)
class _Rope(Site):
    """Its `module` is the Python module whose function the attention calls. Other models may share that."""

    name = "RoPE"
    own: Any
    heads: tuple[int, int]  # of the queries and of the keys
    width: int

    def kind(self) -> tuple[Any, ...]:
        return self.module, self.heads, self.width

    def inputs(self, draw: Draw) -> list[Tensor]:
        angles = draw(_ROWS, _TOKENS, self.width // 2, spread=3.0).detach().repeat(1, 1, 2)
        heads = [draw(_ROWS, _TOKENS, count, self.width).transpose(1, 2) for count in self.heads]
        return [*heads, angles.cos(), angles.sin()]

    def plain(self, *inputs: Tensor) -> Any:
        return self.own(*inputs)

    def fused(self, kernels: Kernels, *inputs: Tensor) -> Any:
        return kernels.rope(*inputs)

    def fuse(self, kernels: Kernels, undo: ExitStack) -> None:
        undo.callback(setattr, self.module, _ROPE, getattr(self.module, _ROPE))
        setattr(self.module, _ROPE, functools.partial(self._apply, kernels))

    def _apply(self, kernels: Kernels, *inputs: Any, **options: Any) -> Any:
        is_usual = len(inputs) == 4 and not options and [each.ndim for each in inputs] == [4, 4, 3, 3]
        is_usual = is_usual and inputs[0].shape[-1] == inputs[2].shape[-1] == self.width
        if is_usual and (inputs[0].is_cuda or not kernels.needs_gpu):
            return kernels.rope(*inputs)
        return self.own(*inputs, **options)


def find_sites(model: Any) -> list[Site]:
    """This reads no weights, and so works on an outline too."""
    is_known: dict[tuple[Any, ...], bool] = {}
    sites = []
    for site in _candidates(model):
        if site.kind() not in is_known:
            is_known[site.kind()] = _has_the_formula(site)
        if is_known[site.kind()]:
            sites.append(site)
    return sites


def _has_the_formula(site: Site) -> bool:
    try:
        return site.difference(FORMULAS, torch.device("cpu"), torch.float32) <= _SAME_FORMULA
    except (AttributeError, TypeError, ValueError, RuntimeError):  # its code wants other inputs
        return False


def _candidates(model: Any) -> Iterator[Site]:
    modules = [module for module in model.modules() if _takes_one_input(module)]
    for module in modules:
        eps = next((getattr(module, name) for name in _EPS_NAMES if hasattr(module, name)), None)
        shapes = {name: parameter.ndim for name, parameter in module.named_parameters(recurse=False)}
        if is_rms_norm(module) and shapes == {"weight": 1} and isinstance(eps, float):
            yield from (_Norm(module, eps, offset) for offset in (0.0, 1.0))
        elif all(hasattr(module, name) for name in ("gate_proj", "up_proj", "down_proj", "act_fn")):
            yield from (_Gate(module, kernel) for kernel in ("swiglu", "geglu"))
    homes = {sys.modules[type(m).__module__]: m for m in model.modules() if type(m).__name__.endswith("Attention")}
    for home, attention in homes.items():
        count = getattr(getattr(attention, "config", None), "num_attention_heads", None)
        if hasattr(home, _ROPE) and count and hasattr(attention, "head_dim"):
            heads = count, count // getattr(attention, "num_key_value_groups", 1)
            yield _Rope(home, getattr(home, _ROPE), heads, attention.head_dim)


def is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("RMSNorm")


def _takes_one_input(module: nn.Module) -> bool:
    is_candidate = is_rms_norm(module) or hasattr(module, "gate_proj")
    # A forward on the instance is someone's patch, which must stay.
    return is_candidate and "forward" not in vars(module) and len(inspect.signature(module.forward).parameters) == 1

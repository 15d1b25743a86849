"""BatchNorm with statistics over all ranks. The layers keep their classes: only their call of batch_norm changes."""

import math
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer import compat
from trainer.compat import forward_replaced
from trainer.config.schema import Config

_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d
_ENOUGH_SAMPLES = 16


def synchronize_norms(model: nn.Module, config: Config, ranks: int, undo: ExitStack) -> bool:
    """Carry out distributed.sync_batchnorm until `undo` closes. Return whether any norm is synchronised."""
    norms = [module for module in model.modules() if isinstance(module, _NORMS)]
    is_wanted = config.distributed.sync_batchnorm
    if is_wanted == "auto":
        is_wanted = any(norm.training for norm in norms) and _ranks_leave_too_few(config, ranks)
    if not is_wanted or ranks == 1:
        return False
    for norm in norms:
        undo.enter_context(forward_replaced(norm, _SynchronizedForward(norm)))
    return bool(norms)


def _ranks_leave_too_few(config: Config, ranks: int) -> bool:
    # A norm that only some ranks call would wait for the others for ever.
    if config.train.invariant or config.distributed.find_unused_parameters:
        return False
    batch = config.train.batch_size
    limit = config.train.micro_batch_size
    on_one_rank = min(batch, limit) if type(limit) is int else batch
    return math.ceil(batch / ranks) < min(on_one_rank, _ENOUGH_SAMPLES)


class _SynchronizedForward:
    def __init__(self, norm: nn.Module) -> None:
        self._norm = norm

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        forward = type(self._norm).forward
        if not self._norm.training or not dist.is_initialized():
            return forward(self._norm, *arguments, **options)
        with _OverAllRanks():
            return forward(self._norm, *arguments, **options)


class _OverAllRanks(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is nn.functional.batch_norm:
            function = _batch_norm
        return function(*arguments, **(options or {}))


def _batch_norm(
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return nn.functional.batch_norm(inputs, running_mean, running_var, weight, bias, False, momentum, eps)
    if inputs.is_cuda:
        return compat.sync_batch_norm(inputs, weight, bias, running_mean, running_var, eps, momentum)

    # torch has no kernels for this on the CPU.
    others = [0, *range(2, inputs.ndim)]
    by_channel = [1, -1] + [1] * (inputs.ndim - 2)
    values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    own_count = values.new_tensor([values.numel() / values.shape[1]])
    totals = _SumOverRanks.apply(torch.cat([values.sum(others), own_count]))
    count = totals[-1].detach()
    mean = totals[:-1] / count
    centred = values - mean.view(by_channel)
    variance = _SumOverRanks.apply(centred.square().sum(others)) / count
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var.dtype), momentum)
    normed = centred * (variance + eps).rsqrt().view(by_channel)
    if weight is not None:
        normed = normed * weight.view(by_channel)
    if bias is not None:
        normed = normed + bias.view(by_channel)
    return normed.to(inputs.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, own: Tensor) -> Tensor:
        total = own.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradients[0])


def sync_norms(model: nn.Module) -> list[nn.Module]:
    """Return the norms that call collectives: those synchronised here, and the user's own SyncBatchNorm layers."""
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.SyncBatchNorm) or isinstance(vars(module).get("forward"), _SynchronizedForward)
    ]


def bring_no_samples(norm: nn.Module, undo: ExitStack) -> None:
    """Until `undo` closes, the norm joins its collectives with an empty batch, and returns zeros."""
    given: list[Tensor] = []

    def before(_: nn.Module, inputs: Any) -> Tensor:
        given.append(inputs[0])
        # torch sends an empty batch's statistics in its dtype, and any other's in float32. NCCL would hang on that.
        return inputs[0][:0].to(torch.promote_types(inputs[0].dtype, torch.float32))

    def after(_: nn.Module, __: Any, empty: Tensor) -> Tensor:
        # The sums keep the norm in the autograd graph: its backward pass is a collective, and DDP awaits its gradients.
        zero = sum((parameter.sum() * 0 for parameter in norm.parameters()), empty.sum())
        return torch.zeros_like(given.pop()) + zero

    undo.enter_context(norm.register_forward_pre_hook(before))
    undo.enter_context(norm.register_forward_hook(after))

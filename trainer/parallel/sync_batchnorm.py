"""BatchNorm with statistics over all ranks."""

import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import UserError

_CONVERTIBLE_NORMS = ("torch.", "timm.")


def with_sync_batchnorm(model: nn.Module) -> nn.Module:
    """Convert the norms to SyncBatchNorm. torch's converter would drop a subclass's code, such as timm's activation."""
    for name, module in model.named_modules():
        is_norm = isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)
        if is_norm and not f"{type(module).forward.__module__}.".startswith(_CONVERTIBLE_NORMS):
            raise UserError(
                f"distributed.sync_batchnorm would drop the forward method of {name} ({type(module).__name__}). "
                "Derive it from nn.SyncBatchNorm, or make the norm a child module."
            )
    convert, modes = nn.SyncBatchNorm.convert_sync_batchnorm, {name: m.training for name, m in model.named_modules()}
    if "timm" in sys.modules:
        from timm.layers import convert_sync_batchnorm as convert  # type: ignore[no-redef]
    model = convert(model)
    for name, module in model.named_modules():  # a norm that the user froze stays frozen
        module.training = modes.get(name, module.training)
    return model


def sync_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.SyncBatchNorm)]


def bring_no_samples(norm: nn.Module, undo: ExitStack) -> None:
    """Until `undo` closes, the norm joins its collectives with an empty batch, and returns zeros."""
    given: list[Tensor] = []

    def before(_: nn.Module, inputs: Any) -> Tensor:
        given.append(inputs[0])
        return inputs[0][:0]

    def after(_: nn.Module, __: Any, empty: Tensor) -> Tensor:
        # The sums keep the norm in the autograd graph: its backward pass is a collective, and DDP awaits its gradients.
        zero = sum((parameter.sum() * 0 for parameter in norm.parameters()), empty.sum())
        return torch.zeros_like(given.pop()) + zero

    undo.enter_context(norm.register_forward_pre_hook(before))
    undo.enter_context(norm.register_forward_hook(after))

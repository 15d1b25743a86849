"""What the trainer knows of peft's models, whoever has built them. This does not import peft."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from trainer.compat.torch import uncompiled

PREFIX = "base_model.model."  # peft puts this before each name


def has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def bare_model(model: Any) -> Any:
    """Return the model within the wrappers of peft and of torch.compile. Its layers keep their adapters."""
    model = uncompiled(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def adapter_layers(model: nn.Module) -> list[Any]:
    """Return the layers whose adapters can be turned off. A learned prompt has none."""
    return [module for module in model.modules() if hasattr(module, "_disable_adapters")]


@contextmanager
def adapters_off(layers: list[Any]) -> Iterator[None]:
    """peft's `disable_adapter` also sets each adapter's requires_grad, which would undo optimizer.freeze."""
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


class _OutsideAutocast:
    """True whenever autocast is off for this kind of device."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type

    def __bool__(self) -> bool:
        return not torch.is_autocast_enabled(self._device_type)


def spare_casts(model: nn.Module, device: torch.device, undo: ExitStack) -> None:
    """peft casts each input to the adapters' float32. Autocast would cast it back, and autograd would keep the copy."""
    switch = _OutsideAutocast(device.type)
    for layer in model.modules():
        if getattr(layer, "cast_input_dtype_enabled", None) is True:
            undo.callback(setattr, layer, "cast_input_dtype_enabled", True)
            layer.cast_input_dtype_enabled = switch  # type: ignore[assignment]

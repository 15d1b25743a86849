"""model.quantize=nf4: the frozen linear layers of the base are held in four bits, through bitsandbytes."""

import importlib.util
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainer import deferred
from trainer.config.schema import require
from trainer.errors import UserError
from trainer.interfaces.model import QuantizedMatrix, is_to_be_quantized
from trainer.protocols import report_progress

_BLOCK = 64  # this many weights share a scale
_VALUES_AT_ONCE = 1 << 22


def check_quantize(quantize: Any, lora_rank: int | None) -> None:
    require(quantize in (None, "nf4"), "model.quantize", quantize, "nf4 or null")
    if quantize and not lora_rank:
        raise UserError("model.quantize=nf4 freezes the base, and so needs adapters. Set model.lora_rank=16.")
    if quantize and not importlib.util.find_spec("bitsandbytes"):
        raise UserError("model.quantize=nf4 needs the quantize extra. Install it: pip install bitsandbytes.")


def mark(model: Any) -> None:
    """Choose the layers, as transformers does: every linear one but the head."""
    head = model.get_output_embeddings()
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    spared = set(head.modules()) if head is not None else set()
    for layer in _linear_layers(model):
        weight: Any = layer.weight
        weight.to_be_quantized = uses[weight] == 1 and not weight.requires_grad and layer not in spared
    if not any(is_to_be_quantized(parameter) for parameter in model.parameters()):
        raise UserError("model.quantize=nf4 finds no frozen linear layer in this model. Leave it out.")


def _linear_layers(model: nn.Module) -> Iterator[Any]:
    return (layer for layer in model.modules() if type(layer) is nn.Linear or type(layer).__name__ == "Conv1D")


def _marked(model: nn.Module) -> list[Any]:
    return [layer for layer in _linear_layers(model) if is_to_be_quantized(layer.weight)]


def _pack(layer: Any) -> "NF4Matrix":
    values = deferred.values_of(layer.weight)
    return _room_for(layer).fill(values if isinstance(layer, nn.Linear) else values.T)


def _room_for(layer: Any) -> "NF4Matrix":
    shape = layer.weight.shape
    return NF4Matrix(shape if isinstance(layer, nn.Linear) else torch.Size(shape[::-1]), layer.weight.dtype)


def quantize(model: nn.Module, device: torch.device | None = None, ranks: deferred.Ranks | None = None) -> None:
    """Quantise one layer at a time, so that the base is never held in full precision. Each rank takes a share."""
    layers = sorted(_marked(model), key=lambda layer: layer.weight.numel())
    rank = ranks.rank if ranks else 0
    size = ranks.size if ranks else 1
    own = {layer: _pack(layer).to(device) for layer in layers[rank::size]}
    for number, layer in enumerate(layers):
        layer.packed = own.pop(layer) if layer in own else _room_for(layer).to(device)
        if ranks:
            ranks.broadcast(layer.packed.buffers(), number % size)
        layer.forward = _Forward(layer)
        del layer.weight
        layer.weight = layer.packed.scales.new_empty(0, dtype=layer.packed.dtype)  # models read its dtype


def as_quantized(model: nn.Module) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """Yield each marked weight with the values that it has in four bits, into which adapters must be merged."""
    for layer in _marked(model):
        values = _pack(layer).values()
        yield layer.weight, values if isinstance(layer, nn.Linear) else values.T


class NF4Matrix(QuantizedMatrix):
    """A matrix in NF4. No checkpoint holds it. It is always made on the CPU, so that it is the same each time."""

    codes: Tensor
    scales: Tensor

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = shape
        self.dtype = dtype
        self.register_buffer("codes", torch.empty((shape.numel() + 1) // 2, 1, dtype=torch.uint8), persistent=False)
        self.register_buffer("scales", torch.empty(math.ceil(shape.numel() / _BLOCK)), persistent=False)

    def fill(self, matrix: Tensor) -> "NF4Matrix":
        from bitsandbytes.functional import quantize_4bit

        parts = []
        for values in matrix.flatten().split(_VALUES_AT_ONCE):
            parts.append(quantize_4bit(values, blocksize=_BLOCK, quant_type="nf4"))
            report_progress()
        self.codes = torch.cat([codes for codes, _ in parts])
        self.scales = torch.cat([state.absmax for _, state in parts])
        return self

    def values(self) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = QuantState(self.scales, self.shape, blocksize=_BLOCK, quant_type="nf4", dtype=self.dtype)
        return dequantize_4bit(self.codes, state)


class _Forward:
    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __call__(self, inputs: Tensor) -> Tensor:
        output = _Product.apply(inputs, self._layer.packed)
        return output if self._layer.bias is None else output + self._layer.bias.to(output.dtype)


class _Product(torch.autograd.Function):
    """Unpacks the matrix again in the backward pass. Autograd would keep every layer's unpacked copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed: NF4Matrix) -> Tensor:
        ctx.packed = packed
        return nn.functional.linear(inputs, packed.values())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient @ ctx.packed.values().to(gradient.dtype), None

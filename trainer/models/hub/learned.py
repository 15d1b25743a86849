"""What the adapters of earlier stages have learned, kept as low-rank terms beside the base that they are merged into.

A fine-tune changes the weights by far less than a step of four bits, so quantising the merged base would undo it. A
base in four bits is therefore packed without these terms, and adds them in its forward pass.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

_FILE = "learned.tensors"  # transformers would take a .safetensors file for a part of the model


class Learned(nn.Module):
    """A frozen term `up @ down` of a linear layer's matrix. No checkpoint holds it."""

    down: Tensor
    up: Tensor

    def __init__(self, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.register_buffer("down", down, persistent=False)
        self.register_buffer("up", up, persistent=False)

    def matrix(self) -> Tensor:
        return self.up @ self.down

    def forward(self, inputs: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(self.down.dtype)
        return functional.linear(functional.linear(inputs, self.down), self.up)


def layer_named(model: Any, name: str) -> Any:
    """Return the layer that has this name without adapters, or None. A model with another head may lack it."""
    try:
        layer = model.get_base_model().get_submodule(name)
    except AttributeError:
        return None
    return getattr(layer, "base_layer", layer)


def read_learned(folder: Path | None) -> dict[str, Learned]:
    tensors = load_file(folder / _FILE) if folder and (folder / _FILE).exists() else {}
    names = {key.rpartition(".")[0] for key in tensors}
    return {name: Learned(tensors[f"{name}.down"], tensors[f"{name}.up"]) for name in names}


def learned_by(model: Any, earlier: dict[str, Learned]) -> dict[str, Learned]:
    """Join the model's LoRA terms with the `earlier` ones of its base. Call this before they are merged."""
    found = dict(earlier)
    for name, layer in model.get_base_model().named_modules():
        is_lora = "default" in getattr(layer, "lora_A", {}) and not getattr(layer, "lora_variant", None)
        if is_lora and layer.lora_A["default"].weight.ndim == 2:
            downs = [layer.lora_A["default"].weight.detach().float()]
            ups = [layer.lora_B["default"].weight.detach().float() * layer.scaling["default"]]
            if name in earlier:
                downs.append(earlier[name].down)
                ups.append(earlier[name].up)
            found[name] = Learned(torch.cat(downs), torch.cat(ups, 1))
    return found


def write_learned(terms: dict[str, Learned], folder: Path) -> None:
    save_file(
        {f"{name}.{part}": values for name, term in terms.items() for part, values in term.named_buffers()},
        folder / _FILE,
    )

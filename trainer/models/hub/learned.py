"""What the adapters of earlier stages have learned, kept as low-rank terms beside the base that they are merged into.

A fine-tune changes the weights by less than a step of bfloat16, let alone of four bits, so rounding the merged base
would undo it. Such a base is therefore rounded without these terms, and adds them in its forward pass.
"""

import os
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from trainer import deferred
from trainer.interfaces.model import info_of
from trainer.models.hub.pretrained import merged_base_of
from trainer.storage.files import read_json, write_json

_LINEAGE = "lineage.json"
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


@dataclass
class Lineage:
    """The published model under a merged base, if all stages since then were adapters, and how they have used it."""

    name: str
    revision: str | None
    tokens: list[int] = field(default_factory=list)  # those whose rows were trained
    is_quantized: bool = False
    is_narrow: bool = False  # whether it was rounded to bfloat16

    @classmethod
    def read(cls, folder: Path) -> "Lineage | None":
        """If the model's own folder is gone, look where it would be had it moved along with `folder`."""
        saved = read_json(folder / _LINEAGE)
        if not saved:
            return None
        relative = saved.pop("relative_name", None)
        lineage = cls(**saved)
        if relative and lineage.is_gone and os.path.isdir(os.path.abspath(folder / relative)):
            lineage.name = os.path.abspath(folder / relative)
        return lineage

    @property
    def is_gone(self) -> bool:
        return os.path.isabs(self.name) and not os.path.isdir(self.name)

    def write(self, folder: Path) -> None:
        relative = os.path.relpath(self.name, folder) if os.path.isabs(self.name) else None
        write_json(folder / _LINEAGE, {**asdict(self), "relative_name": relative})


def lineage_of(model: Any) -> Lineage | None:
    """Return the lineage of a model with adapters, its own stage included."""
    base = info_of(model).base_weights
    assert base
    merged = merged_base_of(model)
    earlier = Lineage.read(merged) if merged else Lineage(base["name"], base["revision"])
    if earlier is None:
        return None
    return Lineage(
        name=earlier.name,
        revision=earlier.revision,
        tokens=sorted({*earlier.tokens, *base["tokens"]}),
        is_quantized=earlier.is_quantized or bool(base.get("quantize")),
        is_narrow=earlier.is_narrow or base["dtype"] == "bfloat16",
    )


class _Unlearned:
    """A merged matrix without its term. It is worked out when it is read, so no process holds all of them."""

    def __init__(self, merged: Tensor, left: Tensor, right: Tensor) -> None:
        self._merged = merged
        self._left = left
        self._right = right

    def __len__(self) -> int:
        return len(self._merged)

    def __getitem__(self, rows: slice) -> Tensor:
        return self._merged[rows].float() - self._left[rows] @ self._right

    def to(self, dtype: torch.dtype) -> Tensor:
        return self[:].to(dtype)


def hold_apart(model: Any, terms: dict[str, Learned]) -> None:
    """Take the terms out of the model's matrices, which must be placeholders, and add them in the forward pass."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for name, term in terms.items():
        layer = layer_named(model, name)
        weight: Any = getattr(layer, "weight", None)
        if deferred.is_placeholder(weight) and uses[weight] == 1 and layer is not model.get_output_embeddings():
            factors = (term.up, term.down) if isinstance(layer, nn.Linear) else (term.down.T, term.up.T)
            weight.deferred_values = _Unlearned(weight.deferred_values, *factors)
            layer.learned = term
            layer.register_forward_hook(_add_learned)


def _add_learned(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + layer.learned(inputs[0]).to(output.dtype) if hasattr(layer, "learned") else output


@torch.no_grad()
def fold_in(model: nn.Module) -> None:
    """Undo `hold_apart`, in a model that has its values in float32."""
    layers: list[Any] = [layer for layer in model.modules() if hasattr(layer, "learned")]
    for layer in layers:
        matrix = layer.learned.matrix()
        layer.weight += matrix if isinstance(layer, nn.Linear) else matrix.T
        del layer.learned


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

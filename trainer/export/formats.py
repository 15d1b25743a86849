"""The single-file formats. Each writer saves a file, loads it again, and returns how far it is from the model."""

import io
import json
import logging
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from trainer.checkpoint.weights import METADATA_KEY
from trainer.compat import tree_leaves
from trainer.errors import UserError

TOLERANCE = 1e-3  # relative to the largest output


@dataclass
class Exportable:
    """A model, with all that a writer needs to trace it, describe it and check it."""

    model: nn.Module
    metadata: dict[str, Any]
    # The module to trace, its inputs for a given batch size, and the names of its inputs and outputs.
    traced: nn.Module
    inputs: Callable[[int], tuple[Tensor, ...]]
    input_names: list[str]
    output_names: list[str]


def require_onnx() -> None:
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise UserError(
            f"an .onnx export needs the onnx extra ({error.name} is missing). "
            "Install it: pip install '.[onnx]' in the ddp-trainer folder."
        ) from None


def write_safetensors(item: Exportable, path: Path) -> float:
    state = {
        name: value.contiguous().clone() for name, value in item.model.state_dict().items() if isinstance(value, Tensor)
    }
    path.write_bytes(safetensors.torch.save(state, {METADATA_KEY: json.dumps(item.metadata), "format": "pt"}))
    loaded = safetensors.torch.load_file(path)
    is_same = loaded.keys() == state.keys() and all(torch.equal(loaded[name], state[name]) for name in state)
    return 0.0 if is_same else 1.0


def write_pt2(item: Exportable, path: Path) -> float:
    with open(path, "wb") as file:
        torch.export.save(_trace(item), file, extra_files={f"{METADATA_KEY}.json": json.dumps(item.metadata)})
    with open(path, "rb") as file:
        return _difference(item, torch.export.load(file).module())


def write_onnx(item: Exportable, path: Path) -> float:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    example = item.inputs(2)
    with redirect_stdout(io.StringIO()):
        program: Any = torch.onnx.export(
            item.traced,
            example,
            dynamo=True,
            dynamic_shapes=_any_batch(item.traced, example),
            input_names=item.input_names,
            output_names=item.output_names,
        )
    program.model.metadata_props[METADATA_KEY] = json.dumps(item.metadata)
    path.write_bytes(program.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def call(*inputs: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(item.input_names, inputs, strict=True)}
        used = {entry.name: feed[entry.name] for entry in session.get_inputs()}
        return [torch.from_numpy(array) for array in session.run(None, used)]

    return _difference(item, call)


def _any_batch(module: nn.Module, example: tuple[Tensor, ...]) -> Any:
    """Mark each batch dimension as dynamic. Marking by tensor avoids mirroring the signature of `forward`."""
    shapes = torch.export.ShapesCollection()
    for tensor in example:
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    return shapes.dynamic_shapes(module, example)


def _trace(item: Exportable) -> torch.export.ExportedProgram:
    example = item.inputs(2)
    # With oneDNN off, no choice of kernel narrows the batch sizes that the program accepts.
    with redirect_stderr(io.StringIO()), torch.backends.mkldnn.flags(enabled=False):
        return torch.export.export(item.traced, example, dynamic_shapes=_any_batch(item.traced, example))


@torch.no_grad()
def _difference(item: Exportable, exported: Callable[..., Any]) -> float:
    """Return the largest relative difference from the model, at batch sizes other than the traced one."""
    differences = []
    for size in (1, 5):
        inputs = item.inputs(size)
        for ours, theirs in zip(tree_leaves(item.traced(*inputs)), tree_leaves(exported(*inputs)), strict=True):
            differences.append((ours.double() - theirs).abs().max() / ours.abs().max().clamp(min=1e-6))
    return float(torch.stack(differences).max())


WRITERS = {".pt2": write_pt2, ".safetensors": write_safetensors, ".onnx": write_onnx}

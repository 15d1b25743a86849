"""Objects that were passed to a Python call, as targets of a config.

The run keeps the model's structure and the task as pickles, so that later commands can build them.
"""

import io
import logging
from pathlib import Path
from typing import Any

from trainer.errors import UserError, first_line

log = logging.getLogger(__name__)

objects: dict[str, Any] = {}  # for as long as a call lasts
_pickles: dict[str, bytes] = {}
parcels: list[Path] = []  # objects that the caller of `ranks=N` has pickled, until this rank has its device
_device = "cpu"


def passed(name: str, run_dir: str | None) -> Any:
    if name in objects:
        return objects[name]
    try:
        with open(Path(run_dir or "/nonexistent", f"{name}.pickle"), "rb") as file:
            return _load(file)
    except Exception as error:
        cause = "" if isinstance(error, FileNotFoundError) else f" ({first_line(error)})"
        raise UserError(
            f"this run was given its {name} by a Python call, and cannot build it again{cause}. Pass it again, or "
            "name a _target_ for it."
        ) from None


def is_gone(node: Any) -> bool:
    return isinstance(node, dict) and node.get("_target_") == f"{__name__}.passed" and node["name"] not in objects


def offer(given: dict[str, Any], to_keep: bool) -> None:
    """Pickled now, before training has touched them."""
    import cloudpickle
    from torch.nn.parameter import is_lazy

    global _device
    _device = "cpu"
    objects.clear()
    _pickles.clear()
    objects.update(given)
    weights = {id(value) for value in given["model"].parameters() if not is_lazy(value)} if "model" in given else set()

    class WithoutWeights(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            return (id(value), tuple(value.shape), value.dtype, value.requires_grad) if id(value) in weights else None

    for name in given.keys() & {"model", "task"} if to_keep else ():
        try:
            (WithoutWeights if name == "model" else cloudpickle.Pickler)(content := io.BytesIO()).dump(given[name])
            _pickles[name] = content.getvalue()
        except Exception as error:
            log.warning("the %s cannot be pickled (%s), so later calls must be given it too", name, first_line(error))


def use_device(device: str) -> None:
    """Tensors that were pickled on a GPU go to this one. Going back to theirs would give every rank a context there."""
    from trainer.compat import TensorUnpickler

    global _device
    if parcels:
        with open(parcels.pop(), "rb") as file:
            offer(TensorUnpickler(file, device).load(), to_keep=True)
    _device = device


def store(folder: Path) -> None:
    for name, content in _pickles.items():
        (folder / f"{name}.pickle").write_bytes(content)


def _load(file: Any) -> Any:
    import torch

    from trainer.compat import TensorUnpickler

    made: dict[int, torch.nn.Parameter] = {}

    class WithEmptyWeights(TensorUnpickler):
        def persistent_load(self, identity: Any) -> Any:
            number, shape, dtype, trained = identity
            if number not in made:  # tied weights stay tied
                made[number] = torch.nn.Parameter(torch.zeros(shape, dtype=dtype), trained)
            return made[number]

    loaded = WithEmptyWeights(file, _device).load()
    return loaded.cpu() if isinstance(loaded, torch.nn.Module) else loaded

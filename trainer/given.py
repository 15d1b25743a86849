"""Objects that were passed to a Python call, as targets of a config.

The run keeps the model's structure and the task as pickles, so that later commands can build them.
"""

import io
import logging
import pickle
from pathlib import Path
from typing import Any

from trainer.errors import UserError, first_line

log = logging.getLogger(__name__)

objects: dict[str, Any] = {}  # for as long as a call lasts
_pickles: dict[str, bytes] = {}


def passed(name: str, run_dir: str | None) -> Any:
    if name in objects:
        return objects[name]
    try:
        with open(Path(run_dir or "/nonexistent", f"{name}.pickle"), "rb") as file:
            return _WithEmptyWeights(file).load()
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


def store(folder: Path) -> None:
    for name, content in _pickles.items():
        (folder / f"{name}.pickle").write_bytes(content)


class _WithEmptyWeights(pickle.Unpickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self._made: dict[int, Any] = {}

    def persistent_load(self, identity: Any) -> Any:
        import torch

        number, shape, dtype, trained = identity
        if number not in self._made:  # tied weights stay tied
            self._made[number] = torch.nn.Parameter(torch.zeros(shape, dtype=dtype), trained)
        return self._made[number]

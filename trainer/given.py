"""The objects that were passed to a Python call.

The config records each as a target, `trainer.given.passed`. The run's folder keeps the model's structure, the task
and the collate function as pickles, so that later commands can build them again.
"""

import inspect
import io
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import Any

from trainer import secrecy
from trainer.errors import UserError, first_line
from trainer.migrations import migrated_name

log = logging.getLogger(__name__)

TARGET = f"{__name__}.passed"
REWARDS = "task.rewards"  # they are an argument of a built-in task, and do not take its place
_ENVIRONMENT = "os.environ"
_MOST_SETTINGS = 1000  # a larger dict is data, such as a vocabulary


@dataclass
class Given:
    """The model, data, task, hooks and metrics that a Python call has passed as objects."""

    objects: dict[str, Any] = field(default_factory=dict)  # by config key
    parcel: Path | None = None  # with `ranks=N`, the pickle of the objects, loaded once the rank has its device
    device: str = "cpu"

    def get(self, name: str, run_dir: str | None) -> Any:
        return self.objects[name] if name in self.objects else passed(name, run_dir, self.device)

    def use_device(self, device: str) -> None:
        """Load pickled GPU tensors onto `device`. Otherwise every rank would get a context on their original GPU."""
        from trainer.compat import TensorUnpickler

        self.device = device
        if self.parcel:
            with open(self.parcel, "rb") as file:
                self.objects = TensorUnpickler(file, device).load()

    def pickles(self) -> dict[str, bytes]:
        """Pickle what later calls need, keyed by file name. Call this before training changes the objects."""
        from torch.nn.parameter import is_lazy

        model = self.objects.get("model")
        files = {}
        weights = set()
        if model is not None:  # what the checkpoints will not hold, such as the base of adapters, stays in the pickle
            weights = {id(value) for value in model.parameters() if not is_lazy(value)} - _never_saved(model)

        for name in self.objects.keys() & {"model", "task", "data.collate", REWARDS}:
            try:
                files[f"{name}.pickle"] = _pickled(self.objects[name], weights if name == "model" else set())
            except Exception as error:
                log.warning("the %s cannot be pickled (%s), so later calls must be given it", name, first_line(error))
        return files


def _never_saved(model: Any) -> set[int]:
    """Return the ids of the frozen parameters that the model's state dict leaves out."""
    frozen = {name: value for name, value in model.named_parameters() if not value.requires_grad}
    if not frozen:
        return set()
    state = model.state_dict(keep_vars=True)
    return {id(value) for name, value in frozen.items() if name not in state} - set(map(id, state.values()))


def _pickled(value: Any, weights: set[int]) -> bytes:
    """Leave out the weights with these ids, and secrets. A function takes along the globals that it uses."""
    import cloudpickle

    variables = secrecy.secret_variables()

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if id(item) in weights:
                return id(item), tuple(item.shape), item.dtype, item.requires_grad
            if item is os.environ:
                return _ENVIRONMENT
            # The pickler meets what holds a text, and so its name, before the text itself.
            for name, member in _members(item).items():
                for key, text in _texts(str(name), member).items():
                    if secrecy.is_secret(key, text):
                        variables.setdefault(text, secrecy.note(key, text))
            if type(item) is not str:
                return None
            stored = secrecy.stored("text", item, variables)
            return None if stored == item else stored

    content = io.BytesIO()
    Pickler(content).dump(value)
    return content.getvalue()


def _texts(name: str, value: Any) -> dict[str, str]:
    """Return the value by its name if it is a text, or the texts of a short list such as (user, password)."""
    if isinstance(value, list | tuple) and len(value) <= _MOST_SETTINGS:
        return {f"{name}.{place}": item for place, item in enumerate(value) if isinstance(item, str)}
    return {name: value} if isinstance(value, str) else {}


def _members(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, dict) and len(item) <= _MOST_SETTINGS:
        return item
    if not isinstance(item, FunctionType):
        return {}
    with suppress(ValueError):  # a variable of the enclosing function has no value yet
        used = inspect.getclosurevars(item)
        defaults = {name: each.default for name, each in inspect.signature(item).parameters.items()}
        return {**used.globals, **used.nonlocals, **defaults}
    return {}


def are_named(datasets: Any) -> bool:
    """Whether this is a dict of datasets by name. One whose keys are numbers is a dataset itself."""
    return isinstance(datasets, Mapping) and bool(datasets) and all(isinstance(name, str) for name in datasets)


def passed(name: str, run_dir: str | None, device: str = "cpu") -> Any:
    """Build the object again from the run's pickle. A model's weights are zeros, until a checkpoint's are loaded."""
    import torch

    from trainer.compat import TensorUnpickler

    made: dict[int, torch.nn.Parameter] = {}

    class WithEmptyWeights(TensorUnpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(*migrated_name(module, name))

        def persistent_load(self, identity: Any) -> Any:
            if isinstance(identity, str):
                return os.environ if identity == _ENVIRONMENT else _with_secrets(identity)
            number, shape, dtype, trained = identity
            if number not in made:  # tied weights stay tied
                made[number] = torch.nn.Parameter(torch.zeros(shape, dtype=dtype), trained)
            return made[number]

    try:
        with open(Path(run_dir or "/nonexistent", f"{name}.pickle"), "rb") as file:
            loaded = WithEmptyWeights(file, device).load()
        if made and _never_saved(loaded) & set(map(id, made.values())):
            raise UserError("neither its pickle nor its checkpoints have its frozen weights")
    except Exception as error:
        cause = "" if isinstance(error, FileNotFoundError) else f" ({first_line(error)})"
        what = {"data.collate": "collate function", REWARDS: "list of rewards"}.get(name, name)
        raise UserError(
            f"this run was given its {what} by a Python call, and cannot build it again{cause}. Pass it again, or "
            "name a _target_ for it."
        ) from None
    return loaded.cpu() if isinstance(loaded, torch.nn.Module) else loaded


def _with_secrets(text: str) -> str:
    try:
        return secrecy.restored(text)
    except KeyError as error:
        raise UserError(
            f"it held a secret, which was not stored, and the variable {error.args[0]} is not set"
        ) from None

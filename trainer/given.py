"""The objects that were passed to a Python call.

The config records each as a target, `trainer.given.passed`. The run's folder keeps the model's structure, the task
and the collate function as pickles, so that later commands can build them again.
"""

import io
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.errors import UserError, first_line

log = logging.getLogger(__name__)

TARGET = f"{__name__}.passed"


@dataclass
class Given:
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
        import cloudpickle
        from torch.nn.parameter import is_lazy

        model, files = self.objects.get("model"), {}
        weights = set() if model is None else {id(value) for value in model.parameters() if not is_lazy(value)}

        class WithoutWeights(cloudpickle.Pickler):
            def persistent_id(self, x: Any) -> Any:
                return (id(x), tuple(x.shape), x.dtype, x.requires_grad) if id(x) in weights else None

        for name in self.objects.keys() & {"model", "task", "data.collate"}:
            try:
                pickler = WithoutWeights if name == "model" else cloudpickle.Pickler
                pickler(content := io.BytesIO()).dump(self.objects[name])
                files[f"{name}.pickle"] = content.getvalue()
            except Exception as error:
                log.warning("the %s cannot be pickled (%s), so later calls must be given it", name, first_line(error))
        return files


def are_named(datasets: Any) -> bool:
    """Whether this is a dict of datasets by name. One whose keys are numbers is a dataset itself."""
    return isinstance(datasets, Mapping) and bool(datasets) and all(isinstance(name, str) for name in datasets)


def passed(name: str, run_dir: str | None, device: str = "cpu") -> Any:
    """Build the object again from the run's pickle. A model's weights are zeros, until a checkpoint's are loaded."""
    import torch

    from trainer.compat import TensorUnpickler

    made: dict[int, torch.nn.Parameter] = {}

    class WithEmptyWeights(TensorUnpickler):
        def persistent_load(self, identity: Any) -> Any:
            number, shape, dtype, trained = identity
            if number not in made:  # tied weights stay tied
                made[number] = torch.nn.Parameter(torch.zeros(shape, dtype=dtype), trained)
            return made[number]

    try:
        with open(Path(run_dir or "/nonexistent", f"{name}.pickle"), "rb") as file:
            loaded = WithEmptyWeights(file, device).load()
    except Exception as error:
        cause = "" if isinstance(error, FileNotFoundError) else f" ({first_line(error)})"
        what = "collate function" if name == "data.collate" else name
        raise UserError(
            f"this run was given its {what} by a Python call, and cannot build it again{cause}. Pass it again, or "
            "name a _target_ for it."
        ) from None
    return loaded.cpu() if isinstance(loaded, torch.nn.Module) else loaded

"""The plain attributes of a model and its task that change in training, such as a counter or an annealed weight."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from trainer.compat import writes_so_far
from trainer.errors import some
from trainer.own_code import code_of
from trainer.parallel.world import World

log = logging.getLogger(__name__)

_BY_RANK = "(by rank)"


class Attributes:
    """Saves the numbers and switches that have changed, and the plain tensors of the user's own classes."""

    def __init__(self, model: nn.Module, task: Any, warns: bool, world: World | None = None) -> None:
        """With `warns`, an attribute that comes to differ between the ranks is reported once."""
        self._warns = warns
        self._world = world
        of_task = task.named_modules(prefix="task") if isinstance(task, nn.Module) else [("task", task)]
        self._owners: dict[str, Any] = {**dict(model.named_modules(prefix="model")), **dict(of_task)}
        own = {id(owner) for owner in _of_own_classes(self._owners.values())}
        self._users = {path for path, owner in self._owners.items() if id(owner) in own}
        self._shapes = {path: _tensor_shapes(self._owners[path]) for path in self._users}
        self._at_start = {key: _stamp(value) for key, value in self._read().items()}
        self._saved: dict[str, Any] = {}

    def _read(self) -> dict[str, Any]:
        return {
            f"{path}.{name}": value
            for path, owner in self._owners.items()
            for name, value in (self._all_of(path) if path in self._users else _floats_of(owner)).items()
        }

    def _all_of(self, path: str) -> dict[str, Any]:
        owner = self._owners[path]
        members = {name: value for name, value in getattr(owner, "__dict__", {}).items() if name != "training"}
        if _tensor_shapes(owner) != self._shapes[path]:  # it keeps a cache, and a whole number may be that cache's size
            return _floats_of(owner)
        return {name: value for name, value in members.items() if _is_number(value) or _is_own_tensor(name, owner)}

    def state_dict(self) -> dict[str, Any] | None:
        """All ranks must call it, since each may have counted its own calls."""
        values = self._read()
        kept = {
            key: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
            for key, value in values.items()
            if key in self._saved or self._at_start.get(key, _stamp(value)) != _stamp(value)
        }
        if not self._world or not self._users or self._world.size == 1:
            return kept or None
        counted = {key: value for key, value in kept.items() if type(value) is int or isinstance(value, Tensor)}
        by_rank = self._world.all_gather_object(counted)
        uneven = [key for key in counted if any(not _is_equal(each.get(key), counted[key]) for each in by_rank)]
        if uneven and self._warns:
            self._warns = False
            log.warning(
                "%s differs between the ranks, which each see only their own samples. If the loss depends on it, "
                "the results depend on the number of ranks.",
                some(uneven),
            )
        return {**kept, _BY_RANK: by_rank} if any(by_rank) else kept or None

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._saved = {key: value for key, value in saved.items() if key != _BY_RANK}
        by_rank = saved.get(_BY_RANK, [])
        if self._world and len(by_rank) == self._world.size:
            self._saved |= by_rank[self._world.rank]
        self.restore()

    def restore(self) -> None:
        self._write(self._saved)

    @contextmanager
    def applied(self, saved: dict[str, Any]) -> Iterator[None]:
        """Within the block, the attributes are those of another of the run's checkpoints."""
        before = self._read()
        self._write({key: value for key, value in self._at_start.items() if _is_number(value)} | saved)
        try:
            yield
        finally:
            self._write(before)

    def _write(self, values: dict[str, Any]) -> None:
        for key in values.keys() & self._at_start.keys():
            path, _, name = key.rpartition(".")
            value = values[key]
            present = getattr(self._owners[path], name)
            if isinstance(value, Tensor) and value is not present:
                value = value.to(present.device if isinstance(present, Tensor) else "cpu", copy=True)
            setattr(self._owners[path], name, value)


@contextmanager
def numbers_kept(model: nn.Module) -> Iterator[None]:
    """Undo what trial passes do to the counters of the user's modules."""
    before = [(module, dict(vars(module)), _tensor_shapes(module)) for module in _of_own_classes(model.modules())]
    try:
        yield
    finally:
        for module, members, shapes in before:
            if shapes == _tensor_shapes(module):
                vars(module).update({name: value for name, value in members.items() if type(value) in (int, float)})


def _of_own_classes(owners: Iterable[Any]) -> list[Any]:
    """Return those whose class has code of the user's."""
    owners = list(owners)
    one_of_each_class = {type(owner): owner for owner in owners}
    own_classes = {kind for kind, owner in one_of_each_class.items() if code_of([owner])}
    return [owner for owner in owners if type(owner) in own_classes]


def _floats_of(owner: Any) -> dict[str, Any]:
    members = getattr(owner, "__dict__", {}).items()
    return {name: value for name, value in members if type(value) in (float, bool) and _is_public(name)}


def _is_public(name: str) -> bool:
    return not name.startswith("_") and name != "training"


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool)


def _is_own_tensor(name: str, owner: Any) -> bool:
    """torch's weight_norm and spectral_norm keep a plain tensor too, which they derive in each call."""
    is_derived = hasattr(owner, f"{name}_v")
    return type(vars(owner)[name]) is Tensor and not is_derived


def _tensor_shapes(owner: Any) -> dict[str, Any]:
    buffers = dict(owner.named_buffers(recurse=False)) if isinstance(owner, nn.Module) else {}
    members = {**getattr(owner, "__dict__", {}), **buffers}
    return {name: value.shape for name, value in members.items() if type(value) is Tensor and value.ndim}


def _stamp(value: Any) -> Any:
    return (value.data_ptr(), writes_so_far(value)) if isinstance(value, Tensor) else value


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.equal(second)
    return type(first) is type(second) and first == second

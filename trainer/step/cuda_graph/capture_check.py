"""The capture check watches eager steps for anything that a graph would freeze or refuse."""

import functools
import itertools
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer import compat, protocols
from trainer.ambient import handling_draws
from trainer.step.cuda_graph.attributes import AttributeWatch
from trainer.watch.stacks import is_infrastructure

_is_infrastructure = functools.cache(is_infrastructure)


class Call(NamedTuple):
    """One operator of a watched step."""

    operator: str
    arguments: list[Any]  # tensors as their shapes and types, and host values as they are
    place: str


def reads_device(operator: Any, arguments: list[Any], options: dict[str, Any], device: torch.device) -> bool:
    """Whether the host must wait for a value, or for the size of the result."""
    tensors = [value for value in arguments if isinstance(value, Tensor)]
    if not any(tensor.device == device for tensor in tensors):
        return False
    name = str(operator)
    tags = getattr(operator, "tags", ())
    if name.startswith("aten.index."):
        return any(index.dtype == torch.bool for index in tensors[1:])
    if name.startswith("aten._to_copy."):
        return torch.device(options.get("device") or device).type != device.type
    sized = options.get("output_size") is not None
    return torch.Tag.data_dependent_output in tags or (torch.Tag.dynamic_output_shape in tags and not sized)


class _Recorder(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.paused = False
        self.calls: list[Call] = []
        self.problem: str | None = None
        self.generators = self.host_generators()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a compiled model would run uncompiled while it is watched

    def host_generators(self) -> Any:
        numpy: Any = np.random.get_state()
        of_torch = b"" if self.device.type == "cpu" else compat.generator_position()
        return random.getstate(), numpy[1].tobytes(), numpy[2:], of_torch

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.paused and not self.problem and not str(operator).startswith("profiler."):
            try:
                self.problem = self._record(operator, compat.tree_leaves((args, kwargs)), kwargs or {})
            except Exception as error:  # watching must never end a step that would have run
                self.problem = f"{operator} cannot be inspected ({error})"
        return operator(*args, **(kwargs or {}))

    def _record(self, operator: Any, arguments: list[Any], options: dict[str, Any]) -> str | None:
        name = str(operator)
        place = _place()
        if self.host_generators() != self.generators:
            return f"a random number is drawn on the host, for the operation{place}"
        if reads_device(operator, arguments, options, self.device):
            return f"the host reads a tensor's value ({name}){place}"
        if name.startswith(("aten._to_copy.", "aten.copy_.")):
            devices = [value.device for value in arguments if isinstance(value, Tensor)] + [options.get("device")]
            if len({torch.device(device).type for device in devices if device}) > 1:
                return f"a tensor is copied between the host and the device{place}"
        if name.startswith("aten.lift_fresh"):
            if arguments[0].ndim:
                return f"a tensor is made from Python's values{place}"
            arguments = [arguments[0].item()]
        self.calls.append(Call(name, [_describe(value) for value in arguments], place))
        return None


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype
    return repr(value) if isinstance(value, int | float | str | torch.dtype) else type(value)


def _place() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_code.co_filename.endswith("step/host.py"):
        if not _is_infrastructure(frame.f_code.co_filename):
            return f" at {frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


class CaptureCheck:
    """A step is fit for capture when it has no sync, changes no Python state, and repeats itself exactly."""

    def __init__(self, attributes: AttributeWatch, device: torch.device) -> None:
        self._attributes = attributes
        self._device = device
        self._calls: list[Call] | None = None
        self.problem: str | None = None
        self.draw_sizes: list[int] = []  # of each call to draw_on_host

    @contextmanager
    def watching(self) -> Iterator[None]:
        recorder = _Recorder(self._device)
        before = self._attributes.read()
        self.draw_sizes = []

        def draw_unwatched(draw: protocols.Draw) -> Tensor:
            untouched = recorder.host_generators() == recorder.generators
            recorder.paused = True
            values = torch.tensor(draw(), dtype=torch.float64).to(self._device)
            self.draw_sizes.append(len(values))
            if untouched:
                recorder.generators = recorder.host_generators()
            recorder.paused = False
            return values

        with handling_draws(draw_unwatched), recorder:
            yield
        self.problem = recorder.problem or self._attributes.change_since(before) or self._difference(recorder.calls)
        self._calls = recorder.calls

    def _difference(self, calls: list[Call]) -> str | None:
        for old, new in itertools.zip_longest(self._calls or calls, calls, fillvalue=Call("nothing", [], "")):
            if old.operator != new.operator:
                return f"one step runs {old.operator} where the next runs {new.operator}{new.place or old.place}"
            if old.arguments != new.arguments:
                return f"a shape or a Python number given to {new.operator} changes between steps{new.place}"
        return None

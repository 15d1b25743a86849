"""One captured device half, with the tensors that its replays read and write."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.ambient import handling_draws
from trainer.device.cuda import map_tensors
from trainer.device.cuda_graph import CudaGraph
from trainer.device.host_values import HostValues
from trainer.protocols import Draw
from trainer.step.device import DeviceHalf
from trainer.step.types import Executed, Staged


class Layout:
    """A micro-batch's tensors, and its shapes, dtypes and Python values, which must not change between replays."""

    def __init__(self, staged: Staged) -> None:
        self.tensors: list[Tensor] = []
        self._form = map_tensors(self._note, tuple(staged))

    def _note(self, tensor: Tensor) -> Any:
        self.tensors.append(tensor)
        return tensor.shape, tensor.dtype, tensor.stride() if tensor.layout == torch.strided else None

    def matches(self, other: "Layout") -> bool:
        try:
            return bool(self._form == other._form)
        except (ValueError, RuntimeError):  # it holds arrays, or objects with tensors that we cannot reach
            return False


class CapturedStep:
    """A CUDA graph of the device half. Each replay first copies the batch into the graph's own inputs."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self.graph = CudaGraph(device)

    def capture(self, device_half: DeviceHalf, staged: Staged, draw_sizes: list[int]) -> None:
        self.layout = Layout(staged)
        inputs = map_tensors(Tensor.clone, staged)
        self._inputs = Layout(inputs).tensors
        self._drawn = [HostValues(size, torch.float64, self._device) for size in draw_sizes]
        self._draws: list[Draw] = []

        def keep_for_replays(draw: Draw) -> Tensor:
            self._draws.append(draw)
            return self._drawn[len(self._draws) - 1].tensor

        with handling_draws(keep_for_replays):
            self._outputs = self.graph.capture(lambda: device_half.run([inputs]))
        self._gradients = [(parameter, parameter.grad) for parameter in self._model.parameters()]
        self._witness = next(pair for pair in self._gradients if pair[1] is not None)

    def replay(self, layout: Layout) -> Executed:
        """Replay the step on these inputs. The next replay overwrites the result."""
        for fixed, tensor in zip(self._inputs, layout.tensors, strict=True):
            fixed.copy_(tensor)
        for draw, drawn in zip(self._draws, self._drawn, strict=True):
            drawn.write(draw())
        self.graph.replay()
        if self._witness[0].grad is not self._witness[1]:  # an eager step came between
            for parameter, gradient in self._gradients:
                parameter.grad = gradient
        return self._outputs

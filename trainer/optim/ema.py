"""An exponential moving average of the model's weights and running statistics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer import compat
from trainer.device.host_values import HostValues
from trainer.optim.spectral_norm import spectral_norms
from trainer.storage.torch_files import copy_out


class EMA:
    """Keeps the average that train.ema_decay asks for, and lends it to the model for scoring."""

    def __init__(self, model: nn.Module, decay: float, own: Callable[[Any], Any] = lambda tensor: tensor) -> None:
        """`own` returns the part of a parameter that this rank holds."""
        self._model = model
        self._decay = decay
        self._own = own
        self._is_applied = False
        state = self._state()
        # Tied weights have several names and one average; constant masks that hold infinity need none.
        moving = {
            tensor: name
            for name, tensor in state.items()
            if isinstance(tensor, Tensor)
            and (tensor.is_floating_point() or tensor.is_complex())
            and tensor.isfinite().all()
        }
        self._names = list(moving.values())
        self._live = list(moving)
        # One flat tensor per dtype. With the lerp's weight on the device, each tensor would need its own kernel.
        self._rows = []
        averages: dict[Tensor, Tensor] = {}
        for dtype in dict.fromkeys(tensor.dtype for tensor in self._live):
            alike = [tensor for tensor in self._live if tensor.dtype == dtype]
            # In 16 bits, a thousandth of a weight's change would be rounded away.
            row = compat.flatten(alike).detach().to(torch.promote_types(dtype, torch.float32), copy=True)
            averages.update(zip(alike, compat.unflatten(row, alike), strict=True))
            self._rows.append((row, alike, HostValues(1, row.dtype, row.device)))
        self.tensors = [averages[tensor] for tensor in self._live]
        self._spectral_norms = [norm for norm in spectral_norms(model) if own(norm.weight) in averages]
        self.of_buffers = [averages[tensor] for tensor in self._live if not isinstance(tensor, nn.Parameter)]

    def _state(self) -> dict[str, Any]:
        return {name: self._own(value) for name, value in self._model.state_dict(keep_vars=True).items()}

    def set_decay(self, steps_done: int) -> None:
        # Early on the decay is lower, or the random initial weights would linger.
        decay = min(self._decay, (1 + steps_done) / (10 + steps_done))
        for _, _, weight in self._rows:
            weight.write([1 - decay])

    @torch.no_grad()
    def update(self) -> None:
        for row, live, weight in self._rows:
            row.lerp_(compat.flatten(live).to(row.dtype), weight.tensor[0])

    def _derive_buffers(self) -> None:
        """Replace the averages of buffers that derive from a weight. For a sharded model this is a collective."""
        if self._is_applied:
            return
        averaged = dict(zip(self._live, self.tensors, strict=True))
        for norm in self._spectral_norms:
            left, right = norm.vectors_of(_whole(averaged[self._own(norm.weight)], norm.weight))
            averaged[norm.left].copy_(left)
            averaged[norm.right].copy_(right)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the averaged weights inside the block."""
        self._derive_buffers()
        pairs = list(zip(self._live, self.tensors, strict=True))
        # Swapping needs no second copy of the model, but would round an average that is wider than its weight.
        alike = [(live, averaged) for live, averaged in pairs if live.dtype == averaged.dtype]
        alike += [(live, averaged.to(live.dtype)) for live, averaged in pairs if live.dtype != averaged.dtype]
        _swap(alike)
        self._is_applied = True
        try:
            yield
        finally:
            self._is_applied = False
            _swap(alike)

    def state_dict(self) -> dict[str, Tensor]:
        """Return a complete state dict of the model, with the averaged values."""
        self._derive_buffers()
        averaged = dict(zip(self._live, self.tensors, strict=True))
        state = self._state()
        return {name: averaged.get(v, v) if isinstance(v, Tensor) else v for name, v in state.items()}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in zip(self._names, self.tensors, strict=True):
            copy_out(saved[name], tensor)


def _whole(rows: Tensor, like: Any) -> Tensor:
    if not hasattr(like, "device_mesh"):
        return rows
    spread = type(like).from_local(rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
    return spread.full_tensor()


@torch.no_grad()
def _swap(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for first, second in pairs:
        held = first.clone()
        first.copy_(second)
        second.copy_(held)

"""A copy of the training state in host memory, from which a checkpoint is written while training goes on."""

import copy
import mmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEAST_MAPPED_BYTES = 1 << 16  # a process may have only so many mappings


class StagingBuffer:
    """The buffer keeps its memory between copies, since fresh pages cost more than the copying."""

    def __init__(self) -> None:
        self._held: dict[str, Tensor] = {}

    def take(self, content: dict[str, Any]) -> dict[str, Any]:
        """Return a copy that is valid until the next call. Tensors that share memory share it in the copy too."""
        pairs: dict[Any, tuple[Tensor, Tensor]] = {}
        mirror: dict[str, Any] = self._mirror(content, "", pairs)
        for live, held in pairs.values():
            held.copy_(live.detach())
        return mirror

    def allocate(self, content: dict[str, Any]) -> None:
        self._mirror(content, "", {})

    def touch(self) -> None:
        """Make the kernel back the allocated memory with pages. This overwrites the last copy."""
        for held in self._held.values():
            held.zero_()

    def _mirror(self, value: Any, path: str, pairs: dict[Any, tuple[Tensor, Tensor]]) -> Any:
        if isinstance(value, dict):
            mirror = copy.copy(value)  # which keeps a Counter's type, and the modules' versions of a state dict
            for key, item in value.items():
                mirror[key] = self._mirror(item, f"{path}/{key}", pairs)
            return mirror
        if isinstance(value, list | tuple) and any(isinstance(item, Tensor | list | tuple | dict) for item in value):
            items = [self._mirror(item, f"{path}/{place}", pairs) for place, item in enumerate(value)]
            return tuple(items) if isinstance(value, tuple) else items
        if not isinstance(value, Tensor):
            return copy.deepcopy(value) if isinstance(value, np.ndarray | list | set) else value
        identity = (value.device, value.data_ptr(), value.shape, value.stride(), value.dtype)
        if identity not in pairs:
            held = self._held.get(path)
            if held is None or (held.shape, held.dtype) != (value.shape, value.dtype):
                held = self._held[path] = _room_for(value)
            pairs[identity] = value, held
        return pairs[identity][1]


def _room_for(tensor: Tensor) -> Tensor:
    if tensor.nbytes < _LEAST_MAPPED_BYTES:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    # Private pages would turn copy-on-write when loader workers fork, and the next copy would double them.
    # An anonymous shared mapping does not, and takes no room in /dev/shm.
    return torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype).view(tensor.shape)

"""Numbers that the host decides and the device reads."""

from collections.abc import Sequence

import torch


class HostValues:
    """One tensor that is overwritten in place, in the order of the device's queue, and only when a value changes."""

    def __init__(self, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.zeros(count, dtype=dtype, device=device)
        self._values: Sequence[float] = ()

    def write(self, values: Sequence[float]) -> None:
        if values != self._values:
            self._values = values
            # A copy from pageable memory would block the host.
            staged = torch.tensor(values, dtype=self.tensor.dtype, device="cpu", pin_memory=self.tensor.is_cuda)
            self.tensor.copy_(staged, non_blocking=True)

"""Autocast, and the loss scale that fp16 needs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_GROWTH_INTERVAL_STEPS = 2000
# Below this an overflow is no longer put down to the scale.
LOWEST_SCALE = 2.0**-10


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, _DTYPES[precision])


class LossScale:
    """GradScaler's rule without its pass over the gradients, which the step's own norm makes needless."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), 2.0**16, device=device)
        self._good_steps = torch.zeros((), device=device)

    def update(self, overflowed: Tensor) -> None:
        good_steps = torch.where(overflowed, 0.0, self._good_steps + 1)
        grow = good_steps >= _GROWTH_INTERVAL_STEPS
        self.scale = (self.scale * torch.where(overflowed, 0.5, 1.0 + grow)).clamp(LOWEST_SCALE, 2.0**24)
        self._good_steps = torch.where(grow, 0.0, good_steps)

    def state(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "good_steps": self._good_steps}

    def load(self, saved: dict[str, Tensor]) -> None:
        self.scale.copy_(saved["scale"])
        self._good_steps.copy_(saved["good_steps"])

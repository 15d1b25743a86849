"""The loss scale that fp16 needs."""

import torch
from torch import Tensor

_GROWTH_INTERVAL_STEPS = 2000
# Below this an overflow is no longer blamed on the scale.
LOWEST_SCALE = 2.0**-10


class LossScale:
    """Follows GradScaler's rule, but needs no pass over the gradients, since the step's norm shows an overflow."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), 2.0**16, device=device)
        self._good_steps = torch.zeros((), device=device)

    def update(self, overflowed: Tensor) -> None:
        good_steps = torch.where(overflowed, 0.0, self._good_steps + 1)
        grow = good_steps >= _GROWTH_INTERVAL_STEPS
        self.scale.mul_(torch.where(overflowed, 0.5, 1.0 + grow)).clamp_(LOWEST_SCALE, 2.0**24)
        self._good_steps.copy_(torch.where(grow, 0.0, good_steps))

    def state_dict(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "good_steps": self._good_steps}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        self.scale.copy_(saved["scale"])
        self._good_steps.copy_(saved["good_steps"])

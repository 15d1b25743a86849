"""The places at which a trial looks into a step, or changes it. A run that trains has no observer."""

from typing import Protocol

from torch import Tensor, nn


class RateFactors(Protocol):
    """Stands in for the job's schedule."""

    def factor(self, step: int, plateau_drops: int = 0) -> float: ...


class StepObserver:
    """Its defaults change nothing. A CUDA graph replays what its methods do on the device, and calls neither."""

    holds_weights = False  # the optimizer takes no step
    schedule: RateFactors | None = None

    def before_pass(self) -> None:
        """The pass's generators have been seeded, and its batch is on the device."""

    def before_update(self, trained: dict[str, nn.Parameter], divisor: Tensor) -> None:
        """The ranks have added up the gradients. Divided by `divisor`, they are those of the step's mean loss."""

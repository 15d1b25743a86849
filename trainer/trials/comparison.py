"""Compares the steps of two trials, and puts the result into words."""

import math
from dataclasses import dataclass

from trainer.report.checks import Check
from trainer.trials.recording import StepRecord
from trainer.trials.sketches import Distance, distance, relative

_LEAST_LOSS = 0.1  # a loss that is near 0 by design, as GRPO's is, is measured by this


@dataclass
class StepComparison:
    """One step of a trial, beside the same step of the trial that it should equal."""

    expected: StepRecord
    found: StepRecord

    def __post_init__(self) -> None:
        expected, found = self.expected, self.found
        self.gradients = distance(expected.gradients, found.gradients)
        self.weights = distance(expected.weights, found.weights)
        self.loss = relative(abs(found.loss - expected.loss), max(abs(expected.loss), _LEAST_LOSS))
        self.norm = relative(abs(found.gradient_norm - expected.gradient_norm), expected.gradient_norm)
        self.largest = max(self.gradients.largest, self.weights.largest, self.loss, self.norm)

    def first_difference(self, tolerance: float) -> str:
        parts: dict[str, Distance] = {"the gradient of ": self.gradients, "": self.weights}
        for words, part in parts.items():
            if name := part.first_beyond(tolerance):
                return f"{words}{name} differs by {part.by_name[name]:.2g} in step {self.found.number}"
        what, size = ("loss", self.loss) if not self.loss <= tolerance else ("gradient's norm", self.norm)
        return f"the {what} differs by {size:.2g} in step {self.found.number}"

    def as_check(self, name: str, tolerance: float) -> Check:
        expected, found = self.expected, self.found
        figures = (
            f"loss {found.loss:.6g} against {expected.loss:.6g}, gradient's norm {found.gradient_norm:.5g} against "
            f"{expected.gradient_norm:.5g}; differs by up to {self.largest:.2g}, tolerance {tolerance:.2g}"
        )
        return Check(f"{name}, step {found.number}", "pass" if self.largest <= tolerance else "fail", figures)


class Comparison:
    """The steps that two trials have in common. A step that both have skipped shows nothing, and is left out."""

    def __init__(self, expected: list[StepRecord], found: list[StepRecord], may_overflow: bool = False) -> None:
        """With `may_overflow`, so is one that either has skipped, as happens while fp16's loss scale settles."""
        by_number = {record.number: record for record in expected}
        pairs = [(by_number[record.number], record) for record in found if record.number in by_number]
        shows_nothing = any if may_overflow else all
        self.steps = [StepComparison(*pair) for pair in pairs if not shows_nothing(r.is_skipped for r in pair)]
        self.largest = max((step.largest for step in self.steps), default=math.inf)

    def first_difference(self, tolerance: float) -> str:
        beyond = (step.first_difference(tolerance) for step in self.steps if not step.largest <= tolerance)
        return next(beyond, "no step has a finite loss and gradient")

    def as_checks(self, name: str, tolerance: float, most: int) -> list[Check]:
        """Show the first step that differs and those before it, or else the last steps."""
        checks = [step.as_check(name, tolerance) for step in self.steps]
        end = next((place + 1 for place, check in enumerate(checks) if check.status == "fail"), len(checks))
        return checks[: max(end, most)][-most:]

"""A torch.profiler trace of chosen steps, one file per rank."""

from pathlib import Path

import torch


class StepProfiler:
    """Traces the steps that log.profile_steps names."""

    def __init__(self, steps: list[int], file: Path) -> None:
        self._steps = range(steps[0], steps[-1] + 1) if steps else range(0)
        self._file = file
        self._profile: torch.profiler.profile | None = None

    def before_step(self, step: int) -> None:
        if step not in self._steps:
            self.close()
        elif self._profile is None:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()

    def close(self) -> None:
        if self._profile is not None:
            self._profile.stop()
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._profile.export_chrome_trace(str(self._file))
            self._profile = None

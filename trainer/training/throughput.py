"""Throughput, where each step's time goes, and which rank holds the others up."""

import logging
import statistics
from collections import Counter

import torch

from trainer.parallel.world import World

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 3  # these start workers, compile and tune
_PARTS = {"data": ("data",), "compute": ("forward", "backward", "optimizer"), "waiting": ("reduce",)}
_OF_ROLLOUTS = ("sampling", "reward")
_HARDLY = 0.1
_SLOWER_BY = 1.5
_NOTICEABLE_SECONDS = 0.01
_WINDOWS_IN_A_ROW = 2


class Throughput:
    """Counts samples and seconds, leaving out the first steps."""

    def __init__(self) -> None:
        self._steps = 0
        self._samples = self._seconds = self._read_samples = self._read_seconds = 0.0

    def add(self, samples: int, seconds: float) -> None:
        if self._steps <= _WARM_UP_STEPS:
            self._samples = self._seconds = self._read_samples = self._read_seconds = 0.0
        self._steps += 1
        self._samples += samples
        self._seconds += seconds

    def steady(self) -> float | None:
        """Samples per second since the warm-up, without evaluation and saving."""
        return self._samples / self._seconds if self._seconds else None

    def recent(self) -> float | None:
        """Samples per second since the last call."""
        samples = self._samples - self._read_samples
        seconds = self._seconds - self._read_seconds
        self._read_samples = self._samples
        self._read_seconds = self._seconds
        return samples / seconds if seconds else None


class Breakdown:
    """Splits the time of a step into loading, computing and waiting, and notices a slow rank."""

    def __init__(self, world: World, step: int) -> None:
        self._world = world
        self._before = self._totals(step, 0)  # the heartbeat's clock may have run through earlier jobs of a sweep
        self._suspect = (-1, "")
        self._windows = 0
        self._bounds: Counter[str] = Counter()

    def _totals(self, step: int, work_done: int) -> list[float]:
        seconds = self._world.heartbeat.seconds
        usual = [sum(seconds[phase] for phase in phases) for phases in _PARTS.values()]
        return [*usual, work_done, *(seconds[phase] for phase in _OF_ROLLOUTS), step]

    def measure(self, step: int, work_done: int) -> dict[str, float]:
        """Return the ranks' mean milliseconds per step since the last call; GPU times are sampled. A collective."""
        world = self._world
        now = self._totals(step, work_done)
        *window, steps = (new - old for new, old in zip(now, self._before, strict=True))
        self._before = now
        data, compute, waiting, samples, *of_rollouts = (total / steps for total in window)
        # If the host hardly waits for its GPU, then the GPU is waiting for the host.
        launch_bound = world.steps_ahead and waiting < _HARDLY * (data + compute)
        if own := world.marks.seconds():
            data = min(data, own["data"])
            compute = sum(own[p] for p in _PARTS["compute"])
            waiting = own["reduce"]
        row = [data, compute, waiting, samples, launch_bound, *of_rollouts]
        table = torch.zeros(world.size, len(row), dtype=torch.float64)
        table[world.rank] = torch.tensor(row, dtype=torch.float64)
        world.all_reduce(table)
        if world.rank:
            return {}
        tags = {f"time/{name}_ms": 1000 * float(table[:, column].mean()) for column, name in enumerate(_PARTS)}
        # What the others wait for is the slowest rank's work; only the shortest wait is communication.
        data, compute, _, _, launch_bound, *_ = table[(table[:, 0] + table[:, 1]).argmax()].tolist()
        parts = {"loading": data, "launching" if launch_bound else "computing": compute}
        parts["communication"] = float(table[:, 2].min()) if world.size > 1 else 0.0
        for phase, seconds in zip(_OF_ROLLOUTS, table[:, -len(_OF_ROLLOUTS) :].mean(0).tolist(), strict=True):
            if seconds:
                tags[f"time/{phase}_ms"] = 1000 * seconds
                parts[phase] = seconds
        self._bounds[max(parts, key=parts.__getitem__)] += int(steps)
        if world.size > 1:
            own_work = table[:, 0] + table[:, 1]
            tags["time/slowest_rank"] = int(own_work.argmax())
            tags["time/slowest_rank_ms"] = 1000 * float(own_work.max())
            self._warn_of_straggler(table.tolist())
        return tags

    def bound_by(self) -> str | None:
        """Return, on rank 0, what has taken the most time in most steps."""
        return next((name for name, _ in self._bounds.most_common()), None)

    def _warn_of_straggler(self, rows: list[list[float]]) -> None:
        suspect = find_straggler(rows)
        self._windows = self._windows + 1 if suspect and suspect[:2] == self._suspect else 1
        self._suspect = suspect[:2] if suspect else (-1, "")
        if suspect and self._windows == _WINDOWS_IN_A_ROW:
            log.warning("rank %d is persistently slower than the others in %s, by %.0f ms a step", *suspect)


def find_straggler(rows: list[list[float]]) -> tuple[int, str, float] | None:
    """Return a slow rank, the cause and its excess ms. A row has a rank's data, compute and waiting time, and work."""
    most = max(row[3] for row in rows)
    # A rank with a larger share takes longer without being slow.
    scaled = {rank: (row[0] * most / row[3], row[1] * most / row[3]) for rank, row in enumerate(rows) if row[3]}
    if len(scaled) < 2:
        return None
    slowest = max(scaled, key=lambda rank: rows[rank][0] + rows[rank][1])
    data, compute = scaled.pop(slowest)
    usual_data, usual_compute = (statistics.median(column) for column in zip(*scaled.values(), strict=True))
    usual = usual_data + usual_compute
    if data + compute < max(_SLOWER_BY * usual, usual + _NOTICEABLE_SECONDS):
        return None
    cause = "data" if data - usual_data > compute - usual_compute else "compute"
    return slowest, cause, 1000 * (data + compute - usual)

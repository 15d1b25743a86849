"""The folder through which a node's ranks and its monitor talk."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class NodeFolder:
    """The paths of the files through which a node's ranks and its monitor talk."""

    path: Path

    @property
    def settings(self) -> Path:
        return self.path / "settings.json"

    @property
    def monitor_lock(self) -> Path:
        return self.path / "monitor.lock"

    @property
    def hub(self) -> Path:
        """The port and token of the first node's monitor."""
        return self.path / "hub.json"

    @property
    def concluded(self) -> Path:
        """Exists once a failure has been reported in full."""
        return self.path / "concluded"

    def heartbeat(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.heartbeat"

    def note(self, rank: int) -> Path:
        """What the rank says of itself: its device, and its exception if it had one."""
        return self.path / f"rank-{rank}.json"

    def stack(self, rank: int, worker_pid: int | None = None) -> Path:
        return self.path / (f"rank-{rank}.worker-{worker_pid}.stack" if worker_pid else f"rank-{rank}.stack")

    def flight_record(self, rank: int) -> Path:
        """torchfrtrace takes the rank from the end of the name."""
        return self.path / f"flight_{rank}"

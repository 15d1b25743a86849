"""What torchrun, or the lack of it, tells a process about its place in the job."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    distributed: bool = False
    # torchrun's folder for this attempt on this node: a meeting place that needs no network.
    attempt_dir: Path | None = None

    @classmethod
    def from_environment(cls) -> "Launch":
        env = os.environ
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
            return cls()
        error_file = env.get("TORCHELASTIC_ERROR_FILE")
        return cls(
            rank=int(env["RANK"]),
            world_size=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
            distributed=True,
            attempt_dir=Path(error_file).absolute().parents[1] if error_file else None,
        )

    @property
    def one_node(self) -> bool:
        return self.local_size == self.world_size

"""What torchrun, or the lack of it, tells a process about its place in the job."""

import os
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import UserError


@dataclass(frozen=True)
class Launch:
    """This process's rank and node, and which attempt of the job it belongs to."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    distributed: bool = False
    # torchrun's folder for this attempt on this node. Local processes share files there, with no network.
    attempt_dir: Path | None = None
    call: int = 0  # which API call of the script this is, such as trainer.fit; 0 on the command line

    @classmethod
    def from_environment(cls, call: int = 0) -> "Launch":
        env = os.environ
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
            return cls(call=call)
        error_file = env.get("TORCHELASTIC_ERROR_FILE")
        return cls(
            rank=int(env["RANK"]),
            world_size=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
            distributed=True,
            attempt_dir=Path(error_file).absolute().parents[1] if error_file else None,
            call=call,
        )

    def refuse_other_launchers(self) -> None:
        """Refuse several copies that srun or mpirun started without torchrun, since each would train alone."""
        env = os.environ
        in_step = "SLURM_STEP_NUM_TASKS" in env or 0 <= int(env.get("SLURM_STEP_ID", -1)) < 2**31
        slurm = (
            env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS"))
            if in_step and "SLURM_PTY_PORT" not in env
            else None
        )
        for launcher, count in (("srun", slurm), ("mpirun", env.get("OMPI_COMM_WORLD_SIZE") or env.get("PMI_SIZE"))):
            if not self.distributed and int(count or 1) > 1:
                raise UserError(
                    f"{launcher} started {count} copies, each of which would train alone. Have it start one torchrun "
                    f"on each node: {launcher} -n 1 torchrun --nproc_per_node={count} -m trainer ..., or use "
                    "launch/slurm.sbatch."
                )

    @property
    def one_node(self) -> bool:
        return self.local_size == self.world_size

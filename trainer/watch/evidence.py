"""What is known of each rank, and what is concluded. Both go into failure.json as they are."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Evidence:
    """All that the monitor has found out about one rank."""

    rank: int
    # running, stopped, failed (with an exception), dead, finished, absent (never arrived),
    # unreachable (its node fell silent) or unknown (its node was never heard)
    state: str = "running"
    host: str | None = None
    device: str | None = None
    pid: int | None = None
    step: int | None = None
    phase: str | None = None
    collectives: int = 0
    waiting: bool = False  # for other ranks, in the trainer's own code
    in_collective: bool = False  # in a call to torch.distributed
    where: str | None = None  # the innermost line of the user's code
    innermost: str | None = None
    given: str | None = None  # what the reward function that it is in was given
    in_loader_worker: bool = False
    unstarted_workers: int = 0  # how many of the workers that it waits for never started
    crash: str | None = None  # the fatal signal, in faulthandler's words
    error: dict[str, Any] | None = None  # kind, message and time; a JobError adds advice and rank
    quiet_seconds: float = 0.0
    crashed_outside_python: bool = False
    # The GPU runs behind its host, so these may differ from `step` and `phase`.
    gpu_step: int | None = None
    gpu_phase: str | None = None
    gpu_busy: bool = False
    gpu_collectives: list[int] = field(default_factory=list)  # called in that step's forward and backward pass
    is_sharded: bool = False  # its GPU then stands at `reduce` whenever it waits for weights or gradients
    gpu_silent: bool = False  # a query to the GPU has not returned
    gpu_uuid: str | None = None
    gpu_health: str | None = None  # nvidia-smi's complaint
    launch_blocking: bool = False  # with CUDA_LAUNCH_BLOCKING, the host does not run ahead of its GPU
    fast_path: str | None = None  # the fast path that the host is in
    fast_paths_in_use: list[str] = field(default_factory=list)


@dataclass
class Verdict:
    """Why a job has failed: the kind of fault, the rank and line at fault, and what to do."""

    kind: str
    message: str
    advice: str
    rank: int | None = None
    host: str | None = None
    device: str | None = None
    step: int | None = None
    phase: str | None = None
    where: str | None = None
    innermost: str | None = None
    given: str | None = None  # the prompt and the answers, if a reward function is at fault
    suspects: list[int] = field(default_factory=list)  # when no one rank can be singled out
    waiting: list[int] = field(default_factory=list)
    gpu_uuid: str | None = None
    replay: str | None = None  # the command that finds the line

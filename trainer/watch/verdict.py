"""From the evidence of all ranks to a diagnosis. Pure: no clock, no files, no processes."""

import re
from dataclasses import dataclass, field
from typing import Any

from trainer.watch.beacon import PHASES


@dataclass
class Evidence:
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
    in_loader_worker: bool = False
    unstarted_workers: int = 0  # of those that it waits for
    crash: str | None = None  # the fatal signal, in faulthandler's words
    error: dict[str, Any] | None = None  # kind, message and time; a JobError adds advice and rank


@dataclass
class Verdict:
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
    suspects: list[int] = field(default_factory=list)  # when no one rank can be singled out
    waiting: list[int] = field(default_factory=list)


# How gloo, NCCL and the store tell a rank that another one has gone: an effect, not a cause.
_PEER_LOST = re.compile(
    r"Connection (closed|reset)|Broken pipe|remote process exited|ncclRemoteError|DistNetworkError"
    r"|gloo/transport|Failed to recv"
)
# Exceptions that have a known remedy. The first match holds.
_KNOWN_ERRORS = {
    "shared_memory": r"shared memory|Bus error|</torch_\w+>",
    "worker_died": r"DataLoader worker \(pid",
    "out_of_memory": r"OutOfMemoryError|MemoryError|out of memory|can't allocate memory",
    "unused_parameters": r"Expected to have finished reduction",
    "reentrant_checkpoint": r"Expected to mark a variable ready only once",
    "lone_sample": r"Expected more than 1 value per channel",
    "not_deterministic": r"does not have a deterministic implementation",
    "memory_layout": r"view size is not compatible",
}

ADVICE = {
    "hang": "Look at that line. If the work there is only slow, raise watch.timeout.",
    "loader_hang": "Look at that line. If it takes a lock or uses OpenMP, try loader.start_method=spawn "
    "or data.workers=0.",
    "stalled": "Every rank waits, so suspect the link: run command=doctor, and try NCCL_DEBUG=INFO.",
    "collective_mismatch": "Every rank must call the same collectives in the same order. Look for a "
    "condition on the rank or on the data around that line.",
    "stopped": "Something sent it SIGSTOP, or a debugger holds it. `kill -CONT` lets it go on.",
    "absent": "Check that it was started with the same command, that it can reach MASTER_ADDR, and what it printed.",
    "lost_node": "Check that machine and its network. With --max-restarts and an elastic --nnodes, the "
    "job goes on without it.",
    "crash": "Native code crashed below that line. Check that extensions were built for this torch.",
    "killed": "Most often this is the kernel's out-of-memory killer (see dmesg) or the scheduler. Try "
    "fewer data.workers, or a lower train.micro_batch_size.",
    "exception": "The traceback is printed above.",
    "out_of_memory": "Lower train.micro_batch_size: the global batch stays as it is, in more passes.",
    "worker_died": "It crashed or was killed, often for memory. Try fewer data.workers; with "
    "data.workers=0 the fault shows in the rank itself.",
    "shared_memory": "/dev/shm is full. Enlarge it (docker --shm-size), or lower data.workers.",
    "reentrant_checkpoint": "A parameter got its gradient twice in one pass. Call torch.utils.checkpoint with "
    "use_reentrant=False.",
    "lone_sample": "BatchNorm got a micro-batch of one sample. Set train.drop_last=true, or raise the batch size.",
    "not_deterministic": "Replace that operation, or do without train.deterministic and train.invariant.",
    "memory_layout": "Write .reshape in place of .view, or set train.channels_last=false.",
    "unused_parameters": "Some parameters get a gradient only in some passes. Set "
    "distributed.find_unused_parameters=true.",
}
_UNSTARTED_WORKER = (
    "It was most likely forked while another thread held a lock. Start threads after the first batch, or set "
    "loader.start_method=spawn."
)


def is_aftermath(evidence: Evidence) -> bool:
    error = evidence.error
    return error is not None and error["kind"] == "exception" and bool(_PEER_LOST.search(error["message"]))


def diagnose(ranks: list[Evidence]) -> Verdict:
    """Causes come before effects: deaths and exceptions, then absences, then whoever the others wait for."""
    ranks = sorted(ranks, key=lambda evidence: evidence.rank)

    def having(state: str) -> list[Evidence]:
        return [evidence for evidence in ranks if evidence.state == state]

    dead = having("dead")
    if crashed := [evidence for evidence in dead if evidence.crash]:
        return _blame(crashed, ranks, "crash", f"crashed: {crashed[0].crash}")
    if failed := [evidence for evidence in having("failed") if not is_aftermath(evidence)]:
        return _explain_error(failed, ranks)
    if dead:
        return _blame(dead, ranks, "killed", "died without a word, as after SIGKILL or os._exit")
    for state, kind, what in (
        ("stopped", "stopped", "is suspended"),
        ("absent", "absent", "never arrived"),
        ("unreachable", "lost_node", "can no longer be reached"),
    ):
        if found := having(state):
            return _blame(found, ranks, kind, what)
    if lost := having("failed"):
        message = f"the connection between ranks broke ({(lost[0].error or {})['message']})"
        return _nobody(ranks, "lost_node", message, having("unknown"))
    return _explain_hang(having("running"), having("unknown"), ranks)


def _explain_error(failed: list[Evidence], ranks: list[Evidence]) -> Verdict:
    first = min(failed, key=lambda evidence: (evidence.error or {})["time"])
    error = first.error or {}
    if "advice" in error:
        named = [evidence for evidence in ranks if evidence.rank == error["rank"]]
        verdict = _blame(named, ranks, "exception", "") if named else _nobody(ranks, "exception", "", [])
        verdict.kind, verdict.message, verdict.advice = error["kind"], error["message"], error["advice"]
        verdict.waiting = []
        return verdict
    if error["kind"] == "input":
        verdict = _blame([first], ranks, "exception", "")
        verdict.kind, verdict.message, verdict.advice = "input", error["message"], error["message"]
        return verdict
    kind = next((name for name, pattern in _KNOWN_ERRORS.items() if re.search(pattern, error["message"])), "exception")
    verdict = _blame([first], ranks, kind, f"raised {error['message']}")
    if kind == "worker_died":
        verdict.phase = "data"  # the rank hears of it by a signal, wherever it happens to be
        verdict.where = first.where if first.in_loader_worker else None
    return verdict


def _explain_hang(running: list[Evidence], unknown: list[Evidence], ranks: list[Evidence]) -> Verdict:
    if busy := [evidence for evidence in running if not evidence.waiting and not evidence.in_collective]:
        # NCCL calls return at once, so a rank may wait in code that looks busy; but then it is further on.
        least = min(map(_position, busy))
        behind = [evidence for evidence in busy if _position(evidence) == least]
        if behind[0].unstarted_workers:
            verdict = _blame(behind, ranks, "loader_hang", "waits for a loader worker that never started")
            verdict.where, verdict.innermost, verdict.advice = None, None, _UNSTARTED_WORKER
            return verdict
        if behind[0].in_loader_worker:
            return _blame(behind, ranks, "loader_hang", "waits for a loader worker that is stuck")
        return _blame(behind, ranks, "hang", "makes no progress")
    if unknown:
        return _nobody(ranks, "stalled", "every rank in sight waits, and some are out of sight", unknown)
    strays = [evidence for evidence in running if not evidence.waiting]
    if strays and (len(strays) < len(running) or len({evidence.where for evidence in strays}) > 1):
        return _blame(strays, ranks, "collective_mismatch", "is in a collective that the others did not call")
    return _nobody(ranks, "stalled", "every rank is waiting in a collective", [])


def _position(evidence: Evidence) -> tuple[int, int]:
    return evidence.step or 0, PHASES.index(evidence.phase or PHASES[0])


def _blame(guilty: list[Evidence], ranks: list[Evidence], kind: str, what: str) -> Verdict:
    def shared(name: str) -> Any:
        values = {getattr(evidence, name) for evidence in guilty}
        return values.pop() if len(values) == 1 else None

    numbers = [evidence.rank for evidence in guilty]
    others = [evidence for evidence in ranks if evidence.rank not in set(numbers)]
    alone = len(guilty) == 1
    return Verdict(
        kind,
        f"rank {numbers[0]} {what}" if alone else f"each of ranks {spans(numbers)} {what}",
        ADVICE[kind],
        **{name: shared(name) for name in ("rank", "host", "device", "step", "phase", "where", "innermost")},
        suspects=[] if alone else numbers,
        waiting=[e.rank for e in others if e.waiting or e.in_collective or is_aftermath(e)],
    )


def _nobody(ranks: list[Evidence], kind: str, message: str, suspects: list[Evidence]) -> Verdict:
    seen = [evidence for evidence in ranks if evidence.phase]
    common = _blame(seen, ranks, kind, "") if seen else Verdict(kind, "", "")
    return Verdict(
        kind,
        message,
        ADVICE[kind],
        step=common.step,
        phase=common.phase,
        where=common.where,
        suspects=[evidence.rank for evidence in suspects],
        waiting=[evidence.rank for evidence in ranks if evidence.waiting or evidence.in_collective],
    )


def spans(numbers: list[int], limit: int = 8) -> str:
    """Sorted numbers as "0-3, 5", cut short if there are many runs."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs[:limit])
    return text if len(runs) <= limit else f"{text}, ... ({len(numbers)} in all)"

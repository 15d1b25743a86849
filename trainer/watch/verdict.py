"""Turns the evidence of all ranks into a diagnosis. It uses no clock, no files and no processes."""

import operator
import re
from dataclasses import replace
from typing import Any

from trainer.watch.advice import ADVICE, FAST_PATH_NAMES, HUNG_REWARD, IN_FAST_PATH, KNOWN_ERRORS, UNSTARTED_WORKER
from trainer.watch.evidence import Evidence, Verdict
from trainer.watch.heartbeat import PHASES

# How gloo, NCCL and the store tell a rank that another one has gone: an effect, not a cause.
_PEER_LOST = re.compile(
    r"DistNetworkError|Dist\w+Error: .*(Connection (closed|reset)|Broken pipe|Failed to recv|remote process exit"
    r"|ncclRemoteError|communicator was aborted)"
    r"|RuntimeError: .*(gloo/transport|Connection closed by peer|ncclRemoteError)"
)
# After a network error, NCCL's watchdog sleeps for a minute and then aborts its rank.
_WATCHDOG_SECONDS = 10
_OWN_WORK = ("sampling", "forward", "backward", "optimizer", "evaluation")
REPLAYED_KINDS = ("device_assert", "stuck_kernel")
# The host hears of these late, so its own place does not tell which code caused them.
_FAULTS_IN_THE_QUEUE = (*REPLAYED_KINDS, "stalled", "replicas_differ")
_FAULTS_ON_THE_HOST = (*REPLAYED_KINDS, "exception", "crash", "killed", "hang", "out_of_memory", "gpu_unresponsive")


def is_aftermath(evidence: Evidence) -> bool:
    if evidence.crash == "Aborted" and evidence.crashed_outside_python and str(evidence.device).startswith("cuda"):
        return evidence.quiet_seconds >= _WATCHDOG_SECONDS
    error = evidence.error
    return error is not None and error["kind"] == "exception" and bool(_PEER_LOST.match(error["message"]))


def diagnose(ranks: list[Evidence]) -> Verdict:
    verdict = _find_cause(ranks)
    guilty = [evidence for evidence in ranks if evidence.rank in (verdict.rank, *verdict.suspects)] or ranks
    if names := sorted({FAST_PATH_NAMES[path] for evidence in guilty for path in _fast_paths(verdict, evidence)}):
        verdict.advice += " " + IN_FAST_PATH.format(" or ".join(names))
    return verdict


def _fast_paths(verdict: Verdict, evidence: Evidence) -> list[str]:
    """List the fast paths that may have caused this rank's fault."""
    if verdict.kind in _FAULTS_IN_THE_QUEUE and not evidence.launch_blocking:
        possible = ["graph", "decoding"] if verdict.phase in (None, "data") else ["graph"]
        return [path for path in evidence.fast_paths_in_use if path in possible]
    if verdict.kind == "out_of_memory" and "graph" in evidence.fast_paths_in_use:  # it holds memory of its own
        return ["graph"]
    return [evidence.fast_path] if evidence.fast_path and verdict.kind in _FAULTS_ON_THE_HOST else []


def _find_cause(ranks: list[Evidence]) -> Verdict:
    """Causes come before effects: deaths and exceptions, then absences, then whoever the others wait for."""
    ranks = sorted(ranks, key=lambda evidence: evidence.rank)

    def having(state: str) -> list[Evidence]:
        return [evidence for evidence in ranks if evidence.state == state]

    if sick := [evidence for evidence in ranks if evidence.gpu_health]:
        return _blame(sick, ranks, "hardware", f"has lost its GPU: {sick[0].gpu_health}")
    dead = [evidence for evidence in having("dead") if not is_aftermath(evidence)]
    if crashed := [evidence for evidence in dead if evidence.crash]:
        return _blame(crashed, ranks, "crash", f"crashed: {crashed[0].crash}")
    if failed := [evidence for evidence in having("failed") if not is_aftermath(evidence)]:
        return _explain_error(failed, ranks)
    if dead:
        return _blame(dead, ranks, "killed", "died with no error message, as after SIGKILL or os._exit")
    for state, kind, what in (
        ("stopped", "stopped", "is suspended"),
        ("absent", "absent", "never arrived"),
        ("unreachable", "lost_node", "can no longer be reached"),
    ):
        if found := having(state):
            return _blame(found, ranks, kind, what)
    if lost := [evidence for evidence in ranks if is_aftermath(evidence)]:
        cause = lost[0].error["message"] if lost[0].error else f"NCCL's watchdog ended rank {lost[0].rank}"
        message = f"the connection between ranks broke ({cause})"
        return _nobody(ranks, "lost_node", message, having("unknown"))
    running = having("running")
    if verdict := _explain_gpus(running, ranks):
        return verdict
    # A GPU that is busy now is in a collective, wherever its host has come to a halt.
    ranks = [replace(evidence, waiting=True) if evidence.gpu_busy else evidence for evidence in ranks]
    return _explain_hang(having("running"), having("unknown"), ranks)


def _explain_gpus(running: list[Evidence], ranks: list[Evidence]) -> Verdict | None:
    """Return a verdict from the GPUs' evidence, or None if the hosts' evidence must decide."""
    working = [evidence for evidence in running if evidence.gpu_busy and evidence.gpu_phase in _OWN_WORK]
    # The hosts of a sharded job run ahead until their queues are full, so their counts of collectives tell nothing.
    is_sharded = any(evidence.is_sharded for evidence in running)
    if not is_sharded and len(running) > 1 and all(map(_may_wait_within_its_pass, running)):
        return None
    strays = [] if is_sharded else _with_extra_collectives(working, running)
    if strays:
        return _blame_gpus(strays, ranks, "collective_mismatch", "is in a collective that the others did not call")
    hung = [e for e in running if not (e.gpu_busy or e.gpu_silent or e.waiting or e.in_collective)]
    # A GPU within a pass that has collectives, as SyncBatchNorm's, may only be waiting for a hung host.
    working = [evidence for evidence in working if not (hung and any(evidence.gpu_collectives))]
    if working:
        least = min(_position(_as_its_gpu(evidence)) for evidence in working)
        behind = [evidence for evidence in working if _position(_as_its_gpu(evidence)) == least]
        return _blame_gpus(behind, ranks, "stuck_kernel", "has a GPU kernel that does not end")
    silent = [evidence for evidence in running if evidence.gpu_silent]
    if silent and not hung:
        return _blame_gpus(silent, ranks, "gpu_unresponsive", "gets no answer from its GPU")
    return None


def _may_wait_within_its_pass(evidence: Evidence) -> bool:
    """Whether the GPU stands in a pass that has collectives, of which its host has not yet called all."""
    in_one_place = (evidence.step, evidence.phase) == (evidence.gpu_step, evidence.gpu_phase)
    called = dict(zip(("forward", "backward"), evidence.gpu_collectives, strict=False))
    return (
        evidence.gpu_busy and in_one_place and called.get(str(evidence.gpu_phase), 0) > 0 and not evidence.in_collective
    )


def _with_extra_collectives(working: list[Evidence], running: list[Evidence]) -> list[Evidence]:
    """Find the ranks that called more collectives than the others. NCCL calls return at once, so only counts tell."""
    for evidence in working:
        peers = [e.gpu_collectives for e in running if e is not evidence and e.gpu_step == evidence.gpu_step]
        if peers and all(any(map(operator.gt, evidence.gpu_collectives, counts)) for counts in peers):
            return [evidence]
    if all(evidence.gpu_busy for evidence in running) and len({evidence.step for evidence in running}) == 1:
        fewest = min(evidence.collectives for evidence in running)
        return [evidence for evidence in running if evidence.collectives > fewest]
    return []


def _as_its_gpu(evidence: Evidence) -> Evidence:
    if evidence.gpu_phase is None or (evidence.step, evidence.phase) == (evidence.gpu_step, evidence.gpu_phase):
        return evidence
    return replace(evidence, step=evidence.gpu_step, phase=evidence.gpu_phase, where=None, innermost=None)


def _blame_gpus(guilty: list[Evidence], ranks: list[Evidence], kind: str, what: str) -> Verdict:
    ranks = [replace(evidence, waiting=evidence.waiting or evidence.gpu_busy) for evidence in ranks]
    return _blame([_as_its_gpu(evidence) for evidence in guilty], ranks, kind, what)


def _explain_error(failed: list[Evidence], ranks: list[Evidence]) -> Verdict:
    first = min(failed, key=lambda evidence: (evidence.error or {})["time"])
    error = first.error or {}
    if "advice" in error:
        named = [evidence for evidence in ranks if evidence.rank == error["rank"]]
        verdict = _blame(named, ranks, "exception", "") if named else _nobody(ranks, "exception", "", [])
        verdict.kind = error["kind"]
        verdict.message = error["message"]
        verdict.advice = error["advice"]
        verdict.waiting = []
        return verdict
    if error["kind"] == "input":
        verdict = _blame([first], ranks, "exception", "")
        verdict.kind = "input"
        verdict.message = error["message"]
        verdict.advice = error["message"]
        return verdict
    kind = next((name for name, pattern in KNOWN_ERRORS.items() if re.search(pattern, error["message"])), "exception")
    if "in rebuild_storage_fd" in error.get("traceback", ""):  # it died while handing over a batch
        kind = "worker_died"
    verdict = _blame([first], ranks, kind, f"raised {error['message']}")
    if kind == "device_assert" and not first.launch_blocking:  # the host heard of it later, somewhere else
        verdict.step = error.get("gpu_step", first.step)
        verdict.where = None
        verdict.innermost = None
        verdict.phase = first.phase if first.phase == "evaluation" else None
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
            verdict.where = None
            verdict.innermost = None
            verdict.advice = UNSTARTED_WORKER
            return verdict
        if behind[0].in_loader_worker:
            return _blame(behind, ranks, "loader_hang", "waits for a loader worker that is stuck")
        if rewarding := [evidence for evidence in behind if evidence.given]:
            verdict = _blame(rewarding[:1], ranks, "hang", "is in a reward function that does not return")
            verdict.advice = HUNG_REWARD
            return verdict
        return _blame(behind, ranks, "hang", "makes no progress")
    if unknown:
        return _nobody(ranks, "stalled", "every known rank waits, and some were never heard from", unknown)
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
        **{
            name: shared(name) for name in ("rank", "host", "device", "step", "phase", "where", "innermost", "gpu_uuid")
        },
        given=shared("given"),
        suspects=[] if alone else numbers,
        waiting=[e.rank for e in others if e.waiting or e.in_collective or e.gpu_phase == "reduce" or is_aftermath(e)],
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
    """Format sorted numbers as "0-3, 5", cut short if there are many runs."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs[:limit])
    return text if len(runs) <= limit else f"{text}, ... ({len(numbers)} in all)"

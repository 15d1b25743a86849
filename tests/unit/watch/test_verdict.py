"""The verdict and the timing as pure functions."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer.parallel.world import World
from trainer.training.throughput import Breakdown, find_straggler
from trainer.watch import stacks
from trainer.watch.announcement import render
from trainer.watch.evidence import Evidence
from trainer.watch.heartbeat import PHASES, Heartbeat
from trainer.watch.verdict import diagnose

LOST = {"kind": "exception", "message": "RuntimeError: Connection closed by peer", "time": 0}
FAULTS = {
    "hang": {"phase": "forward", "waiting": False},
    "loader_hang": {"phase": "data", "waiting": False, "in_loader_worker": True},
    "collective_mismatch": {"phase": "forward", "waiting": False, "in_collective": True},
    "stopped": {"state": "stopped"},
    "absent": {"state": "absent"},
    "lost_node": {"state": "unreachable"},
    "killed": {"state": "dead"},
    "crash": {"state": "dead", "crash": "Segmentation fault"},
    "exception": {"state": "failed", "error": {"kind": "exception", "message": "KeyError: 1", "time": 5}},
}


def waiting(rank):
    return Evidence(rank, host=f"node{rank // 8}", device=f"cuda:{rank % 8}", step=7, phase="reduce", waiting=True)


def guilty(rank, kind):
    return dataclasses.replace(waiting(rank), where="train.py:3", **FAULTS[kind])


@given(st.integers(2, 40), st.sampled_from(sorted(FAULTS)), st.data())
def test_the_one_guilty_rank_is_found_in_any_order(size, kind, data):
    culprit = data.draw(st.integers(0, size - 1))
    ranks = [guilty(rank, kind) if rank == culprit else waiting(rank) for rank in range(size)]
    if kind in (
        "killed",
        "crash",
        "exception",
    ):  # the others may have lost their connection, by a clock that is behind
        ranks = [
            dataclasses.replace(e, state="failed", error=LOST) if e.rank != culprit and data.draw(st.booleans()) else e
            for e in ranks
        ]
    verdict = diagnose(data.draw(st.permutations(ranks)))
    assert (verdict.kind, verdict.rank, verdict.where, verdict.host) == (
        kind,
        culprit,
        "train.py:3",
        f"node{culprit // 8}",
    )
    assert verdict.waiting == [rank for rank in range(size) if rank != culprit]


@given(st.integers(2, 40), st.sampled_from([None, *sorted(set(FAULTS) - {"exception"})]))
def test_ranks_that_look_alike_are_never_singled_out(size, kind):
    verdict = diagnose([guilty(rank, kind) if kind else waiting(rank) for rank in range(size)])
    assert verdict.rank is None and "does not single out" in render(verdict, "verdict")


@given(
    st.lists(
        st.tuples(st.sampled_from([None, *sorted(FAULTS)]), st.sampled_from(PHASES), st.integers(0, 3)),
        min_size=1,
    )
)
def test_any_evidence_gives_advice_and_never_blames_a_rank_that_only_waits(facts):
    ranks = [
        dataclasses.replace(guilty(rank, kind) if kind else waiting(rank), phase=phase, step=step)
        for rank, (kind, phase, step) in enumerate(facts)
    ]
    verdict = diagnose(ranks)
    assert verdict.advice and verdict.message and (verdict.rank is None or facts[verdict.rank][0])


def test_on_gpus_a_rank_that_waits_in_its_next_host_sync_is_not_blamed():
    ahead = dataclasses.replace(guilty(0, "hang"), step=8)
    assert diagnose([ahead, guilty(1, "hang")]).rank == 1


def on_gpu(rank, gpu_phase="reduce", **facts):
    """As a real GPU's evidence is: its host has run a step ahead, and waits for a result."""
    seen = {
        "step": 8,
        "gpu_step": 7,
        "gpu_phase": gpu_phase,
        "gpu_busy": True,
        "gpu_collectives": [0, 0],
        "collectives": 9,
    }
    return dataclasses.replace(waiting(rank), **{**seen, "gpu_uuid": f"GPU-{rank}", **facts})


def raised(message, **more):
    return {
        "state": "failed",
        "where": "train.py:3",
        "error": {"kind": "exception", "message": message, "time": 0, **more},
    }


IN_A_SYNC = {"phase": "forward", "waiting": False, "where": "train.py:3"}
ABORTED = {"state": "dead", "crash": "Aborted", "crashed_outside_python": True, "gpu_busy": False}
ON_GPUS = [
    (on_gpu(1, "forward"), ("stuck_kernel", 7, "forward", None)),
    (on_gpu(1, "backward", **IN_A_SYNC), ("stuck_kernel", 7, "backward", None)),
    (on_gpu(1, "forward", step=7, **IN_A_SYNC), ("stuck_kernel", 7, "forward", "train.py:3")),
    (on_gpu(1, "forward", gpu_collectives=[1, 0]), ("collective_mismatch", 7, "forward", None)),
    (on_gpu(1, collectives=10), ("collective_mismatch", 7, "reduce", None)),
    (on_gpu(1, "forward", step=7, gpu_busy=False, **IN_A_SYNC), ("hang", 7, "forward", "train.py:3")),
    (on_gpu(1, None, gpu_busy=False, gpu_silent=True), ("gpu_unresponsive", 8, "reduce", None)),
    (
        on_gpu(1, **raised("AcceleratorError: CUDA error: device-side assert triggered", gpu_step=7)),
        ("device_assert", 7, None, None),
    ),
    (
        on_gpu(1, **raised("RuntimeError: CUDA error: uncorrectable ECC error encountered")),
        ("hardware", 8, "reduce", "train.py:3"),
    ),
    (on_gpu(1, gpu_health="GPU is lost"), ("hardware", 8, "reduce", None)),
    (
        on_gpu(1, **raised("ConnectionResetError: [Errno 104] Connection reset by peer")),
        ("exception", 8, "reduce", "train.py:3"),
    ),
    (on_gpu(1, **ABORTED), ("crash", 8, "reduce", None)),
]


@pytest.mark.parametrize("others", [{}, IN_A_SYNC], ids=["waiting for a result", "in a sync of their own"])
@pytest.mark.parametrize(("culprit", "expected"), ON_GPUS)
def test_faults_on_gpus(culprit, expected, others):
    verdict = diagnose([on_gpu(0, **others), culprit, on_gpu(2, **others)])
    assert (verdict.kind, verdict.step, verdict.phase, verdict.where) == expected
    assert (verdict.rank, verdict.waiting) == (1, [0, 2]) and "node0, cuda:1, GPU-1" in render(verdict, "verdict")


def test_nccls_watchdog_ends_a_healthy_rank_when_the_link_is_lost():
    aborted = on_gpu(0, quiet_seconds=60, **ABORTED)
    assert [diagnose([aborted, other]).kind for other in (on_gpu(1), on_gpu(1, state="unreachable"))] == [
        "lost_node"
    ] * 2
    assert (
        diagnose([aborted, on_gpu(1, state="unreachable")]).rank == 1
        and diagnose([on_gpu(0), on_gpu(1)]).kind == "stalled"
    )


def test_a_line_in_autograds_own_thread_is_found():
    dump = (
        'Thread 0x1 (most recent call first):\n  File "/mine/net.py", line 7 in <lambda>\n\n'
        'Thread 0x2 (most recent call first):\n  File "/mine/other.py", line 1 in f\n'
        '  File "/x/threading.py", line 9 in run\n\n'
        "Current thread 0x3 (most recent call first):\n"
        '  File "/site-packages/torch/autograd/graph.py", line 1 in backward\n'
    )
    assert stacks.users_line(stacks.from_dump(dump, any_thread=True)) == "/mine/net.py:7"


def test_1024_ranks_fit_on_one_screen():
    for culprits in ({517}, set(range(0, 1024, 2))):
        verdict = diagnose([guilty(rank, "hang") if rank in culprits else waiting(rank) for rank in range(1024)])
        lines = render(verdict, "verdict").splitlines()
        assert len(lines) <= 20 and max(map(len, lines)) <= 120
        assert verdict.rank == (517 if len(culprits) == 1 else None)


def test_the_time_breakdown_leaves_out_earlier_jobs():
    alone = World(torch.device("cpu"), Heartbeat())
    alone.heartbeat.seconds["forward"] = 100.0
    breakdown = Breakdown(alone, step=20)
    alone.heartbeat.seconds["forward"] += 2.0
    assert breakdown.measure(30, 80)["time/compute_ms"] == 200


def test_a_straggler_is_slow_for_its_share():
    assert find_straggler([[0.0, 0.1, 0.2, 8], [0.0, 0.3, 0.0, 8], [0.0, 0.1, 0.2, 8]])[:2] == (1, "compute")
    assert find_straggler([[0.0, 0.2, 0.0, 16], [0.0, 0.1, 0.1, 8], [0.0, 0.0, 0.2, 0]]) is None

"""The verdict and the timing as pure functions."""

import dataclasses

import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer.distributed.world import World
from trainer.engine.timing import Breakdown, find_straggler
from trainer.watch.announcing import render
from trainer.watch.beacon import PHASES, Beacon
from trainer.watch.verdict import Evidence, diagnose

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


def test_1024_ranks_fit_on_one_screen():
    for culprits in ({517}, set(range(0, 1024, 2))):
        verdict = diagnose([guilty(rank, "hang") if rank in culprits else waiting(rank) for rank in range(1024)])
        lines = render(verdict, "verdict").splitlines()
        assert len(lines) <= 20 and max(map(len, lines)) <= 120
        assert verdict.rank == (517 if len(culprits) == 1 else None)


def test_the_time_breakdown_leaves_out_earlier_jobs():
    alone = World(torch.device("cpu"), Beacon())
    alone.beacon.seconds["forward"] = 100.0
    breakdown = Breakdown(alone, step=20)
    alone.beacon.seconds["forward"] += 2.0
    assert breakdown.measure(30, 80)["time/compute_ms"] == 200


def test_a_straggler_is_slow_for_its_share():
    assert find_straggler([[0.0, 0.1, 0.2, 8], [0.0, 0.3, 0.0, 8], [0.0, 0.1, 0.2, 8]])[:2] == (1, "compute")
    assert find_straggler([[0.0, 0.2, 0.0, 16], [0.0, 0.1, 0.1, 8], [0.0, 0.0, 0.2, 0]]) is None

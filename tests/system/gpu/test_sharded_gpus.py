"""A sharded job on GPUs: its verdicts, where its time goes, and what its hosts exchange."""

import json
from pathlib import Path

import harness
import pytest
from harness import checkpoint, failure, metrics, on_cpu_and_gpu, on_simulated_gpu, summary, torchrun
from test_sharding import DEEP, FSDP

from trainer.watch.evidence import Evidence
from trainer.watch.verdict import diagnose

WATCHED = (*DEEP, FSDP, "run.dir=a", "watch.warn_after=0")


def planted(fault):
    return "model._target_=sharded_jobs.OnGpus", f"+model.fault={fault}"


@pytest.mark.gpu
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_stuck_kernel_is_told_from_the_gpus_that_wait_for_its_shards(phase):
    result = torchrun(3, *WATCHED, *planted(phase), f"watch.timeout={8 if harness.gpus == 'real' else 3}")
    found = [failure("a")[name] for name in ("kind", "rank", "step", "phase", "waiting")]
    assert result.code and found == ["stuck_kernel", 1, 4, phase, [0, 2]], result.output


@pytest.mark.parametrize("called", [[20, 20, 20, 20], [20, 22, 20, 18], [20, 22, 20, 20]])
@pytest.mark.parametrize(("is_sharded", "gpu_phase"), [(True, "reduce"), (False, "backward")])
def test_when_every_gpu_may_be_waiting_no_rank_is_blamed(called, is_sharded, gpu_phase):
    """As after a link has failed. Each host has run ahead until its queue was full."""
    places = {"step": 7, "phase": "backward", "gpu_step": 7, "gpu_phase": gpu_phase, "gpu_busy": True}
    verdict = diagnose(
        [
            Evidence(rank, collectives=634 + count, gpu_collectives=[34, count], is_sharded=is_sharded, **places)
            for rank, count in enumerate(called)
        ]
    )
    assert (verdict.kind, verdict.rank, verdict.suspects) == ("stalled", None, [])


@on_cpu_and_gpu
def test_the_wait_for_shards_is_not_compute_and_a_slow_rank_is_named(device):
    output = torchrun(2, *WATCHED, *planted("slow"), "log.every_steps=4", "train.epochs=3").ok().output
    assert "rank 1 is persistently slower than the others in compute" in output
    row = [row for row in metrics("a") if "time/waiting_ms" in row][-2]
    assert row["time/slowest_rank"] == 1 and row["time/waiting_ms"] > 0.25 * row["time/slowest_rank_ms"]


@on_cpu_and_gpu
def test_blocks_of_unlike_sizes_end_in_the_verdict_of_different_branches(device):
    result = torchrun(2, *WATCHED, "model._target_=sharded_jobs.UnlikeBranches")
    assert failure("a")["kind"] == "different_branches", result.output


@on_simulated_gpu
def test_later_passes_have_one_check_which_still_finds_other_branches():
    result = torchrun(3, *WATCHED, *planted("branch"), "checkpoint.every_steps=1")
    assert (failure("a")["kind"], failure("a")["rank"]) == ("different_branches", 1), result.output
    assert "rank 1 reached blocks.2 when rank 0, 2 reached blocks.0" in failure("a")["message"]
    checks = json.loads(Path("checks.json").read_text())
    assert checks[1] - checks[0] > 4 and checks[3] - checks[2] == 1 and checkpoint("a")["step"] == 3


def test_a_run_of_one_epoch_writes_its_shards_once():
    torchrun(2, *DEEP, FSDP, "train.epochs=1", "+hooks.count._target_=sharded_jobs.ShardFolders", "run.dir=a").ok()
    assert len(Path("written.txt").read_text().split()) == 1
    assert checkpoint("a")["progress"]["scores"]["val"] == summary("a")["val"]

"""The fault matrix: each failure ends in time, with the right rank, phase and line, and leaves no process."""

import shutil
import signal
import sys
import time
from importlib.metadata import version
from pathlib import Path

import planted
import psutil
import pytest
import torch
from harness import (
    CUSTOM,
    ForkedJob,
    Job,
    checkpoint,
    failure,
    line_of,
    run,
    solo,
    step_reached,
    summary,
    torchrun,
    torchrun_command,
)

TIMEOUT = 3
WATCHED = (*CUSTOM, "run.dir=a", "watch.warn_after=0", f"watch.timeout={TIMEOUT}")


def in_model(fault, place, culprit):
    return (
        "model._target_=planted.Faulty",
        f"+model.fault={fault}",
        f"+model.place={place}",
        f"+model.culprit={culprit}",
    )


def in_worker(fault, culprit):
    data = (
        "data.train._target_=planted.FaultyPoints",
        f"+data.train.fault={fault}",
        f"+data.train.culprit={culprit}",
    )
    return (*data, "data.workers=1")


def sabotaged(ranks, sabotage, *overrides, **env):
    overrides = (*WATCHED, "distributed.probe_timeout=2", *overrides)
    return torchrun(ranks, *overrides, module="sabotaged", env={"SABOTAGE": sabotage, **env})


def assert_verdict(result, kind, rank, phase, line, timeout=TIMEOUT):
    """A planted fault notes when it struck. One that spoils the job from its start has `timeout=None`."""
    assert result.code != 0, result.output
    found = failure("a")
    assert (found["kind"], found["rank"], found["phase"]) == (kind, rank, phase), result.output
    assert found["where"] == (line and line_of(line)), result.output
    assert found["advice"] and result.output.count("ddp-trainer verdict") == 1
    if timeout:
        assert time.time() - float(Path("struck").read_text()) < timeout + 10
    return found


MATRIX = {
    "sleep in forward": (2, in_model("sleep", "forward", 1), "hang", 1, "forward", "sleep"),
    "deadlock with the GIL": (3, in_model("gil", "forward", 0), "hang", 0, "forward", "gil"),
    "SIGSTOP": (2, in_model("stop", "forward", 0), "stopped", 0, "forward", "stop"),
    "blocked worker": (2, in_worker("sleep", 1), "loader_hang", 1, "data", "sleep"),
    "killed worker": (2, in_worker("kill", 0), "worker_died", 0, "data", None),
    "segfault in backward": (3, in_model("segfault", "backward", 2), "crash", 2, "backward", "segfault"),
    "SIGKILL": (2, in_model("kill", "forward", 0), "killed", 0, "forward", None),
    "exception": (2, in_model("raise", "forward", 1), "exception", 1, "forward", "raise"),
    "lone collective": (
        3,
        in_model("collective", "forward", 1),
        "collective_mismatch",
        1,
        "forward",
        "collective",
    ),
    "hang in evaluation": (2, in_model("sleep", "evaluation", 1), "hang", 1, "evaluation", "sleep"),
    "hang in saving": (2, in_model("sleep", "checkpoint", 0), "hang", 0, "checkpoint", "sleep"),
    "hang at exit": (2, in_model("sleep", "exit", 1), "hang", 1, "exit", "sleep"),
}


@pytest.mark.parametrize("case", MATRIX)
def test_fault(case):
    ranks, overrides, kind, rank, phase, line = MATRIX[case]
    result = torchrun(ranks, *WATCHED, *overrides)
    found = assert_verdict(result, kind, rank, phase, line)
    assert summary("a")["status"] == "failed" and found["host"] and found["device"] == "cpu"
    assert [evidence["rank"] for evidence in found["ranks"]] == list(range(ranks))
    if phase in ("forward", "backward"):
        assert found["step"] == 3
    if case == "blocked worker":
        kept = [path.name for path in Path("a/logs").glob("stacks-*/*")]
        assert found["waiting"] == [0] and any("worker" in name for name in kept)
        assert {"rank-0.stack", "rank-1.stack", "flight_0", "rank-1.native.stack"} <= set(kept)
    if case == "blocked worker" and not version("torch").startswith("2.11."):  # its tool reads only NCCL's records
        traced = run([Path(sys.executable).with_name("torchfrtrace"), *Path("a/logs").glob("stacks-*"), "-j"])
        assert "all_reduce" in traced.ok().output
    if case == "hang at exit":
        assert found["checkpoint"].endswith("step-10.pt")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["sleep in forward", "segfault in backward", "SIGKILL", "exception"])
def test_fault_over_nccl(case):
    ranks, overrides, *expected = MATRIX[case]
    assert_verdict(torchrun(ranks, *WATCHED, "watch.timeout=12", *overrides), *expected, timeout=12)


@pytest.mark.parametrize(
    ("overrides", "kind", "phase", "line"),
    [
        (in_model("memory", "forward", 0), "out_of_memory", "forward", "memory"),
        (in_model("sleep", "backward", 0), "hang", "backward", "sleep"),
        (in_worker("raise", 0), "exception", "data", "raise"),
        (in_worker("segfault", 0), "worker_died", "data", "segfault"),
    ],
)
def test_fault_in_one_process(overrides, kind, phase, line):
    found = assert_verdict(solo(*WATCHED, *overrides), kind, 0, phase, line)
    assert ("train.micro_batch_size" in found["advice"]) == (kind == "out_of_memory")


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_that_never_arrives(culprit):
    assert_verdict(sabotaged(2, f"absent:{culprit}", FRESH_RANKS=1), "absent", culprit, "start-up", "sleep")


@pytest.mark.parametrize(
    ("ranks", "sabotage", "words"), [(2, "link-hangs:0", "hung"), (3, "link-corrupts:2", "wrong values")]
)
def test_a_faulty_link(ranks, sabotage, words):
    found = assert_verdict(sabotaged(ranks, sabotage), "link", int(sabotage[-1]), "start-up", None, timeout=None)
    assert words in found["message"]


def test_the_first_setting_that_passes_the_probe_is_kept_unless_the_user_has_set_it():
    result = sabotaged(2, "link-corrupts:1", TRY_NCCL_FALLBACKS=1, NCCL_SHM_DISABLE=0)
    assert_verdict(result, "link", 1, "start-up", None, timeout=None)
    result = sabotaged(2, "link-hangs:1", TRY_NCCL_FALLBACKS=1).ok()
    assert "Going on with NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1" in result.output


def test_a_rank_with_another_config_is_named():
    found = assert_verdict(sabotaged(2, "other-config:1"), "mismatch", 1, "start-up", None, timeout=None)
    assert "optimizer.lr is 0.5" in found["message"]


def test_replicas_that_drift_apart_are_never_saved():
    result = torchrun(3, *WATCHED, *in_model("drift", "forward", 0))
    assert "out.bias" in assert_verdict(result, "replicas_differ", 0, "checkpoint", None, timeout=None)["message"]
    assert not list(Path("a/checkpoints").iterdir())


def test_a_stall_is_diagnosed_early_and_the_job_goes_on_when_it_passes():
    limits = ("watch.warn_after=1.5", "watch.timeout=0", "+model.delay=0.2")
    with ForkedJob(torchrun_command(2, *WATCHED, *in_model("pause", "forward", 1), *limits)) as job:
        job.wait_for(lambda: "rank 1 makes no progress" in job.output)
        Path("go on").touch()
        output = job.finish().ok().output
    assert output.index("rank 1 makes no progress") < output.rindex("progress has returned")
    assert not Path("a/failure.json").exists()


def test_no_alarm_from_slow_indexing_slow_evaluation_or_suspension():
    slow = (
        "data.train._target_=planted.slow_start",
        "+data.train.seconds=4",
        "+data.val.delay=0.07",
        "+model.delay=0.2",
    )
    with ForkedJob(
        torchrun_command(2, *WATCHED, *slow, "watch.warn_after=2", "train.epochs=1", "train.eval_batch_size=4")
    ) as job:
        job.wait_for(lambda: step_reached("a") >= 1)
        # As a scheduler does it, but the monitor stays awake, which is the harder case.
        suspended = [process for process in job.processes() if "trainer.watch.monitor" not in process.cmdline()]
        for action, seconds in ((psutil.Process.suspend, TIMEOUT + 1), (psutil.Process.resume, 0)):
            for process in suspended:
                action(process)
            time.sleep(seconds)
        assert "no progress" not in job.finish().ok().output


def test_no_alarm_from_a_save_that_takes_longer_than_the_timeout():
    heavy = ("model._target_=planted.Heavy", "+model.megabytes=200")
    result = sabotaged(2, "slow-disk:0", *heavy, "train.epochs=1", "distributed.probe_timeout=30")
    assert "no progress" not in result.ok().output
    assert torch.equal(checkpoint("a")["model"]["ballast"], planted.Heavy(200).ballast)


def test_a_slow_rank_is_named_with_its_cause():
    result = torchrun(2, *CUSTOM, "train.epochs=7", "+data.train.delay=0.02", "+data.train.slow=1").ok()
    assert "rank 1 is persistently slower than the others in data" in result.output


def test_nothing_outlives_a_killed_torchrun():
    with Job(torchrun_command(2, *WATCHED, "train.epochs=100000", "data.workers=1")) as job:
        job.wait_for(lambda: step_reached("a") >= 10)
        assert len(job.processes()) >= 6
        job.process.kill()
        assert job.finish(5).code == -signal.SIGKILL


def test_a_verdict_does_not_bring_back_a_folder_that_was_deleted():
    with ForkedJob([*WATCHED, *in_model("sleep", "forward", 0)]) as job:
        job.wait_for(Path("struck").exists)
        shutil.rmtree("a")
        assert "verdict" in job.finish().output
    assert not Path("a").exists()


def test_a_killed_monitor_is_replaced():
    with ForkedJob([*WATCHED, *in_model("sleep", "forward", 0)]) as job:
        job.wait_for(Path("struck").exists)
        next(process for process in job.processes() if "trainer.watch.monitor" in process.cmdline()).kill()
        assert_verdict(job.finish(), "hang", 0, "forward", "sleep")


def test_a_non_finite_step_is_skipped_by_all_ranks_and_leaves_no_trace():
    noisy = (
        *CUSTOM,
        "+model.norm=true",
        "optimizer=adamw",
        "train.epochs=1",
        "checkpoint.every_steps=1",
        "checkpoint.keep=9",
    )
    result = torchrun(2, "--multirun", *noisy, "+data.train.nan_at=[0]", "train.invariant=false,true", "run.dir=s").ok()
    for folder in ("s/train.invariant=False", "s/train.invariant=True"):
        assert summary(folder)["skipped_steps"] == 1
        states = [checkpoint(folder, f"step-{step}.pt") for step in range(1, 6)]
        (step,) = (state["step"] for state in states[1:] if state["progress"]["non_finite_in_a_row"])
        assert f"step {step} was skipped" in result.output
        for part in ("model", "optimizer"):
            torch.testing.assert_close(states[step - 1][part], states[step - 2][part], rtol=0, atol=0)


def test_a_run_of_non_finite_steps_ends_the_job_and_keeps_the_good_checkpoint():
    solo(*CUSTOM, "train.epochs=1", "run.dir=a").ok()
    good = checkpoint("a")["model"]
    result = solo("run.dir=a", "train.epochs=9", f"+data.train.nan_at={list(range(70))}".replace(" ", ""))
    assert result.code == 1 and failure("a")["kind"] == "diverged" and summary("a")["status"] == "failed"
    torch.testing.assert_close(checkpoint("a")["model"], good, rtol=0, atol=0)


def test_weights_that_overflow_never_replace_a_good_checkpoint():
    solo("experiment=linear", "train.max_steps=1", "run.dir=a").ok()
    assert solo("run.dir=a", "train.max_steps=2", "optimizer.lr=1e300").code == 1
    assert "NaN or infinity" in failure("a")["message"] and checkpoint("a")["step"] == 1

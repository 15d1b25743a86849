"""No lost work: exact resume, changes of N, signals, restarts and damaged checkpoints."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import generated
import pytest
import torch
from harness import (
    CUSTOM,
    TESTS,
    ForkedJob,
    assert_same_state,
    assert_same_weights,
    board_steps,
    checkpoint,
    contents,
    metrics,
    on_cpu_and_gpu,
    run,
    solo,
    step_reached,
    summary,
    torchrun,
    torchrun_command,
)
from stored_runs import NOTING_THE_START, assert_continued

from trainer.storage.files import write_json
from trainer.storage.run_folder import RunFolder
from trainer.watch.monitor import Monitor
from trainer.watch.node import NodeFolder

EVERYTHING = (
    *CUSTOM,
    *(
        "+model.dropout=0.3",
        "+model.norm=true",
        "+model.width=300",
        "+data.train.noise=0.3",
        "+data.train.size=76",
    ),
    "model._target_=planted.Centring",
    *("task.mixup=0.4", "optimizer=adamw", "train.ema_decay=0.9", "train.epochs=5", "train.patience=4"),
    *("schedule=plateau", "schedule.patience=0", "train.monitor=loss", "train.monitor_mode=max"),
)
SLOW = (*CUSTOM, "+model.dropout=0.3", "+model.delay=0.05", "train.epochs=8")


def assert_same_run(first, second):
    assert_same_state(first, second)
    assert_each_step_once(second)


def assert_each_step_once(folder):
    steps = [row["step"] for row in metrics(folder)]
    assert steps == sorted(set(steps))
    for tag in ("train/lr", "val/loss"):
        assert board_steps(folder, tag) == [row["step"] for row in metrics(folder) if tag in row]


def stop_and_continue(before, after, settings, stops):
    """One launch stops a copy of the run at each of `stops`, and another takes them all to the end."""
    copies = f"log.every_steps={','.join(map(str, stops))}"
    torchrun(before, "--multirun", *settings, copies, "train.max_steps=${log.every_steps}", "run.dir=s").ok()
    assert [summary(f"s/log.every_steps={stop}")["step"] for stop in stops[:-1]] == stops[:-1]
    torchrun(after, "--multirun", *settings, copies, "train.max_steps=null", "run.dir=s").ok()
    return [f"s/log.every_steps={stop}" for stop in stops]


def test_numpy_metrics_and_a_fault_in_validation_cost_no_work():
    solo(*CUSTOM, "+data.val.label=7", "run.dir=a").refused("label 7")
    assert checkpoint("a")["step"] == 5
    solo("run.dir=a", "data.val.label=null", "task=custom", "task._target_=planted.NumpyTask").ok()
    assert type(checkpoint("a")["progress"]["scores"]["val"]["perplexity"]) is float


@on_cpu_and_gpu
def test_stopped_at_any_step_three_ranks_end_with_the_same_bytes():
    *continued, unbroken = stop_and_continue(
        3, 3, (*EVERYTHING, "train.precision=fp16", "data.workers=1"), [1, 7, 10, 18, 99]
    )
    assert checkpoint(unbroken)["progress"]["plateau_drops"] > 1
    for folder in continued:
        assert_same_run(unbroken, folder)


def test_a_language_models_state_survives_a_stop_and_a_change_of_ranks():
    settings = (
        "experiment=ptb_small",
        f"data.root={generated.text('text')}",
        "train.batch_size=7",
        "data.steps=9",
    )
    settings += ("train.precision=fp32", "train.epochs=2", "model.hidden_size=16", "optimizer.lr=0.05")
    continued, unbroken = stop_and_continue(3, 3, (*settings, "model.dropout=0.2"), [5, 99])
    assert_same_run(unbroken, continued)
    solo(*settings, "run.dir=one").ok()
    solo(*settings, "run.dir=moved", "train.max_steps=5", "train.micro_batch_size=3").ok()
    torchrun(2, "run.dir=moved", "train.max_steps=null", "train.micro_batch_size=null").ok()
    assert_same_weights("one", "moved", 1e-5)
    assert summary("moved")["test"] == pytest.approx(summary("one")["test"], rel=1e-5)


@on_cpu_and_gpu
def test_invariant_runs_have_the_same_bytes_on_1_2_3_and_4_ranks_and_across_changes():
    settings = (*EVERYTHING, "train.invariant=true")
    solo(*settings, "run.dir=one").ok()
    sweep = ("--multirun", *settings, "log.every_steps=98,99", "run.dir=s")
    # Each launch takes one run from start to end, and takes another a few steps further.
    for ranks, stop in ((2, 6), (3, 13), (4, 25)):
        torchrun(
            ranks,
            *sweep,
            "train.max_steps=${oc.decode:${oc.env:STOP${log.every_steps}}}",
            env={"STOP98": stop, "STOP99": 25},
        ).ok()
        assert_same_run("one", "s/log.every_steps=99")
        shutil.rmtree("s/log.every_steps=99")
    assert_same_run("one", "s/log.every_steps=98")


@on_cpu_and_gpu
def test_on_other_ranks_no_sample_is_repeated_or_skipped_even_with_a_sharded_optimizer():
    settings = (
        *CUSTOM,
        "optimizer=adamw",
        "schedule=cosine",
        "distributed.zero=true",
        "+data.train.log=read",
    )
    solo(*settings, "run.dir=one").ok()
    expected = Path("read").read_text().split()
    Path("read").unlink()
    torchrun(2, *settings, "train.max_steps=3", "run.dir=a").ok()
    torchrun(3, "run.dir=a", "train.max_steps=null").ok()
    read = Path("read").read_text().split()
    assert sorted(read[:48]) == sorted(expected[:48]) and sorted(read) == sorted(expected)
    assert [row["train/lr"] for row in metrics("a")] == [row["train/lr"] for row in metrics("one")]
    assert_same_weights("one", "a", 1e-5)


def test_signals_save_the_step_and_restarts_continue_by_themselves():
    torchrun(2, *SLOW, "model.delay=0", "run.dir=unbroken").ok()
    for number, reached in ((signal.SIGTERM, 3), (signal.SIGINT, 15)):
        with ForkedJob(torchrun_command(2, *SLOW, "data.workers=1", "run.dir=a")) as job:
            job.wait_for(lambda: step_reached("a") >= reached)  # noqa: B023
            os.kill(job.process.pid, number)
            assert "verdict" not in job.finish(20).output
        assert summary("a")["status"] == "interrupted"
        assert reached <= step_reached("a") <= summary("a")["step"] == checkpoint("a")["step"] < 40
    torchrun(2, "run.dir=a").ok()
    assert_same_run("unbroken", "a")

    for fault in ("kill", "sleep"):
        faulty = (
            "model._target_=planted.Faulty",
            f"+model.fault={fault}",
            "+model.place=forward",
            "+model.culprit=1",
        )
        flags = ("--standalone", "--local-addr=127.0.0.1", "--max-restarts=1")
        overrides = (*SLOW, "model.delay=0", *faulty, "+model.step=7", "+model.once=true", "watch.timeout=3")
        Path(fault).mkdir()
        assert "continuing from step 5" in torchrun(2, *overrides, flags=flags, cwd=fault).ok().output
        (folder,) = Path(fault, "runs").iterdir()
        assert_same_run("unbroken", folder)
        assert not (folder / "failure.json").exists() and (folder / "logs/failure-1.json").exists()


def test_a_second_ctrl_c_ends_at_once():
    stuck = ("model._target_=planted.Faulty", "+model.fault=gil", "+model.place=forward", "+model.culprit=1")
    with ForkedJob(torchrun_command(2, *CUSTOM, *stuck, "run.dir=a")) as job:
        job.wait_for(Path("struck").exists)
        for _ in range(2):
            os.kill(job.process.pid, signal.SIGINT)
            time.sleep(1)
        assert "verdict" not in job.finish(8).output
    assert summary("a")["status"] == "interrupted"


def test_a_survivors_last_word_does_not_turn_a_cancelled_job_into_a_failed_one(monkeypatch):
    Path("a").mkdir()
    folder = RunFolder("a")
    folder.update_summary(status="running")
    settings = {"ranks": [0, 1], "world_size": 2, "agent_pid": None, "owns_run": True, "run_dir": "a"}
    write_json(NodeFolder(Path()).settings, settings)
    monitor = Monitor(NodeFolder(Path()))
    survivor, cancelled = monitor.watched_ranks
    cancelled.signal.cancelled, states = 1, iter(["running"])
    monkeypatch.setattr(cancelled, "state", lambda *_: next(states, "dead"))  # its sockets close before it is gone
    monkeypatch.setattr(survivor, "state", lambda *_: "failed")
    monkeypatch.setattr(survivor, "kill", lambda: folder.update_summary(status="failed"))
    monitor.run()
    assert summary("a")["status"] == "interrupted" and not folder.failure.exists()


def test_a_stop_during_evaluation_saves_at_once_and_scores_later():
    solo(*CUSTOM, "run.dir=unbroken").ok()
    with ForkedJob([*CUSTOM, "+data.val.delay=0.05", "run.dir=a"]) as job:
        job.wait_for(lambda: step_reached("a") == 5)
        os.kill(job.process.pid, signal.SIGTERM)
        assert job.finish().code == 128 + signal.SIGTERM
    assert (summary("a")["val"], checkpoint("a")["step"]) == (None, 5)
    solo("run.dir=a", "data.val.delay=0").ok()
    assert_same_run("unbroken", "a")
    assert board_steps("a", "val/loss") == [5, 10]


def test_the_clock_saves_and_stops_a_run_that_no_second_job_may_touch():
    with ForkedJob(
        [
            *SLOW,
            "train.epochs=1",
            "train.steps_per_epoch=999",
            "train.max_minutes=0.1",
            "checkpoint.every_seconds=0.3",
            "run.dir=a",
        ]
    ) as job:
        job.wait_for(Path("a/checkpoints/last.pt").exists)
        solo("run.dir=a").refused("in use", job.process.pid)
        job.finish().ok()
    assert summary("a")["status"] == "interrupted" and checkpoint("a")["step"] == summary("a")["step"]


def test_changes_are_applied_aloud_or_refused_without_damage():
    solo(*CUSTOM, "+model.width=5", "run.dir=a").ok()
    before = contents("a")
    for change, word in {
        "seed=1": "order of the data",
        "train.batch_size=8": "position",
        "optimizer=adamw": "optimizer.name",
        "model.width=6": "do not fit",
        "+data.train.size=71": "70 samples",
        "experiment=mnist": "another run.dir",
        "train.monitor=acuracy": "val/accuracy?",
        "optimizer.lrr=1": "optimizer.lr?",
        "data.val._target_=planted.Gone": "planted.Gone",
    }.items():
        solo("run.dir=a", change).refused(word)
        assert contents("a") == before
    assert "has taken its 10 steps" in solo(*CUSTOM, "+model.width=5", "run.dir=a").ok().output
    shutil.move("a", "moved")
    output = solo("run.dir=moved", "optimizer.lr=0.5", "train.epochs=3").ok().output
    assert "optimizer.lr from 0.01 to 0.5" in output and "train.epochs from 2 to 3" in output
    assert metrics("moved")[-1]["train/lr"] == 0.5 and summary("moved")["step"] == 15
    assert_each_step_once("moved")


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(damage):
    solo(*EVERYTHING, "run.dir=unbroken").ok()
    shutil.copytree("unbroken", "a")
    for name in ("step-25.pt", "last.pt"):
        content = bytearray(Path("a/checkpoints", name).read_bytes())
        content[content.index(checkpoint("unbroken")["model"]["out.weight"].numpy().tobytes()) + 9] ^= 1
        Path("a/checkpoints", name).write_bytes({"cut": content[:5000], "flipped": content, "empty": b""}[damage])
    with open("a/metrics.jsonl", "a") as torn:
        torn.write('{"step": 26, "tra')
    time.sleep(1)  # TensorBoard orders a run's files by the second in their names
    output = solo("run.dir=a").ok().output
    assert "step-25.pt is damaged" in output and "continuing from step 20" in output
    assert_same_run("unbroken", "a")


def test_a_run_with_only_damaged_or_newer_checkpoints_is_left_alone():
    solo(*CUSTOM, "run.dir=a").ok()
    torch.save({**checkpoint("a"), "format": 4}, "a/checkpoints/step-99.pt")
    solo("run.dir=a").refused("step-99.pt", "format 4")
    for path in Path("a/checkpoints").iterdir():
        path.write_text("junk")
    before = contents("a")
    solo("run.dir=a").refused("every checkpoint")
    assert contents("a") == before


def test_a_failed_write_is_one_clear_error_and_leaves_the_earlier_checkpoints_whole():
    solo(*CUSTOM, "+model.width=30000", "run.dir=a").ok()
    before = contents("a/checkpoints")
    limit = "import os, resource as r, sys; r.setrlimit(r.RLIMIT_FSIZE, [500_000] * 2);"
    limit += "os.execv(sys.argv[1], sys.argv[1:])"
    result = run([sys.executable, "-c", limit, *torchrun_command(2, "run.dir=a", "train.epochs=50")])
    assert result.code != 0 and result.output.count("step-15.pt: File too large") == 1
    assert contents("a/checkpoints") == before
    assert all("step-15.pt" in Path(f"a/logs/rank-{rank}.log").read_text() for rank in range(2))


def test_a_weights_file_cannot_run_code_or_name_a_target():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"weight": Payload()}, "evil.pt")
    solo("weights=evil.pt").refused("evil.pt")
    solo("experiment=linear", "run.dir=a").ok()
    content = checkpoint("a")
    content["config"]["model"] = {"_target_": "pathlib.Path.mkdir", "self": "ran"}
    torch.save(content, "named.pt")
    solo("experiment=linear", "command=evaluate", "weights=named.pt").ok()
    assert not Path("ran").exists()


def test_a_stored_format_1_run_opens_and_continues():
    shutil.copytree(TESTS / "stored/format-1", "a")
    stored = summary("a")["val"]
    solo("run.dir=a", "command=evaluate", "weights=last", "output=summary.json").ok()
    assert summary(".")["val"] == pytest.approx(stored)
    solo("run.dir=a", "train.max_steps=null", NOTING_THE_START).ok()
    assert_continued("a", TESTS / "stored/format-1", TESTS / "stored/format-1-finished.pt")

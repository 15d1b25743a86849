"""run.mirror against moto's S3 server."""

import io
import json
import os
import random
import shutil
import signal
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from bucket import KEY, SECRET, Bucket
from generated import photos
from harness import (
    CUSTOM,
    ForkedJob,
    assert_same_state,
    assert_same_weights,
    checkpoint,
    contents,
    failure,
    in_turn,
    metrics,
    solo,
    step_reached,
    summary,
    torchrun_command,
)

import trainer

JOB = (*CUSTOM, "+model.dropout=0.2", "optimizer.momentum=0.9", "train.ema_decay=0.9", "log.every_steps=1")
SLOW = ("model._target_=planted.Hurrying", "train.epochs=40")  # until the file "hurry" is there
SHARDED = ("distributed.strategy=fsdp", "distributed.blocks=[Linear]")
KILLS = int(os.environ.get("TRAINER_TEST_KILLS", 3))  # with more, a run that is not sharded is killed too


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir("work")
    with Bucket() as made:
        for name, value in made.environment.items():
            monkeypatch.setenv(name, value)
        made.mirror = f"run.mirror={made.url}/a"
        yield made


def mirrored_step(bucket):
    return json.loads(bucket.contents()["a/mirror.json"])["step"]


def kill(job):
    """As when the machine goes: no process gets to do anything more."""
    processes = job.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)


def run_until_killed(bucket, command, moment, delay):
    """Let one checkpoint arrive. Then kill the job as it sends a file with `moment` in its name, or after `delay`."""
    has_progressed, is_due, is_dead = threading.Event(), threading.Event(), threading.Event()

    def before_write(name):
        if has_progressed.is_set() and moment and moment in name:
            is_due.set()
            is_dead.wait(60)
            return False
        if name.endswith("last.pt"):
            has_progressed.set()
            if not moment:
                threading.Timer(delay, is_due.set).start()
        return True

    bucket.before_write = before_write
    with ForkedJob(command) as job:
        job.wait_for(is_due.is_set)
        kill(job)
        is_dead.set()
        bucket.before_write = lambda name: True
        return job.output


@pytest.mark.parametrize("strategy", ["sharded", "whole"] if KILLS > 3 else ["sharded"])
def test_a_job_that_is_killed_and_loses_its_disk_ends_with_the_unbroken_runs_bytes(bucket, strategy):
    sharding = SHARDED if strategy == "sharded" else ()
    settings = (*JOB, *sharding, *SLOW, f"train.epochs={4 * KILLS}", "checkpoint.every_steps=1")
    command = torchrun_command(2, *settings, bucket.mirror, "run.dir=a")
    moments = ["last.pt", None, "rank-1.pt" if sharding else "metrics.jsonl", "summary.json", "mirror.json"]
    chance = random.Random(0)
    step = 0
    for number in range(KILLS):
        output = run_until_killed(bucket, command, moments[number % len(moments)], chance.uniform(0.1, 0.6))
        assert not number or f"continuing from step {step}\n" in output
        indexes = [content for name, content in bucket.contents().items() if name.endswith(("last.pt", "best.pt"))]
        earlier, step = step, max(torch.load(io.BytesIO(index))["step"] for index in indexes)
        assert step >= max(earlier, 1)
        shutil.rmtree("a")
    Path("../hurry").touch()
    in_turn(2, [bucket.mirror, "run.dir=a"], [*settings, "run.dir=unbroken"]).ok()
    assert_same_state("a", "unbroken")
    losses = [[(row["step"], row.get("train/loss")) for row in metrics(folder)] for folder in ("a", "unbroken")]
    assert losses[0] == losses[1]
    shard_folders = {name.split("/")[2] for name in bucket.contents() if "/shards-" in name}
    named = [torch.load(f"a/checkpoints/{name}.pt").get("shards") for name in ("last", "best")]
    assert shard_folders == {shards["folder"] for shards in named if shards}


def test_a_stop_waits_for_the_upload_and_other_ranks_go_on_from_it(bucket):
    settings = (*CUSTOM, *SHARDED, *SLOW, "train.epochs=6")
    bucket.before_write = lambda name: not threading.Event().wait(0.7 * name.endswith("last.pt"))
    with ForkedJob(torchrun_command(2, *settings, "log.every_steps=1", bucket.mirror, "run.dir=a")) as job:
        job.wait_for(lambda: step_reached("a") >= 2)
        job.process.terminate()
        job.finish()
    stopped = summary("a")
    assert stopped["status"] == "interrupted" and mirrored_step(bucket) == stopped["step"]
    order = [name for name in bucket.written if "checkpoints/" in name]
    assert order[-1] == "a/checkpoints/last.pt" and "/shards-" in order[0]
    Path("../hurry").touch()
    bucket.before_write = lambda name: True
    result = in_turn(3, [bucket.mirror, "run.dir=b"], [*settings, "run.dir=unbroken"]).ok()
    assert f"continuing from step {stopped['step']}" in result.output
    assert_same_weights("b", "unbroken", tolerance=1e-5)


def test_the_other_commands_read_a_mirror_and_no_file_holds_a_credential(bucket):
    solo("experiment=mnist_sample", "train.max_steps=3", bucket.mirror, "run.dir=a").ok()
    Path("a/private.csv").write_text("not the run's")
    solo("train.max_steps=4", "run.dir=a").ok()
    before = bucket.contents()
    assert "a/private.csv" not in before and mirrored_step(bucket) == 4
    photos("photos", splits=[("new", 1)])
    commands = (["command=evaluate"], ["command=predict", "input=photos"], ["command=export", "output=m.safetensors"])
    in_turn(1, *([*words, bucket.mirror, f"run.dir=b{number}"] for number, words in enumerate(commands))).ok()
    assert json.loads(Path("b0/evaluation.json").read_text())["val"] == trainer.evaluate("a")["val"]
    assert len(Path("b1/predictions.csv").read_text().splitlines()) == 4 and Path("m.safetensors").exists()
    assert bucket.contents() == before
    for name, content in {**before, **contents("..")}.items():
        assert KEY.encode() not in content and SECRET.encode() not in content, name


def test_a_second_job_is_refused_and_so_is_another_run_or_place(bucket):
    with ForkedJob(["-m", "trainer", *JOB, *SLOW, bucket.mirror, "run.dir=a"]) as job:
        job.wait_for(lambda: "a/checkpoints/last.pt" in bucket.written)
        solo(bucket.mirror, "run.dir=b").refused("in use by another job")
        Path("../hurry").touch()
        job.finish().ok()
    before = bucket.contents()
    solo(*JOB, "run.dir=other").ok()
    solo("run.dir=other", "train.epochs=3", bucket.mirror).refused("holds another run")
    shutil.copytree("a", "copy")
    solo("run.dir=copy", "train.epochs=41").refused("a copy would overwrite")
    solo(f"{bucket.mirror}b", "run.dir=c").refused("there is no run in")
    solo(*JOB, f"run.mirror={bucket.url}", "run.dir=c").refused("something other than a mirror")
    assert bucket.contents() == before


def test_a_mirror_that_is_down_stops_no_training_and_the_run_does_not_end_as_mirrored(bucket):
    with ForkedJob(["-m", "trainer", *JOB, *SLOW, "watch.timeout=3", bucket.mirror, "run.dir=a"]) as job:
        job.wait_for(lambda: "a/checkpoints/last.pt" in bucket.written)
        bucket.is_down = True
        job.wait_for(lambda: "The job goes on" in job.output)
        Path("../hurry").touch()
        result = job.finish()
    assert result.code == 1 and "Step 200 is saved only in" in result.output, result.output
    assert checkpoint("a")["step"] == 200 and failure("a")["kind"] == "mirror"
    solo(bucket.mirror, "run.dir=b").refused("cannot reach", "may hold the run")
    bucket.is_down = False
    solo("run.dir=a").ok()
    assert bucket.contents()["a/checkpoints/last.pt"] == Path("a/checkpoints/last.pt").read_bytes()
    assert json.loads(bucket.contents()["a/summary.json"])["status"] == "finished"

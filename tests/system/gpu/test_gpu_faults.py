"""Faults of the GPU and its driver, and their verdicts."""

import json
import os
import shlex
from pathlib import Path

import harness
import pytest
import torch
from harness import CUSTOM, assert_same_weights, failure, line_of, metrics, on_simulated_gpu, solo, summary, torchrun

from trainer.device import drivers
from trainer.device.choice import choose_device
from trainer.launcher import Launch
from trainer.watch.rank_monitor import _gpu_health

WATCHED = (*CUSTOM, "run.dir=a", "watch.warn_after=0", "watch.timeout=2.5", "train.graph=false")
RESTARTING = ("--standalone", "--local-addr=127.0.0.1", "--max-restarts=2")


def planted(fault, culprit=1):
    return "model._target_=planted_on_gpu.Net", f"+model.fault={fault}", f"+model.culprit={culprit}"


def verdict_of(result, *names):
    assert result.code != 0, result.output
    return tuple(failure("a")[name] for name in names)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "ranks", "kind", "phase", "has_line"),
    [
        ("kernel", 2, "stuck_kernel", "forward", False),
        ("backward_kernel", 3, "stuck_kernel", "backward", False),
        ("lone", 2, "collective_mismatch", "forward", False),
        ("backward_sleep", 2, "hang", "backward", True),
        ("sleep", 3, "hang", "forward", True),
    ],
)
def test_a_hang_is_placed_by_the_gpus_position(fault, ranks, kind, phase, has_line):
    result = torchrun(ranks, *WATCHED, *planted(fault), *["watch.timeout=8"] * (harness.gpus == "real"))
    line, others = line_of(fault, "planted_on_gpu") if has_line else None, [0, 2][: ranks - 1]
    assert verdict_of(result, "kind", "rank", "step", "phase", "where", "waiting") == (kind, 1, 4, phase, line, others)
    assert (kind == "stuck_kernel") == ("CUDA_LAUNCH_BLOCKING=1 torchrun" in result.output)
    assert "train.fast_paths" not in failure("a")["advice"]


@on_simulated_gpu
@pytest.mark.quick
def test_a_kernel_that_sticks_within_a_graph():
    graphed = ("model._target_=planted_on_gpu.Graphable", "train.graph=true", "train.steps_per_epoch=30")
    result = torchrun(2, *WATCHED, *graphed)
    assert "replayed as a CUDA graph" in result.output
    assert verdict_of(result, "kind", "rank", "step", "phase", "waiting") == ("stuck_kernel", 1, 15, "backward", [0])
    assert "CUDA graph: train.fast_paths=false" in failure("a")["advice"]


@on_simulated_gpu
def test_a_gpu_that_answers_no_question_does_not_stop_the_monitor():
    result = torchrun(2, *WATCHED, *planted("silent"))
    assert verdict_of(result, "kind", "rank") == ("gpu_unresponsive", 1)


@pytest.mark.gpu
def test_after_a_device_side_assert_the_next_attempt_finds_the_line():
    result = torchrun(2, *WATCHED, *planted("index"), flags=(*RESTARTING[:2], "--max-restarts=1"))
    first = json.loads(Path("a/logs/failure-1.json").read_text())
    assert [first[name] for name in ("kind", "rank", "step", "where")] == ["device_assert", 1, 4, None]
    command = [
        "CUDA_LAUNCH_BLOCKING=1",
        "torchrun",
        "--nproc_per_node=2",
        "-m",
        "trainer",
        f"run.dir={Path('a').absolute()}",
    ]
    assert shlex.split(first["replay"]) == command and "out of range" in first["advice"]
    assert verdict_of(result, "kind", "rank", "step", "phase") == ("device_assert", 1, 4, "forward")
    assert failure("a")["where"] == line_of("index", "planted_on_gpu") and failure("a")["replay"] is None


@on_simulated_gpu
def test_launches_block_only_up_to_the_step_that_failed():
    solo(*WATCHED, *planted("none"), "train.invariant=true", "run.dir=unbroken").ok()
    flaky = (*planted("index"), "+model.once=true", "train.invariant=true", "watch.timeout=30")
    output = torchrun(2, *WATCHED, *flaky, flags=RESTARTING).ok().output
    assert output.count("This attempt has CUDA_LAUNCH_BLOCKING=1") == output.count("restarts without") == 1
    assert_same_weights("unbroken", "a")


@pytest.mark.gpu
def test_a_slow_gpu_is_a_straggler_by_its_own_time():
    output = torchrun(2, *WATCHED, *planted("slow"), "train.epochs=7", "watch.timeout=30").ok().output
    assert "rank 1 is persistently slower than the others in compute" in output and "bound by computing" in output
    assert metrics("a")[-1]["time/slowest_rank"] == 1


@on_simulated_gpu
def test_no_alarm_from_a_slow_start_or_a_device_far_behind_its_host():
    lagging = ("model._target_=planted_on_gpu.Lagging", "train.micro_batch_size=1", "train.max_steps=2")
    limits = ("watch.warn_after=1.5", "distributed.probe_timeout=2")
    result = torchrun(2, *WATCHED, *lagging, *limits, env={"SIMULATED_FAULT": "slow-start:1"})
    assert "no progress" not in result.ok().output and "FAULTY" not in result.output


@on_simulated_gpu
def test_marks_that_fail_at_the_start_are_left_out_aloud():
    output = torchrun(2, *WATCHED, env={"SIMULATED_FAULT": "events:1"}).ok().output
    assert summary("a")["status"] == "finished" and output.count("follows only the host") == 1


@pytest.fixture
def nvidia_smi(monkeypatch):
    def answer(text):
        Path("nvidia-smi").write_text(f"#!/bin/sh\necho {shlex.quote(text)}\n")
        Path("nvidia-smi").chmod(0o755)
        drivers.listed_gpus.cache_clear()

    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield answer
    drivers.listed_gpus.cache_clear()


@pytest.mark.parametrize(
    ("gpu", "driver_cuda", "built", "words"),
    [
        ("A100, 580.65, 8.0", 13, "13.0", None),
        ("A100, 550.54, 8.0", 12, "13.0", "driver 550.54 goes up to CUDA 12"),
        ("A100, 550.54, 8.0", 13, "13.0", None),  # with a compatibility package
        ("V100, 580.65, 7.0", 13, "13.0", "no kernels for the V100"),
        ("A100, 580.65, 8.0", 13, None, "without CUDA"),
    ],
)
def test_a_torch_that_cannot_use_the_gpus_is_named(nvidia_smi, monkeypatch, gpu, driver_cuda, built, words):
    nvidia_smi(f"0, 00000000:17:00.0, {gpu}")
    monkeypatch.setattr(drivers, "newest_cuda_of_driver", lambda: driver_cuda)
    monkeypatch.setattr(drivers.compat, "built_architectures", lambda: "sm_75 sm_80 sm_120")
    monkeypatch.setattr(torch.version, "cuda", built)
    found = drivers.unfit_torch()
    assert words in found and "pip install" in found if words else found is None


@pytest.mark.skipif(torch.cuda.device_count() > 0 or torch.version.cuda is None, reason="needs a CUDA build and no GPU")
def test_the_start_of_a_run_and_the_doctor_name_an_unfit_torch(nvidia_smi):
    nvidia_smi("0, 00000000:17:00.0, Tesla K80, 470.57, 3.7")
    visible = {"CUDA_VISIBLE_DEVICES": None}
    assert "RUNS ON THE CPU" in solo(*CUSTOM, env=visible).ok().output
    solo("devices=[0]", env=visible).refused("Tesla K80", "pip install")
    doctor = solo("command=doctor", env=visible)
    assert doctor.code == 1 and "FAIL  torch and the GPUs" in doctor.output


def test_two_numberings_and_a_gpu_that_is_gone(nvidia_smi, monkeypatch):
    nvidia_smi("0, 00000000:17:00.0, T4, 580.65, 7.5\n1, 00000000:B3:00.0, A100, 580.65, 8.0")
    assert "GPU 0 is GPU 1 in nvidia-smi" in drivers.other_numbering(0, "0000:b3:00.0") and _gpu_health("GPU-1") is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert drivers.other_numbering(0, "0000:b3:00.0") is None
    nvidia_smi("Unable to determine the device handle for GPU0000:17:00.0: Unknown Error")
    assert "device handle" in _gpu_health("GPU-1")


def test_mig_instances_go_one_to_a_rank(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    monkeypatch.setattr(torch.cuda, "device_count", None)
    assert choose_device("auto", Launch(1, 2, 1, 2)).index == 0 and os.environ["CUDA_VISIBLE_DEVICES"] == "MIG-b"

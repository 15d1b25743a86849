"""End to end on real GPUs with NCCL: `launch/test.sh -m gpu`."""

import os
from pathlib import Path

import generated
import pytest
import torch
from harness import CUSTOM, assert_same_weights, failure, solo, summary, torchrun

pytestmark = pytest.mark.gpu
GPUS = torch.cuda.device_count()
VISIBLE = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}


def needs(count):
    return pytest.mark.skipif(count > GPUS, reason=f"needs {count} GPU(s), and this machine has {GPUS}")


one_and_two = pytest.mark.parametrize("ranks", [pytest.param(count, marks=needs(count)) for count in (1, 2)])


@one_and_two
def test_gpus_give_the_cpus_weights(ranks):
    solo(*CUSTOM, "run.dir=cpu").ok()
    assert "cuda:0" in torchrun(ranks, *CUSTOM, "train.tf32=false", "run.dir=gpu", env=VISIBLE).ok().output
    assert_same_weights("cpu", "gpu", 1e-5)
    assert summary("gpu")["val"]["count"] == 101


@one_and_two
@pytest.mark.parametrize(
    "options",
    [
        ["train.precision=auto", "data.workers=2", "train.ema_decay=0.9"],
        ["train.precision=fp16", "distributed.zero=true", "distributed.compress=bf16"],
        ["train.compile=true", "train.compile_mode=reduce-overhead", "train.micro_batch_size=16"],
        ["model=cifar_resnet", "distributed.sync_batchnorm=true", "train.drop_last=true"],
    ],
)
def test_the_default_recipe_learns(ranks, options):
    torchrun(ranks, *options, "run.dir=a", env=VISIBLE).ok()
    assert summary("a")["test"]["accuracy"] > 0.95


@one_and_two
def test_a_language_model_resumes_exactly_with_deterministic_kernels(ranks):
    settings = (
        "experiment=ptb_medium",
        f"data.root={generated.text('text')}",
        "train.batch_size=4",
        "train.epochs=2",
    )
    for overrides in (
        ["run.dir=unbroken"],
        ["run.dir=a", "train.max_steps=4"],
        ["run.dir=a", "train.max_steps=null"],
    ):
        torchrun(ranks, *settings, "train.deterministic=true", *overrides, env=VISIBLE).ok()
    assert_same_weights("unbroken", "a")


@needs(2)
def test_invariant_runs_have_the_same_bytes():
    for ranks in (1, 2):
        torchrun(
            ranks,
            "model=cifar_resnet",
            "train.invariant=true",
            "train.max_steps=20",
            f"run.dir={ranks}",
            env=VISIBLE,
        ).ok()
    assert_same_weights("1", "2")


@needs(2)
def test_nothing_touches_gpu_0():
    Path("checking.py").write_text(
        "import atexit, planted, torch\nNet = planted.Net\n"
        "atexit.register(lambda: print('context on GPU 0:', torch._C._cuda_hasPrimaryContext(0)))"
    )
    for epochs in (1, 2):
        result = torchrun(
            1,
            *CUSTOM,
            "model._target_=checking.Net",
            "devices=[1]",
            f"train.epochs={epochs}",
            "run.dir=a",
            env=VISIBLE,
        )
        assert "context on GPU 0: False" in result.ok().output


@needs(2)
def test_a_hang_under_nccl_is_named_and_the_doctor_passes():
    hang = ("model._target_=planted.Faulty", "+model.fault=sleep", "+model.place=forward", "+model.culprit=1")
    assert torchrun(2, *CUSTOM, *hang, "watch.timeout=10", "run.dir=a", env=VISIBLE).code != 0
    assert (failure("a")["rank"], failure("a")["phase"]) == (1, "forward")
    assert "link 0-1" in torchrun(2, "command=doctor", env=VISIBLE).ok().output

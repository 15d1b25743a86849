"""What only a real GPU shows: `launch/test.sh -m gpu`. One GPU is enough, as the ranks share it."""

from pathlib import Path

import pytest
import torch
from harness import CUSTOM, summary, torchrun

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "options",
    [
        ["train.precision=auto", "data.workers=2", "loader.resident_share=0", "train.ema_decay=0.9"],
        ["train.precision=fp16", "distributed.zero=true", "distributed.compress=bf16"],
        ["train.compile=true", "train.compile_mode=reduce-overhead", "train.micro_batch_size=16"],
        ["model=cifar_resnet", "distributed.sync_batchnorm=true", "train.drop_last=true"],
    ],
)
def test_the_default_recipe_learns(options):
    assert "cuda:0" in torchrun(2, "train.deterministic=false", *options, "run.dir=a").ok().output
    assert summary("a")["test"]["accuracy"] > 0.95


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nothing_touches_gpu_0():
    Path("checking.py").write_text(
        "import atexit, planted, torch\nNet = planted.Net\n"
        "atexit.register(lambda: print('context on GPU 0:', torch._C._cuda_hasPrimaryContext(0)))"
    )
    for epochs in (1, 2):
        result = torchrun(
            1, *CUSTOM, "model._target_=checking.Net", "devices=[1]", f"train.epochs={epochs}", "run.dir=a"
        )
        assert "context on GPU 0: False" in result.ok().output


def test_the_doctor_passes():
    assert "link 0-1" in torchrun(2, "command=doctor").ok().output

"""Users' scripts that use CUDA themselves around `trainer.fit`. `python -m scripted_on_gpu NAME` runs one."""

import math
import sys

import planted
import pytest
import torch
from torch.nn import functional

import trainer

ON_GPU = [word for word in sys.argv[1:] if "=" in word]  # the overrides that the harness adds
JOB = [*ON_GPU, "optimizer=sgd", "schedule=constant", "train.batch_size=16", "train.graph=true", "run.dir=a"]


def asks_about_cuda():
    """The first question spoils forks. The second starts CUDA, with GPU 0 as the current one and no context there."""
    model, points = planted.Net(), (planted.Points(), planted.Points(101, 1))
    assert torch.cuda.is_available()
    trainer.fit(model, *points, overrides=[*JOB, "train.epochs=4"])
    own = torch.cuda.current_device()
    torch.cuda._maybe_exchange_device(0)
    assert torch.cuda.get_device_name(0)
    scores = trainer.evaluate("a", points[1], weights="last", overrides=["distributed.probe_timeout=0"])["val"]
    assert torch.cuda.current_device() == 0 and torch.cuda.current_stream(own) == torch.cuda.default_stream(own)
    inputs, labels = planted.points(101, 1)
    assert scores["loss"] == pytest.approx(functional.cross_entropy(model(inputs), labels).item(), rel=1e-5)


def starts_ranks():
    model, weights = planted.Impure("none").cuda(), torch.tensor([1.0, 2.0, 3.0]).cuda()

    def task(model, batch, state):
        return functional.cross_entropy(model(batch[0]), batch[1], weights, reduction="sum"), len(batch[1])

    trainer.fit(model, planted.Points(), task=task, overrides=[*JOB, "train.epochs=1"], ranks=2)
    assert model.out.bias.device == torch.device("cuda:0")
    assert torch.equal(model.out.bias.cpu(), trainer.load_model("a").out.bias)


class _Failing:
    def after_step(self, run):
        if run.step == 15:
            torch.cuda.current_stream().occupy(math.inf)
            raise KeyError("planted")


def fails_beside_a_stuck_kernel():
    """As when a peer has died, and this rank's all-reduce waits for it."""
    with pytest.raises(KeyError, match="planted"):
        words = [*JOB, "train.epochs=1", "train.steps_per_epoch=30"]
        trainer.fit(planted.Net(), planted.Points(), hooks=[_Failing()], overrides=words)
    assert not torch.distributed.is_initialized()


if __name__ == "__main__":
    globals()[sys.argv[-1]]()

"""Tasks and models that call collectives, on ranks that have unequal numbers of micro-batches."""

import math
import sys
from pathlib import Path

import planted
import pytest
import torch
import torch.distributed as dist
from harness import CUSTOM, assert_same_weights, checkpoint, on_cpu_and_gpu, on_simulated_gpu, solo, summary, torchrun
from torch.nn import functional

import trainer
from trainer.protocols import is_padding

VAL_SIZE = 23


class Summing(planted.Net):
    """Each pass sums the ranks' sample counts, and so waits for ever unless all ranks make it."""

    equal_passes = True

    def __init__(self):
        super().__init__()
        self.register_buffer("padded", torch.zeros(()))

    def forward(self, inputs):
        count = torch.full((), 0 if is_padding() else len(inputs), device=inputs.device)
        dist.all_reduce(count)
        self.padded += is_padding()
        with open(f"counts-{dist.get_rank()}-{'train' if self.training else 'eval'}", "a") as file:
            print(int(count), file=file)
        return super().forward(inputs) * (math.nan if is_padding() else 1)


class Counting:
    def __init__(self):
        import torchmetrics

        self.total = torchmetrics.SumMetric()

    def __call__(self, model, batch, state):
        if not model.training:
            self.total.update(torch.ones_like(batch[1]))
        return functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.utils.data.TensorDataset(*planted.points(VAL_SIZE, 1)))


@on_cpu_and_gpu
def test_padding_keeps_collectives_in_step_and_adds_nothing(device):
    torchrun(3, module="test_equal_passes").ok()
    solo(*CUSTOM, f"data.val.size={VAL_SIZE}", "devices=cpu", "run.dir=plain").ok()
    for folder in ("indexed", "streamed"):
        weights, scores = checkpoint(folder)["model"], summary(folder)["val"]
        assert weights.pop("padded") == 0 and summary(folder)["skipped_steps"] == 0
        torch.testing.assert_close(weights, checkpoint("plain")["model"], rtol=0, atol=1e-5)
        assert scores["loss"] == pytest.approx(summary("plain")["val"]["loss"], rel=1e-5)
        assert scores["count"] == scores["total"] == VAL_SIZE
    # Two runs of two epochs, and then one evaluation and one prediction.
    for mode, samples in (("train", 4 * 70), ("eval", 6 * VAL_SIZE)):
        counts = [Path(f"counts-{rank}-{mode}").read_text().split() for rank in range(3)]
        assert counts[0] == counts[1] == counts[2] and sum(map(int, counts[0])) == samples


@on_simulated_gpu
def test_synchronised_batch_norm_takes_a_short_batch_idle_ranks_and_the_search_for_a_size():
    job = (*CUSTOM, "+model.norm=true", "train.batch_size=17")  # the last batch has two samples
    torchrun(3, *job, "distributed.sync_batchnorm=true", "train.micro_batch_size=auto", "run.dir=a").ok()
    solo(*job, "devices=cpu", "run.dir=on-cpu").ok()
    assert_same_weights("a", "on-cpu", 1e-4)
    assert summary("a")["settled"]["micro_batch_size"] == 6


@on_simulated_gpu
def test_synchronised_batch_norm_takes_an_idle_rank_in_sixteen_bits():
    job = (*CUSTOM, "+model.norm=true", "train.precision=bf16", "watch.timeout=20")  # the last batch has six samples
    torchrun(2, *job, "run.dir=two").ok()
    solo(*job, "run.dir=one").ok()
    assert_same_weights("two", "one", 0.01)


if __name__ == "__main__":
    devices = sys.argv[1:]
    words = [*devices, "optimizer=sgd", "schedule=constant", "train.batch_size=16", "train.epochs=2"]
    words += ["train.micro_batch_size=4", "train.even_shares=false", "train.eval_batch_size=6", "watch.timeout=60"]
    val = planted.Points(VAL_SIZE, 1)
    for name, scored in (("indexed", val), ("streamed", Streamed())):
        trainer.fit(Summing(), planted.Points(), scored, task=Counting(), overrides=[*words, f"run.dir={name}"])
    assert trainer.evaluate("indexed", val, overrides=devices)["val"]["total"] == VAL_SIZE
    assert len(trainer.predict("indexed", val, overrides=devices)) == VAL_SIZE

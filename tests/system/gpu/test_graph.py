"""The graphed step gives the eager step's bytes, and gives way to it where it would not."""

import itertools
import os
import signal
from pathlib import Path
from unittest import mock

import generated
import numpy as np
import pytest
import torch
from harness import (
    CUSTOM,
    ForkedJob,
    assert_same_state,
    checkpoint,
    in_own_process,
    line_of,
    metrics,
    on_simulated_gpu,
    solo,
    step_reached,
    summary,
    torchrun,
    torchrun_command,
)
from inprocess import command, unwatched
from planted import Net, Points
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

import trainer
from trainer.config.schema import Config, DistributedConfig, TrainConfig
from trainer.errors import UserError
from trainer.loader.sampler import BatchSampler, evaluation_batch_size
from trainer.models.convnet import ConvNet
from trainer.step.cuda_graph.capture import Layout
from trainer.step.cuda_graph.graphed_step import obstacle
from trainer.step.types import Staged

EXACT = "train.deterministic=true"  # the first replay must then match to the bit
UNSYNCED = "distributed.sync_batchnorm=false"  # these batches are so small that auto would choose true
OWN = (*CUSTOM, "train.epochs=6", "schedule=cosine", "optimizer.lr=0.1", EXACT, UNSYNCED)
BOTH = ("--multirun", "train.graph=false,true", "run.dir=s")
EAGER, GRAPHED = "s/train.graph=False", "s/train.graph=True"


def assert_replayed(eager, graphed, steps):
    assert summary(graphed)["graph"] == {"replayed_steps": steps}
    assert summary(eager)["graph"] == {"replayed_steps": 0, "reason": "train.graph is false"}
    assert_same_state(eager, graphed)
    curves = [[row.get("train/loss") for row in metrics(folder)] for folder in (eager, graphed)]
    assert curves[0] == curves[1]


# Each has an epoch's short last batch or a first one with no state, and a rate that changes.
RECIPES = {
    "mnist": (
        generated.mnist,
        "experiment=mnist optimizer=adamw schedule=onecycle train.batch_size=6 train.epochs=4 task.mixup=0.4 "
        "task.cutmix=1 train.ema_decay=0.9 optimizer.decay_epochs=3",
        4 * 6 - 13,  # eleven to warm up, and one for each capture
    ),
    "lstm": (
        generated.text,
        "experiment=ptb schedule=cosine train.batch_size=4 data.steps=15 train.epochs=2 model.dropout=0.2 "
        "model.hidden_size=8 model.embedding_size=8 train.precision=bf16",
        2 * 12 - 12,
    ),
    "batchnorm": (
        generated.cifar,
        "experiment=cifar10_resnet model.depth=8 train.batch_size=6 train.epochs=6 schedule.warmup_steps=20 "
        "train.precision=bf16 train.clip_norm=1",
        6 * 3 - 12,
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_built_in_recipes_are_graphed_by_default(recipe):
    make, overrides, steps = RECIPES[recipe]
    settings = (*overrides.split(), f"data.root={make('data')}", EXACT, UNSYNCED, "train.graph=false,auto")
    torchrun(2, "--multirun", *settings, "run.dir=s").ok()
    assert_replayed(EAGER, "s/train.graph=auto", steps)


@pytest.mark.gpu
def test_a_nan_step_an_unreadable_sample_a_sigterm_and_a_resume():
    data = ("data.train._target_=planted.Holey", "+data.train.nan_at=[9]", "+data.train.delay=0.003", "data.workers=1")
    model = ("model._target_=planted.Centring", "+model.norm=true", "+model.dropout=0.3")
    settings = (*OWN, *data, *model, "train.precision=fp16", "optimizer=adamw", "train.epochs=30", "log.every_steps=5")
    settings += ("train.max_skipped_share=1",)  # a step of each epoch has the NaN
    with ForkedJob(torchrun_command(2, *settings, "train.graph=true", "run.dir=a")) as job:
        job.wait_for(lambda: step_reached("a") >= 30)
        os.kill(job.process.pid, signal.SIGTERM)
        job.finish()
    assert summary("a")["status"] == "interrupted" and summary("a")["graph"]["replayed_steps"] > 0
    assert summary("a")["step"] == checkpoint("a")["step"]
    Path("s").mkdir()
    Path("a").rename(GRAPHED)
    torchrun(2, *settings, "data.train.delay=0", *BOTH).ok()
    assert summary(GRAPHED)["graph"]["replayed_steps"] > 20 and summary(GRAPHED)["skipped_steps"] >= 30
    assert_same_state(EAGER, GRAPHED)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (["train.compile=true"], 12),
        (["model._target_=planted.Impure", "+model.kind=drawn", "data.train._target_=planted.tensors"], 12),
        (["model._target_=planted.Impure", "+model.kind=replaced"], 9),  # captured anew after each evaluation
    ],
    ids=["compiled", "drawn", "replaced"],
)
def test_a_users_model_is_graphed_when_asked(options, steps):
    solo(*OWN, *options, *BOTH).ok()
    assert_replayed(EAGER, GRAPHED, steps)


def impure(kind):
    planted = ["model._target_=planted.Impure", f"+model.kind={kind}"]
    return ([], {"SABOTAGE": "frozen-lr:0"}) if kind == "lr" else (planted, {"SABOTAGE": "none:1"})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "words"),
    [("lr", "_fused_sgd_"), ("random", "random number"), ("counter", "Impure.calls"), ("item", "reads a tensor")],
)
def test_what_a_graph_would_freeze_is_caught_and_an_unguarded_graph_shows_why(kind, words):
    overrides, env = impure(kind)
    result = solo(*OWN, *overrides, *BOTH, module="sabotaged", env=env)
    result.refused("train.graph=true", words, *([] if kind in ("lr", "counter") else [line_of(kind)]))
    solo(*OWN, *overrides, "train.graph=true", "run.dir=a", module="sabotaged", env={**env, "UNGUARDED": 1}).ok()
    if kind == "item":
        assert "called a synchronizing CUDA operation" in summary("a")["graph"]["reason"]
        assert_same_state(EAGER, "a")
    else:
        assert not torch.equal(*(checkpoint(folder)["model"]["out.weight"] for folder in (EAGER, "a")))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("copied", "copied between the host and the device"),
        ("listed", "made from Python's values"),
        ("rebound", "Impure.gain changes"),
        ("alternating", "where the next runs"),
    ],
)
def test_other_things_that_a_graph_would_freeze_are_named(kind, words):
    solo(*OWN, *impure(kind)[0], "train.graph=true", "run.dir=a").refused("train.graph=true", words)


@on_simulated_gpu
@in_own_process
def test_by_default_a_built_in_model_that_fails_the_check_goes_on_eagerly():
    job = ("experiment=mnist", f"data.root={generated.mnist('data')}", "train.batch_size=4", "train.epochs=2", EXACT)
    forward = ConvNet.forward
    with mock.patch.object(ConvNet, "forward", lambda net, x: forward(net, x / x.max().item())), unwatched():
        command([*job, "run.dir=a"])
        command([*job, "train.graph=false", "run.dir=eager"])
    assert "the host reads a tensor's value" in summary("a")["graph"]["reason"]
    assert_same_state("a", "eager")


@on_simulated_gpu
@in_own_process
def test_batches_whose_python_values_change_are_not_graphed():
    numbers = itertools.count()

    def collate(samples):
        return *default_collate(samples), next(numbers)

    def task(model, batch, state):
        return cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])

    words = ["train.graph=true", "train.batch_size=4", "data.workers=0", "run.dir=a"]
    with unwatched(), pytest.raises(UserError, match="shapes or Python values change"):
        trainer.fit(Net(), Points(), task=task, collate=collate, overrides=words)


def test_batches_that_hold_arrays_never_count_as_alike():
    def layout(notes):
        return Layout(Staged({"inputs": torch.zeros(2), "notes": notes}))

    assert layout("a").matches(layout("a")) and not layout("a").matches(layout("b"))
    assert not layout(np.zeros(2)).matches(layout(np.zeros(2)))


@pytest.mark.gpu
def test_by_default_a_users_model_stays_eager():
    solo(*OWN, *impure("none")[0], "data.train._target_=planted.tensors", "run.dir=a").ok()
    assert summary("a")["graph"]["replayed_steps"] == 0 and "your own" in summary("a")["graph"]["reason"]


@on_simulated_gpu
def test_a_capture_that_fails_on_one_rank_of_two_ends_in_the_eager_bytes():
    result = torchrun(2, *OWN, "+model.norm=true", *BOTH, env={"SIMULATED_FAULT": "capture:1"}).ok()
    assert "on rank 1 the capture failed (OutOfMemoryError" in summary(GRAPHED)["graph"]["reason"]
    assert result.output.count("the step runs eagerly") == 1
    assert_same_state(EAGER, GRAPHED)


@on_simulated_gpu
@pytest.mark.quick
def test_a_replay_that_disagrees_leaves_no_trace():
    loose = ("train.deterministic=false", "+model.dropout=0.3", "+model.norm=true", "optimizer.momentum=0.9")
    solo(*OWN, *loose, *BOTH, env={"SIMULATED_FAULT": "replay:0"}).ok()
    assert "differ in the weights" in summary(GRAPHED)["graph"]["reason"]
    assert_same_state(EAGER, GRAPHED)


@pytest.mark.parametrize(
    ("train", "distributed", "micro_batch_size", "word"),
    [
        ({}, {}, 4, None),
        ({"invariant": True}, {}, 4, "invariant"),
        ({}, {"zero": True}, 4, "zero"),
        ({}, {"find_unused_parameters": True}, 4, "unused"),
        ({"compile": True, "compile_mode": "reduce-overhead"}, {}, 4, "of its own"),
        ({}, {}, 2, "accumulates"),
    ],
)
def test_what_cannot_be_captured_has_its_reason(train, distributed, micro_batch_size, word):
    config = Config(train=TrainConfig(**train), distributed=DistributedConfig(**distributed))
    reason = obstacle(config, BatchSampler(80, 8, micro_batch_size), mock.Mock(size=2, on_gpu=True))
    assert word in reason if word else reason is None


def test_a_gpu_evaluates_small_inputs_in_large_batches():
    sizes = [evaluation_batch_size(TrainConfig(), shape, True) for shape in ([1, 28, 28], [3, 224, 224], None)]
    assert sizes == [1024, 64, 64] and evaluation_batch_size(TrainConfig(), [1, 28, 28]) == 64

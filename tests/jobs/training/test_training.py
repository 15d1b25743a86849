"""The numbers: the same on any N, and the same as a plain PyTorch loop."""

import math
import sys
from pathlib import Path

import planted
import pytest
import torch
from harness import (
    CUSTOM,
    assert_same_weights,
    board_steps,
    checkpoint,
    metrics,
    on_cpu_and_gpu,
    real_data,
    run,
    solo,
    summary,
    torchrun,
)
from inprocess import alone
from torch.nn import functional
from torch.utils.data import Subset, default_collate

from trainer.loader.resident import ResidentLoader
from trainer.loader.sampler import BatchSampler
from trainer.loader.split import OpenSplit

SETTINGS = (
    *CUSTOM,
    "optimizer.lr=0.1",
    "optimizer.momentum=0.9",
    "optimizer.weight_decay=0.01",
    "train.clip_norm=0.5",
)
LOGGED = "+data.train.log=order"


def plain_loop(order, size=70, batch_size=16, weigh=lambda labels: torch.ones(len(labels)), adamw=False):
    model, (inputs, labels) = planted.Net(), planted.points(size, 0)
    groups = [
        {"params": [model.hidden.weight, model.out.weight], "weight_decay": 0.01},
        {"params": [model.hidden.bias, model.out.bias], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.1) if adamw else torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    history = []
    for epoch in torch.tensor(order).split(size):
        assert sorted(epoch.tolist()) == list(range(size))
        for batch in epoch.split(batch_size):
            optimizer.zero_grad()
            weights = weigh(labels[batch])
            losses = functional.cross_entropy(model(inputs[batch]), labels[batch], reduction="none")
            ((losses * weights).sum() / weights.sum()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            history.append({name: value.clone() for name, value in model.state_dict().items()})
    return model, history


def read_order():
    return [int(line) for line in Path("order").read_text().split()]


def assert_holds(folder, model, tolerance=1e-5):
    torch.testing.assert_close(checkpoint(folder)["model"], dict(model.state_dict()), rtol=0, atol=tolerance)


@on_cpu_and_gpu
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_ranks_and_micro_batches_give_the_plain_loops_weights_and_metrics(ranks):
    solo(*SETTINGS, LOGGED, "run.dir=logged").ok()
    order = read_order()
    assert order[:70] != order[70:]
    tasks = "task._target_=planted.uneven_task,trainer.tasks.classification.Classification"
    torchrun(ranks, "--multirun", *SETTINGS, "task=custom", "train.micro_batch_size=null,5,1", tasks, "run.dir=s").ok()
    runs = list(Path("s").glob("train*"))
    assert len(runs) == 6
    inputs, labels = planted.points(101, 1)
    for folder in runs:
        uneven = "uneven" in folder.name
        model, _ = plain_loop(order, weigh=lambda labels: labels + 1.0) if uneven else plain_loop(order)
        assert_holds(folder, model)
        if not uneven:
            val = summary(folder)["val"]
            assert val["count"] == 101
            assert val["accuracy"] == (model(inputs).argmax(1) == labels).sum().item() / 101
            assert val["loss"] == pytest.approx(functional.cross_entropy(model(inputs), labels).item(), abs=1e-5)


def test_a_dataset_smaller_than_the_ranks_and_a_sharded_optimizer():
    small = (*SETTINGS, "+data.train.size=2", "data.val.size=1", "train.epochs=3")
    solo(*small, LOGGED, "run.dir=logged").ok()
    options = ("distributed.zero=false,true", "distributed.find_unused_parameters=false,true")
    torchrun(3, "--multirun", *small, *options, "run.dir=s").ok()
    model, _ = plain_loop(read_order(), size=2)
    runs = list(Path("s").glob("distributed*"))
    assert len(runs) == 4
    for folder in runs:
        assert_holds(folder, model)
        assert_same_weights(folder, "logged", 1e-5, part="optimizer")
        assert summary(folder)["val"]["count"] == 1


def test_adamw_class_weights_and_the_average_match_a_plain_loop():
    adamw = ("optimizer=adamw", "optimizer.lr=0.1", "train.clip_norm=0.5", "task.class_weights=[1,2,3]")
    solo(*CUSTOM, *adamw, "train.ema_decay=0.4", LOGGED, "run.dir=a").ok()
    model, history = plain_loop(read_order(), weigh=lambda labels: labels + 1.0, adamw=True)
    assert_holds("a", model, 1e-4)
    average = planted.Net().state_dict()
    for step, state in enumerate(history):
        decay = min(0.4, (1 + step) / (10 + step))
        average = {name: decay * value + (1 - decay) * state[name] for name, value in average.items()}
    torch.testing.assert_close(checkpoint("a")["averaged"], average, rtol=0, atol=1e-4)
    assert summary("a")["val_averaged"]["loss"] != summary("a")["val"]["loss"]


def test_dict_batches_tensor_datasets_and_workers_train_alike():
    solo(*CUSTOM, "run.dir=tuples").ok()
    solo(*CUSTOM, "+data.train.as_dict=true", "data.workers=2", "run.dir=dicts").ok()
    solo(*CUSTOM, "data.train._target_=planted.tensors", "run.dir=tensors").ok()
    assert_same_weights("tuples", "dicts")
    assert_same_weights("tuples", "tensors")


def test_tensors_kept_on_the_device_give_the_datasets_own_samples():
    whole = planted.tensors(20)
    for dataset in (whole, Subset(whole, [-1, 3, 7, 8]), Subset(Subset(whole, range(5, 15)), torch.tensor([9, 0, 4]))):
        loader, (micro_batch,) = (
            ResidentLoader(OpenSplit.of(dataset), alone()),
            BatchSampler(len(dataset), 3, 3, shuffle=True).micro_batches(0),
        )
        (loaded,) = loader.read([micro_batch])
        assert loaded.batch.shape == (2, 3)
        torch.testing.assert_close(
            loader.finish(loaded.batch), default_collate([dataset[i] for i in micro_batch.samples])
        )


def test_regression_does_not_broadcast_a_column_against_a_row():
    data = ("data=custom", "data.train._target_=planted.numbers", "data.val._target_=planted.numbers")
    solo(
        "experiment=linear",
        *data,
        "model.in_features=6",
        "model.out_features=1",
        "train.epochs=30",
        "run.dir=a",
    ).ok()
    torch.testing.assert_close(checkpoint("a")["model"]["weight"], torch.ones(1, 6), atol=1e-2, rtol=0)


def test_reduced_precision_and_compressed_gradients_stay_close_to_fp32():
    solo(*SETTINGS, "run.dir=exact").ok()
    options = ("train.precision=bf16,fp16", "distributed.compress=none,bf16")
    torchrun(2, "--multirun", *SETTINGS, *options, "run.dir=s").ok()
    runs = list(Path("s").glob("train*"))
    assert len(runs) == 4
    for folder in runs:
        assert summary(folder)["skipped_steps"] == 0
        assert_same_weights("exact", folder, 0.01)
        assert not torch.equal(checkpoint("exact")["model"]["out.weight"], checkpoint(folder)["model"]["out.weight"])


def test_fp16_finds_its_scale_without_calling_it_divergence():
    solo(
        *CUSTOM,
        "train.precision=fp16",
        "train.loss_multiplier=1e5",
        "train.clip_norm=1",
        "train.epochs=6",
        "run.dir=a",
    ).ok()
    assert 10 < summary("a")["skipped_steps"] < 25
    assert checkpoint("a")["loss_scale"]["scale"] == 2.0 ** (16 - summary("a")["skipped_steps"])


def test_compilation_changes_neither_the_weights_nor_their_names_and_raises_no_alarm():
    plain = ("experiment=linear", "train.epochs=1")
    solo(*plain, "run.dir=eager").ok()
    env = {"TORCHINDUCTOR_CACHE_DIR": Path("inductor").absolute()}
    result = torchrun(2, *plain, "train.compile=true", "watch.warn_after=3", "run.dir=compiled", env=env).ok()
    assert "no progress" not in result.output and any(Path("inductor").iterdir())
    assert_same_weights("eager", "compiled", 1e-5)


def test_groups_freezing_and_the_heads_rate():
    rates = (
        "optimizer.head_lr=0",
        "optimizer.freeze=[hidden.bias]",
        "optimizer.groups=[{match:*t.bias,lr:0.1}]",
    )
    solo(*CUSTOM, *rates, "run.dir=a").ok()
    start, end = planted.Net().state_dict(), checkpoint("a")["model"]
    assert {name for name in start if not torch.equal(start[name], end[name])} == {
        "hidden.weight",
        "out.bias",
    }


def test_plateaus_lower_the_rate_and_patience_ends_the_run():
    worse = ("train.monitor=loss", "train.monitor_mode=max", "train.epochs=20", "train.patience=4")
    solo(*CUSTOM, *worse, "schedule=plateau", "schedule.patience=1", "run.dir=a").ok()
    assert (summary("a")["status"], summary("a")["epoch"]) == ("finished", 5)
    assert [row["train/lr"] for row in metrics("a") if "val/loss" in row] == pytest.approx([0.01] * 3 + [0.001] * 2)
    assert checkpoint("a", "best.pt")["step"] == 5
    assert sorted(path.name for path in Path("a/checkpoints").iterdir()) == [
        "best.pt",
        "last.pt",
        "step-15.pt",
        "step-20.pt",
        "step-25.pt",
    ]


def test_a_model_that_cannot_take_channels_last_still_trains():
    result = solo("model=custom", "model._target_=planted.ViewingConvNet", "train.epochs=1", "run.dir=a").ok()
    assert "cannot take channels_last" in result.output and summary("a")["val"]["accuracy"] > 0.7


def test_the_default_recipe_makes_one_complete_run_folder():
    result = torchrun(2, env={"FRESH_RANKS": 1}, probe=True).ok()
    (folder,) = Path("runs").iterdir()
    assert summary(folder)["test"]["accuracy"] >= 0.96 and summary(folder)["test"]["count"] == 1000
    assert (summary(folder)["status"], summary(folder)["world_size"], summary(folder)["epoch"]) == (
        "finished",
        2,
        12,
    )
    assert {path.name for path in (folder / "logs").iterdir()} == {"rank-0.log", "rank-1.log"}
    assert result.output.count("runs on the CPU") == 1 and "\r" not in result.output and "Warning" not in result.output
    assert f"tensorboard --logdir {folder.absolute()}/tensorboard" in result.output
    for tag in ("loss", "lr", "grad_norm", "samples_per_second"):
        assert len(board_steps(folder, f"train/{tag}")) > 20
    for tag in ("time/data_ms", "time/waiting_ms", "time/slowest_rank", "train/peak_memory_mb", "val/accuracy"):
        assert len(board_steps(folder, tag)) >= 12
    assert all(math.isfinite(value) for row in metrics(folder) for value in row.values())


def test_a_terminal_gets_a_bar_with_the_time_left():
    on_terminal = "import pty, sys; pty.spawn(['sh', '-c', 'stty cols 120 rows 24; exec \"$@\"', 'sh', *sys.argv[1:]])"
    result = run([sys.executable, "-c", on_terminal, sys.executable, "-m", "trainer", "train.epochs=2"]).ok()
    assert "/158 [00:0" in result.output and "<00:" in result.output and "finished at step 158" in result.output


def test_one_epoch_of_real_mnist():
    solo("experiment=mnist", f"data.root={real_data('mnist')}", "train.epochs=1", "run.dir=a").ok()
    assert summary("a")["test"]["count"] == 10_000 and summary("a")["test"]["accuracy"] > 0.92

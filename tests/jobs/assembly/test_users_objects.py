"""Users' objects are taken as they are meant, and left as they were."""

import argparse
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import planted
import pytest
import safetensors.torch
import torch
from harness import CUSTOM, assert_same_weights, checkpoint, failure, metrics, solo, summary, torchrun
from torch.nn import functional

from trainer.checkpoint.weights import load_weights, read_weights
from trainer.config.targets import build


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain") / "run"
    solo(*CUSTOM, f"run.dir={folder}").ok()
    return folder


@pytest.mark.parametrize(
    "overrides",
    [
        "model._target_=theirs.Sliced",
        "data.train._target_=theirs.OnlyBatches",
        "data.train._target_=theirs.Fetched",
        "data.collate._target_=theirs.collator",
        "model._target_=theirs.Masked data.train._target_=theirs.MaskedPoints",
        "task=custom task._target_=theirs.with_means",
    ],
)
def test_the_same_job_written_another_way_gives_the_same_weights(plain, overrides):
    solo(*CUSTOM, *overrides.split(), "run.dir=a").ok()
    assert_same_weights(plain, "a", 1e-6)


def test_targets_have_hydras_meaning():
    assert build("model", {"_target_": "theirs.wide_net"}).hidden.out_features == 5
    inner = {"_target_": "planted.Net", "width": 5}
    assert (
        build("model", {"_target_": "theirs.net_from_config", "_recursive_": False, "inner": inner}).out.in_features
        == 5
    )
    for name in ("make_collate", "Collator", "collator", "default_collate"):
        assert build("data.collate", {"_target_": f"theirs.{name}"})([1, 2]).tolist() == [1, 2]


def test_the_layout_trial_touches_neither_the_task_nor_the_dataset():
    with zipfile.ZipFile("samples.zip", "w") as archive:
        for index in range(40):
            np.save(content := io.BytesIO(), np.full((1, 8, 8), index % 2, np.float32))
            archive.writestr(str(index), content.getvalue())
    data = ("data=custom", "data.train._target_=theirs.Archive", "data.val._target_=theirs.Archive", "data.workers=2")
    parts = ("model=custom", "model._target_=theirs.convolution", "task=custom", "task._target_=theirs.Counting")
    solo(*data, *parts, "train.epochs=1", "run.dir=a").ok()
    assert summary("a")["val"]["seen"] == 40


def test_a_frozen_norm_stays_frozen_and_a_model_in_eval_mode_trains():
    solo(*CUSTOM, "--multirun", "model._target_=theirs.frozen_norm,theirs.from_a_hub", "run.dir=s").ok()
    mixed, hub = (checkpoint(f"s/model._target_=theirs.{name}")["model"] for name in ("frozen_norm", "from_a_hub"))
    assert [int(mixed[f"{name}.num_batches_tracked"]) for name in ("0", "1.norm")] == [0, 10]
    assert hub["norm.num_batches_tracked"] == 10


def test_a_collate_function_hides_nothing_of_its_dataset(plain):
    noisy = ("data.train._target_=theirs.Noisy", "+data.train.noise=9", "data.collate._target_=theirs.make_collate")
    solo(f"run.dir={plain}", "command=evaluate", "evaluate.split=train", "weights=last", *noisy, "output=out.json").ok()
    model, (inputs, labels) = planted.Net(), planted.points(70, 0)
    model.load_state_dict(checkpoint(plain)["model"])
    expected = functional.cross_entropy(model(inputs), labels).item()
    assert json.loads(Path("out.json").read_text())["train"]["loss"] == pytest.approx(expected, rel=1e-5)


def test_extra_state_resumes_or_is_refused_before_the_first_step():
    solo(*CUSTOM, "model._target_=theirs.Thresholded", "run.dir=a").ok()
    assert "continuing from step 10" in solo("run.dir=a", "train.epochs=3").ok().output
    solo(*CUSTOM, "model._target_=theirs.Thresholded", "+model.loadable=false", "run.dir=b").refused("_extra_state")
    assert not Path("b").exists()


def test_a_reentrant_checkpoint_gets_its_advice():
    assert torchrun(2, *CUSTOM, "model._target_=theirs.Recomputed", "+model.norm=true", "run.dir=a").code
    assert "use_reentrant=False" in failure("a")["advice"]


@pytest.mark.parametrize("kind", ["arguments", "prefix", "shards"])
def test_weights_as_other_tools_save_them(kind, caplog):
    model, path = planted.Net(), Path("weights")
    state = {name: torch.full_like(value, 0.25) for name, value in model.state_dict().items()}
    if kind == "shards":
        path.mkdir()
        for name in state:
            safetensors.torch.save_file({name: state[name]}, path / f"{name}.safetensors")
        index = {"weight_map": {name: f"{name}.safetensors" for name in state}}
        (path / "model.safetensors.index.json").write_text(json.dumps(index))
    elif kind == "prefix":
        torch.save({"state_dict": {f"net.{name}": value for name, value in state.items()}}, path)
    else:
        torch.save({"model": state, "args": argparse.Namespace(lr=0.1, root=Path("a"))}, path)
    with caplog.at_level("INFO"):
        load_weights(model, read_weights(str(path), None), whole=True)
    torch.testing.assert_close(dict(model.state_dict()), state)
    assert ("prefix net." in caplog.text) == (kind == "prefix")


def test_an_object_beside_the_weights_is_never_built():
    class Payload:
        def __reduce__(self):
            return open, ("ran", "w")

    torch.save({"model": planted.Net().state_dict(), "extra": Payload()}, "weights.pt")
    assert "out.bias" in read_weights("weights.pt", None).state and not Path("ran").exists()


def test_training_metrics_are_logged_as_means_over_all_ranks_and_across_a_stop():
    settings = (*CUSTOM, "task=custom", "task._target_=theirs.with_means", "optimizer.lr=0", "train.micro_batch_size=3")
    settings += ("train.batch_size=5", "train.epochs=2", "log.every_steps=1000", "checkpoint.every_steps=3")
    torchrun(3, *settings, "checkpoint.keep=99", "run.dir=a").ok()
    unbroken, (inputs, labels) = metrics("a"), planted.points(70, 0)
    steps = [0, *(row["step"] for row in unbroken)]
    right = sum(
        row["train/accuracy"] * 5 * (row["step"] - before) for row, before in zip(unbroken, steps, strict=False)
    )
    assert right == pytest.approx(2 * (planted.Net()(inputs).argmax(1) == labels).sum().item())
    for path in set(Path("a/checkpoints").iterdir()) - {Path("a/checkpoints/step-18.pt")}:
        path.unlink()
    solo("run.dir=a").ok()
    assert [row["train/accuracy"] for row in metrics("a")] == pytest.approx([row["train/accuracy"] for row in unbroken])


def test_a_mean_in_place_of_a_sum_is_refused():
    result = solo(*CUSTOM, "task=custom", "task._target_=theirs.with_means", "+task.wrapped=false")
    result.refused("is a mean", "Outcome.of_mean")


def test_the_defaults_in_force_are_named():
    output = solo(*CUSTOM[:4], "train.max_steps=1").ok().output
    assert "optimizer=adamw optimizer.lr=0.01 schedule=onecycle (a default" in output


@pytest.mark.parametrize("form", ["dict", "tuple"])
def test_models_with_several_inputs_are_exported(form):
    data = ("data.train._target_=theirs.MaskedPoints", f"+data.train.form={form}")
    solo(*CUSTOM, "model._target_=theirs.Masked", *data, "train.max_steps=1", "run.dir=a").ok()
    for extension in ("pt2", "onnx") if form == "dict" else ("pt2",):
        solo("run.dir=a", "command=export", f"output=model.{extension}").ok()
    model, (inputs, mask) = planted.Net(), torch.rand(2, 3, planted.FEATURES)
    model.load_state_dict(checkpoint("a")["model"])
    torch.testing.assert_close(torch.export.load("model.pt2").module()(inputs, mask), model(inputs * mask))

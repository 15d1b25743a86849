"""command=find_lr."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import CUSTOM
from inprocess import here
from PIL import Image
from planted import Net, Points
from small_fits import assert_same, fit


def test_the_losses_are_those_of_a_plain_loop_with_rising_rates():
    model, points = Net(), Points(16)
    words = ("command=find_lr", "train.batch_size=16", "find_lr.steps=30", "find_lr.lowest=1e-3", "find_lr.highest=1")
    found = fit(model, *words, "optimizer.momentum=0", "optimizer.weight_decay=0", train=points).summary
    assert_same(model, Net())
    expected = []
    for rate in np.geomspace(1e-3, 1, 30):
        loss = torch.nn.functional.cross_entropy(model(points.inputs), points.labels)
        model.zero_grad()
        loss.backward()
        torch.optim.SGD(model.parameters(), rate).step()
        expected.append(loss.item())
    assert found["losses"] == pytest.approx(expected, rel=1e-4) and "still falling" in found["remark"]


def test_the_suggested_rate_trains_better_than_one_far_above_or_below_it():
    job = (*CUSTOM, "+data.train.size=600", "train.batch_size=64")
    here(*job, "command=find_lr", "find_lr.highest=1000")
    assert {path.name for path in Path().glob("[!.]*")} == {"find_lr.json", "find_lr.png"}
    assert Image.open("find_lr.png").width > 500
    suggested = json.loads(Path("find_lr.json").read_text())["suggestion"]

    def loss_at(rate):
        run = fit(Net(), f"optimizer.lr={rate}", "train.batch_size=64", train=Points(600), val=Points(99, 1), run=rate)
        return run.summary["val"]["loss"]

    assert loss_at(suggested) < min(loss_at(suggested / 100), loss_at(suggested * 100)) / 2


def test_no_rate_is_suggested_if_the_loss_does_not_fall():
    here(*CUSTOM, "command=find_lr", "find_lr.highest=1e-6", "output=mine.json")
    assert json.loads(Path("mine.json").read_text())["suggestion"] is None and not list(Path().glob("*.png"))


def test_ranks_that_fit_starts_leave_the_usual_files_and_name_them(capfd):
    found = fit(
        Net(), "command=find_lr", "find_lr.steps=20", "distributed.probe_timeout=0", train=Points(), ranks=2
    ).summary
    assert json.loads(Path("find_lr.json").read_text()) == found and Path("find_lr.png").exists()
    printed = "".join(capfd.readouterr())
    assert found["remark"] in printed and "see find_lr.png and find_lr.json" in printed

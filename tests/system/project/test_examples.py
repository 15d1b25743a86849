"""The scripts in examples/, shortened, one after another on two ranks."""

import json
import re
from pathlib import Path

from generated import photos
from harness import ROOT, metrics, solo, summary, torchrun

SHORT = ["train.steps_per_epoch=10", "train.epochs=2"]
RUNNER = f"""
import runpy, sys
sys.path.insert(0, {str(ROOT / "examples")!r})
for name in ("gan", "diffusion", "simclr", "distillation", "k_fold", "tuning", "detection"):
    short = ["train.epochs=2"] if name == "detection" else [*{SHORT}, "run.dir=runs/" + name]
    sys.argv = [name, *short, "devices=cpu"]
    runpy.run_module(name)
"""


def test_every_example_runs():
    Path("runner.py").write_text(RUNNER)
    output = torchrun(2, module="runner").ok().output
    assert float(re.search(r"accuracy: (\S+) ±", output)[1]) > 0.4  # of the folds, where chance gives 0.1
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} - {"digits"} <= set(RUNNER.split('"'))
    for name in ("gan", "diffusion"):
        (events,) = Path("runs", name, "tensorboard").glob("events.*")
        assert b"samples" in events.read_bytes() and b"\x89PNG" in events.read_bytes()
    assert {"train/d/loss", "train/g/loss"} <= metrics("runs/gan")[0].keys()
    for name in ("diffusion", "simclr", "student", "boxes"):
        losses = [row["train/loss"] for row in metrics(f"runs/{name}") if "train/loss" in row]
        assert losses[-1] < losses[0]
    assert summary("runs/fold-2")["status"] == "finished"
    trials = [summary(folder) for folder in Path("runs").glob("trial-*")]
    assert len(trials) == 6 and all(trial["status"] == "finished" for trial in trials)
    ended_early = sum(trial["epoch"] < 2 for trial in trials)
    assert 0 < ended_early <= int(re.search(r"(\d) trials were pruned", output)[1])
    photos("photos", splits=[("new", 1)])
    solo("run.dir=runs/boxes", "command=predict", "input=photos", "output=boxes.jsonl").ok()
    rows = list(map(json.loads, Path("boxes.jsonl").read_text().splitlines()))
    assert len(rows) == 3 and all(len(row["boxes"]) == len(row["scores"]) for row in rows)
    val = summary("runs/boxes")["val"]
    assert val["count"] == 5 and 0 <= val["map"] <= val["map_50"] <= 1 and "loss" not in val

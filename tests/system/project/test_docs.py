"""The docs' examples, run as they are written."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import chat_models
import generated
import hub_models
import pytest
import timm
import torch
from harness import ROOT, checkpoint, run, summary
from inprocess import here


def blocks(page, language, heading=None):
    """The page's code in one language, or only that under one heading."""
    text = (ROOT / "docs" / page).read_text()
    if heading:
        text = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    found = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    assert found
    return found


def shell(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # Without --standalone, torch 2.11 takes one fixed port, which the test beside this one may hold.
    return run(["sh", "-c", command], env={"PATH": path, "PET_STANDALONE": 1}).ok()


def test_own_code():
    Path("my.py").write_text(*blocks("own-code.md", "python", "From the command line"))
    shell(*blocks("own-code.md", "sh", "From the command line"))
    assert summary("runs/rings")["val"]["accuracy"] > 0.95


def test_the_tutorial():
    generated.photos(".", [("photos", 10), ("new", 2)])
    train, *rest = blocks("tutorials.md", "sh", "Classify photos")
    shell(f"{train.strip()} data.size=32 train.epochs=1 model.pretrained=false")
    for command in rest:
        shell(command)
    assert Path("runs/photos/evaluation-report/val-confusion.png").exists()
    assert len(Path("labels.csv").read_text().splitlines()) == 1 + 6
    model = timm.create_model("resnet18", num_classes=3).eval()
    model.load_state_dict(checkpoint("runs/photos", "best.pt")["model"])
    scores = model(torch.zeros(1, 3, 32, 32))[0]
    (example,) = blocks("tutorials.md", "python", "Classify photos")
    shown = "print(*model(torch.zeros(1, 3, 32, 32))[0].tolist())"
    *_, label, exported = run([sys.executable, "-c", example + shown]).ok().output.splitlines()
    assert label == sorted(generated.COLOURS)[scores.argmax()]
    assert [float(score) for score in exported.split()] == pytest.approx(scores.tolist(), rel=1e-3, abs=1e-4)


def test_from_a_csv_to_a_deployed_classifier():
    hub_models.bert(), hub_models.write_csv("tickets.csv", hub_models.rows(150), header=("text", "category"))
    hub_models.write_csv("new.csv", [("My card has not come",)], header=("text",))
    # In this process, as each start would import transformers.
    for command in blocks("tutorials.md", "sh", "Classify texts"):
        words = command.replace("\\\n", "").partition("-m trainer")[2].split()
        here(*(re.sub("sentence-transformers/.*", "bert", word) for word in words))
    assert Path("runs/tickets/evaluation-report/val-mistakes.csv").exists()
    (example,), printed = blocks("tutorials.md", "python", "Classify texts"), []
    exec(example, {"print": printed.append})
    assert printed == [row["class"] for row in hub_models.read_csv("labelled.csv")]


def test_the_readmes_python_example():
    (example,) = blocks("../README.md", "python")
    assert len(example.splitlines()) <= 10
    run([sys.executable, "-c", example]).ok()
    (folder,) = Path("runs").iterdir()
    assert summary(folder)["world_size"] == 2 and summary(folder)["val"]["accuracy"] > 0.8


def test_from_chats_to_an_exported_model():
    chat_models.saved()
    chat_models.write("chats.jsonl", chat_models.chats(30)), chat_models.write("liked.jsonl", chat_models.pairs(8))
    Path("questions.txt").write_text("Where is my card?\n")
    for line in "".join(blocks("tutorials.md", "sh", "Fine-tune a chat model")).replace("\\\n", "").splitlines():
        words = shlex.split(line.partition("-m trainer")[2])
        here(*(re.sub("HuggingFaceTB/.*", "base", word) for word in words), "predict.tokens=3")
    (example,), printed = blocks("tutorials.md", "python", "Fine-tune a chat model"), []
    exec(example.replace("200", "3"), {"print": printed.append})
    assert printed[0].strip() == json.loads(Path("answers.jsonl").read_text())["output"]

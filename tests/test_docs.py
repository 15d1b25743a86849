"""The docs' examples, run as they are written."""

import os
import re
import sys
from pathlib import Path

import generated
from harness import ROOT, run, summary


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def shell(command):
    return run(
        ["sh", "-c", command], env={"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    ).ok()


def test_own_code():
    Path("my.py").write_text(*blocks("own-code.md", "python"))
    shell(*blocks("own-code.md", "sh"))
    assert summary("runs/rings")["val"]["accuracy"] > 0.95


def test_the_tutorial():
    generated.photos(".", [("photos", 10), ("new", 2)])
    train, *rest = blocks("tutorial.md", "sh")
    shell(f"{train.strip()} data.size=32 train.epochs=1 model.pretrained=false")
    for command in rest:
        shell(command)
    assert Path("runs/photos/evaluation-report/val-confusion.png").exists()
    assert len(Path("labels.csv").read_text().splitlines()) == 1 + 6
    assert run([sys.executable, "-c", *blocks("tutorial.md", "python")]).ok().output.split()[-1] in generated.COLOURS

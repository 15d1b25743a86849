"""What a folder and its mirror may do to each other. A file:// URL is enough for that."""

from pathlib import Path

import pytest
from harness import contents, metrics
from small_fits import fit, net

from trainer.errors import UserError

MIRROR = "run.mirror=file://./mirror"


def on_another_machine(*words):
    Path("a").rename("unseen")
    fit(net(), MIRROR, *words, run="b")
    Path("unseen").rename("a")


@pytest.mark.parametrize(("folders", "mirrors"), [(2, 3), (4, 3)])
def test_work_that_only_one_side_has_is_not_overwritten(folders, mirrors):
    fit(net(), MIRROR, "train.epochs=1")
    on_another_machine(f"train.epochs={mirrors}")
    fit(net(), "run.mirror=null", f"train.epochs={folders}", "optimizer.lr=0.5")
    before = contents("a/checkpoints"), contents("mirror")
    with pytest.raises(UserError, match=f"since step 4, .* to steps {4 * folders} and {4 * mirrors}"):
        fit(net(), MIRROR, "train.epochs=5")
    assert (contents("a/checkpoints"), contents("mirror")) == before


def test_a_folder_that_is_behind_takes_the_mirrors_steps():
    fit(net(), MIRROR, "train.epochs=1")
    with pytest.raises(UserError, match="Give each run a mirror of its own"):
        fit(net(), MIRROR, "train.epochs=1", run="b")
    on_another_machine("train.epochs=2", "optimizer.lr=0.5")
    fit(net(), MIRROR, "train.epochs=3")
    assert metrics("a")[: len(metrics("b"))] == metrics("b") and metrics("a")[-1]["step"] == 12


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3:/bucket/a", "must be a URL"),
        ("bucket/a", "must be a URL"),
        ("memory://a", "can be written to"),
        ("s4://bucket/a", "fsspec knows"),
        ("file://./a/inside", "apart from run.dir"),
        ("s3://KEY:made-up/secret@bucket/a", "has a password in its URL"),
    ],
)
def test_a_place_that_is_no_mirror_is_refused(url, words):
    with pytest.raises(UserError, match=words) as refusal:
        fit(net(), f"run.mirror='{url}'")
    assert "made-up" not in str(refusal.value) and not Path("a/checkpoints").exists()

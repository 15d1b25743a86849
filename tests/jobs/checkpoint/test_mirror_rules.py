"""What a folder and its mirror may do to each other. A file:// URL is enough for that."""

from pathlib import Path

import pytest
from harness import contents, metrics
from small_fits import fit, net

from trainer.errors import UserError
from trainer.mirror import lease
from trainer.storage.remote import Remote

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


def test_a_job_on_another_machine_is_refused_until_the_holder_falls_silent_and_then_has_it_alone(monkeypatch):
    url = MIRROR.partition("=")[2]
    holder, other = (lease.Lease(Remote("run.mirror", url, lambda: None), url) for _ in range(2))
    holder.take("run", 0)
    monkeypatch.setattr(lease, "_machine", lambda: "another")
    monkeypatch.setattr(lease, "_SILENT_SECONDS", 0.5)
    with pytest.raises(UserError, match="in use by another job"):
        other.wait_until_free(other.read(), tick=holder.renew)
    other.wait_until_free(other.read(), tick=lambda: None)
    other.take("run", 0)
    with pytest.raises(UserError, match="in use by another job"):
        holder.renew(step=9)
    assert (other.read()["job"], other.read()["step"]) == (other.job, 0)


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

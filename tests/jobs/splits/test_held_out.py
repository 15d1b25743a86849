"""What a run holds out stays held out, and scores are judged only against their like."""

import json
import shutil
from pathlib import Path

import generated
import numpy as np
import planted
import pytest
import torch
from harness import CUSTOM, TESTS, assert_same_weights, checkpoint, metrics, solo, summary, torchrun
from inprocess import here
from PIL import Image

from trainer.data.custom import Datasets
from trainer.data.image_folder import ImageFolder
from trainer.data.text import Text
from trainer.errors import UserError
from trainer.protocols import DataInfo

PHOTOS = ("data=image_folder", "data.root=photos", "data.size=16", "data.workers=0", "train.batch_size=8")


def noise(folder, seed, count=20):
    random = np.random.RandomState(seed)
    for name in ("a", "b"):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.fromarray(random.randint(256, size=(20, 20, 3), dtype=np.uint8)).save(
                f"{folder}/{name}/{seed}-{number:02}.png"
            )


def opened(root="photos", record=None, purpose=None):
    source = ImageFolder(str(Path(root).absolute()), size=16)
    if record:
        source.recall(record, purpose)
    info = source.describe({})
    splits = (source.open(name, info) for name in ("train", "val"))
    return source, *([Path(split.sample_name(index)).read_bytes() for index in range(len(split))] for split in splits)


def evaluated(*overrides):
    solo("run.dir=a", "command=evaluate", "output=out.json", *overrides).ok()
    return json.loads(Path("out.json").read_text())["val"]


def test_the_split_follows_the_content_through_any_renaming_and_growth():
    noise("photos", 0)
    source, train, val = opened()
    record, paths = source.remember(), sorted(Path("photos/a").iterdir())
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents[::-1], strict=True):  # as renumbering does
        path.write_bytes(content)
    Path("photos/b/0-00.png").rename("photos/b/z.png")
    assert opened(record=record, purpose="continue")[1:] == (train, val) and opened()[2] != val
    noise("photos", 1, 5)
    assert set(opened(record=record, purpose="evaluate")[2]) == set(val)
    _, grown_train, grown_val = opened(record=record, purpose="start")
    assert set(train) < set(grown_train) and set(val) < set(grown_val) and len(grown_val) == 10


def test_resuming_and_evaluating_never_score_what_was_trained_on():
    noise("photos", 0)
    solo(*PHOTOS, "schedule=constant", "train.epochs=2", "run.dir=unbroken").ok()
    solo(*PHOTOS, "schedule=constant", "train.epochs=1", "run.dir=a").ok()
    for name in "ab":
        Path(f"photos/{name}/0-00.png").rename(f"photos/{name}/z.png")
    solo("run.dir=a", "train.epochs=2").ok()
    assert_same_weights("unbroken", "a")
    noise("photos", 1, 1)
    assert evaluated("weights=last") == pytest.approx(summary("unbroken")["val"])
    noise("other", 2)
    assert evaluated("data.root=other")["count"] == 40
    for path in sorted(Path("photos/a").iterdir())[:10]:
        shutil.copy(path, "other/a")
    held_out = opened(record=checkpoint("a")["data"], purpose="evaluate")[2]
    copied = sum(path.read_bytes() in held_out for path in Path("other/a").iterdir())
    assert evaluated("data.root=other")["count"] == 40 + copied


def test_a_stored_run_continues_on_its_split_its_micro_batches_and_its_augmentation():
    """Stored by the first release, with 12 samples a step in micro-batches of 4 on 2 ranks."""
    stored = TESTS / "stored/format-1-photos"
    shutil.copytree(stored / "run", "a")
    torchrun(2, "run.dir=a", f"data.root={stored}/photos", "train.max_steps=null").ok()
    torch.testing.assert_close(checkpoint("a")["model"], torch.load(stored / "finished.pt"), rtol=0, atol=1e-5)


def test_a_text_is_known_by_its_content():
    text = (generated.text("text") / "train.txt").read_text()
    Path("book.txt").write_text(text)
    solo("experiment=ptb", "data.root=book.txt", "train.batch_size=2", "train.max_steps=1", "run.dir=a").ok()
    Path("other.txt").write_text(text.replace("cat", "dog"))
    assert evaluated("data.root=other.txt")["count"] == 750
    Path("book.txt").write_text("".join(text.splitlines(True)[:100]))
    solo("run.dir=a", "command=evaluate").refused("book.txt", "may have been trained on")


def test_other_validation_data_starts_a_new_record():
    solo(*CUSTOM, "train.monitor=loss", "train.patience=1", "run.dir=a").ok()
    assert "has changed" not in solo("run.dir=a", "train.epochs=3", "train.eval_batch_size=7").ok().output
    output = solo("run.dir=a", "train.epochs=5", "+data.val.noise=3").ok().output
    assert output.count("validation data has changed") == 1
    losses = {row["step"]: row["val/loss"] for row in metrics("a") if "val/loss" in row}
    assert losses[20] > losses[15] and summary("a")["step"] == 25
    assert summary("a")["best"]["value"] == min(losses[20], losses[25])
    assert checkpoint("a", "best-step-15.pt")["step"] == 15


def test_classes_in_another_order_and_overlapping_splits_are_refused():
    named = ("data.train._target_=theirs.named", "+data.train.order=abc", "data.val._target_=theirs.named")
    solo(*CUSTOM[:3], *named, "+data.val.order=bac").refused("label 0 means b")
    parts = [
        f"{sign}data.{name}.{key}"
        for name in ("train", "val")
        for sign, key in (("", "_target_=theirs.drawn_part"), ("+", f"split={name}"))
    ]
    solo(*CUSTOM[:3], *parts).refused("are in data.train too", "data.val_fraction")


def test_val_fraction_divides_a_users_dataset():
    source = Datasets(planted.tensors(50), val_fraction=0.2)
    train, val = ([float(x[0]) for x, _ in source.open(name, source.describe({}))] for name in ("train", "val"))
    assert len(val) == 10 and sorted(train + val) == sorted(planted.points(50, 0)[0][:, 0].tolist())
    with pytest.raises(UserError, match="trained on"):
        Datasets(planted.tensors(51), val_fraction=0.2).recall(source.remember(), "evaluate")


def test_a_class_called_train_is_not_taken_for_a_split():
    generated.photos("photos", [("train", 2)], {"steam": (0, 0, 0), "diesel": (9, 9, 9)})
    generated.photos(".", [("photos", 2)], {"bus": (0, 0, 0), "car": (9, 9, 9)})
    with pytest.raises(UserError, match=r"bus, car.*data\.layout=classes"):
        ImageFolder("photos")
    assert ImageFolder("photos", layout="classes").describe({}).classes == ["bus", "car", "train"]


def test_the_monitors_direction_and_the_best_under_another_monitor():
    task = ("task=custom", "task._target_=theirs.word_errors", "optimizer.lr=0.3", "train.epochs=3")
    solo(*CUSTOM, *task, "train.monitor=wer", "run.dir=a").ok()
    rows = [row for row in metrics("a") if "val/loss" in row]
    assert summary("a")["best"]["value"] == min(row["val/wer"] for row in rows) < rows[0]["val/wer"]
    former = summary("a")["best"]["step"]
    solo("run.dir=a", "train.monitor=loss", "train.monitor_mode=max", "train.epochs=4").ok()
    assert checkpoint("a", "best.pt")["step"] == max(rows, key=lambda row: row["val/loss"])["step"] == 5
    assert checkpoint("a", f"best-step-{former}.pt")["step"] == former


def test_the_best_weights_are_those_that_were_scored():
    solo(*CUSTOM, "train.ema_decay=0.9", "train.monitor=val_averaged/loss", "run.dir=a").ok()
    assert evaluated()["loss"] == pytest.approx(summary("a")["best"]["value"], rel=1e-6)


def test_copies_of_a_sample_stay_on_one_side():
    import numpy as np

    from trainer.splits.holdout import ContentHoldout, Items

    random = np.random.RandomState(0)
    contents = random.permutation(np.repeat(np.arange(200), random.randint(1, 5, 200)))
    labels = random.randint(2, size=len(contents))  # so copies may differ in their label
    items = Items("data", ["a", "b"], labels, np.stack([contents, np.arange(len(contents))], 1))
    train, val, _ = ContentHoldout(0.2, 0, True, lambda: items).division
    assert sorted([*train, *val]) == list(range(len(contents))) and not set(contents[train]) & set(contents[val])
    assert len(val) == pytest.approx(0.2 * len(contents), abs=2)


def continuing_text(first, second):
    """Open the text `second` as a run does that starts from the weights of a run on `first`, in the same file."""
    Path("book.txt").write_text(first)
    record = Text("book.txt", batch_size=2).remember()
    Path("book.txt").write_text(second)
    Text("book.txt", batch_size=2).recall(record, "start")


def test_a_next_run_may_add_to_the_end_of_a_text_and_make_no_other_change():
    lines = [f"this is word {number}\n" for number in np.random.RandomState(0).randint(20, size=200)]
    continuing_text("".join(lines[:150]), "".join(lines))
    for changed in (lines[:100], lines[150:] + lines[:150], lines[:100] + lines[150:] + lines[100:150]):
        with pytest.raises(UserError, match=r"book\.txt .* may have been trained on"):
            continuing_text("".join(lines[:150]), "".join(changed))


def test_a_next_run_divides_a_dataset_of_another_length_only_if_it_is_said_to_be_other_data():
    record = Datasets(planted.tensors(50), val_fraction=0.2).remember()
    with pytest.raises(UserError, match=r"trained on.*data\.allow_overlap=true"):
        Datasets(planted.tensors(60), val_fraction=0.2).recall(record, "start")
    Datasets(planted.tensors(60), val_fraction=0.2, allow_overlap=True).recall(record, "start")


class OwnSource:
    """It holds out `held` of its 40 points, unless a run has held out another number."""

    held = 7

    def describe(self, preferred):
        return DataInfo()

    def open(self, split, info):
        points = list(planted.Points(40))
        return {"train": points[self.held :], "val": points[: self.held]}.get(split)

    def remember(self):
        return {"held": self.held}

    def recall(self, record, purpose):
        self.held = record["held"]


def test_a_source_of_ones_own_gets_back_what_it_had_held_out(monkeypatch):
    Path("configs/data").mkdir(parents=True)
    Path("configs/data/own.yaml").write_text(f"_target_: {__name__}.OwnSource\n")
    here("--config-dir=configs", "data=own", "model=custom", "model._target_=planted.Net", "run.dir=a")
    monkeypatch.setattr(OwnSource, "held", 20)
    here("run.dir=a", "command=evaluate", "output=scores.json")
    assert json.loads(Path("scores.json").read_text())["val"]["count"] == 7

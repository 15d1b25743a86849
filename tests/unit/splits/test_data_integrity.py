"""No row of a table is lost, confused or leaked, and a run knows its data again."""

import os
import shutil
import time
from pathlib import Path
from unittest import mock

import datasets
import generated
import hub_models
import numpy as np
import pytest
import torch
import transformers
from hub_models import write_csv
from PIL import Image
from test_tables import content, json_lines, parquet, saved, table, targets
from torch.utils.data import Subset, TensorDataset

from trainer.assembly.privacy import keep_as_private
from trainer.data.image_folder import ImageFolder
from trainer.errors import UserError
from trainer.loader.fingerprint import differs, fingerprint
from trainer.protocols import DataInfo
from trainer.storage.arrays import cached_arrays
from trainer.storage.downloads import download
from trainer.tasks.causal_lm import CausalLM


def opened(source, split="train"):
    info = source.describe({})
    info.tokenizer = hub_models.tokenizer()
    return source.open(split, info)


def numbered(numbers):
    return [(f"cat {number}", "ab"[number % 2]) for number in numbers]


def test_only_a_small_share_may_be_skipped():
    rows = numbered(range(95))
    assert len(opened(table(write_csv("t.csv", rows + [("dog", "")] * 5)))) == 95
    with pytest.raises(UserError, match=r"6 of 101 samples .* row 96: its label is empty"):
        opened(table(write_csv("t.csv", rows + [("dog", "")] * 6)))
    assert len(opened(table("t.csv", max_skipped=0.1))) == 95
    with pytest.raises(UserError, match="1 of 96 samples"):
        opened(table(write_csv("t.csv", [*rows, ("dog", "")]), max_skipped=0))


def test_a_row_with_no_label_is_a_negative_of_all():
    texts = ["a", "b", "c"]
    files = [
        write_csv("t.csv", zip(texts, ["x;y", " ", "y"], strict=True)),
        json_lines("t.jsonl", [{"text": t, "label": n} for t, n in zip(texts, ["x;y", None, "y"], strict=True)]),
        parquet("t.parquet", text=texts, label=[["x", "y"], [], ["y"]]),
    ]
    for file in files:
        assert targets(table(file, target_kind="labels")) == (["x", "y"], [[1, 1], [0, 0], [0, 1]])
    assert targets(table("t.csv", target_kind="labels", skip_unlabelled=True))[1] == [[1, 1], [0, 1]]


def test_one_and_one_point_zero_are_one_class():
    source = table(write_csv("t.csv", zip("abcd", ["1", "1.0", "0.0", "10"], strict=True)))
    assert source.describe({}).classes == ["0", "1", "10"]
    assert [sample["labels"] for sample in opened(source)] == [1, 1, 0, 2]
    assert len(table("t.csv", verbatim=True).describe({}).classes) == 4


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([("a", "Yes"), ("b", "yes"), ("c", "no")], "differ only in letter case"),
        ([("a", "yes."), ("b", "yes"), ("c", "no")], "or a period"),
        ([(f"cat {n}", n / 7) for n in range(30)], "task=regression"),
        ([('[{"role": "user"}]', label) for label in "xy"], "lists of chat messages"),
    ],
)
def test_what_looks_like_a_mistake_is_refused_unless_it_is_meant(rows, cause):
    with pytest.raises(UserError, match=cause):
        opened(table(write_csv("t.csv", rows)))
    assert len(opened(table("t.csv", verbatim=True))) == len(rows)


def test_text_in_bytes_is_read_and_rows_above_the_header_are_refused():
    assert content(table(parquet("t.parquet", text=["café".encode()], label=[b"a"]))) == [("café", "a")]
    with pytest.raises(UserError, match="rows above its header"):
        content(table(saved("t.csv", "apple,x\ntext,label\nyam,x\n")))


def test_rows_that_were_trained_on_are_not_scored_by_mistake():
    write_csv("t.csv", numbered(range(40)))
    write_csv("v.csv", numbered(range(30, 50)))
    source = table("t.csv", val="v.csv")
    with pytest.raises(UserError, match=r"10 samples of data\.val are in data\.train too, out of 20"):
        opened(source, "val")
    assert len(opened(table("t.csv", val="v.csv", allow_overlap=True), "val")) == 20
    assert len(opened(table("t.csv", val="t.csv"), "val")) == 40
    later = table(None, train=None, val="v.csv")
    later.recall(source.remember(), "evaluate")
    with pytest.raises(UserError, match="10 samples of"):
        opened(later, "val")


def test_a_new_run_holds_out_nothing_that_its_weights_have_seen():
    first = table(write_csv("t.csv", numbered(range(40))))
    opened(first)
    grown = table(write_csv("u.csv", numbered(range(60))), val_fraction=0.2)
    grown.recall(first.remember(), "start")
    held_out = opened(grown, "val").selection.rows
    assert len(held_out) == 4 and held_out.min() >= 40
    same = table("t.csv", val_fraction=0.2)
    same.recall(first.remember(), "start")
    with pytest.raises(UserError, match="nothing is left to validate on"):
        opened(same)


def test_each_row_of_text_is_a_sequence_of_its_own():
    texts = ["cat dog", "cat " * 9, "dog"]
    own = hub_models.tokenizer()
    source = table(write_csv("t.csv", zip(texts), ("text",)), target=None, target_kind="text", max_length=6)
    samples = opened(source)
    scored = [[] for _ in texts]
    for index, sample in enumerate(samples):
        row = int(samples.sample_name(index).split("row ")[1][0]) - 1
        assert len(sample["input_ids"]) == samples.sample_lengths[index] <= 6
        scored[row] += [label for label in sample["labels"].tolist() if label >= 0]
    assert scored == [own(text)["input_ids"][1:] for text in texts]


def test_a_tables_fingerprint_is_of_its_content():
    before = fingerprint(opened(table(write_csv("t.csv", numbered(range(50))))))
    moved = json_lines("u.jsonl", [{"text": text, "label": label} for text, label in numbered(range(50))])
    assert not differs(before, fingerprint(opened(table(moved))))
    for other in (numbered([*range(49), 51]), numbered(range(50))[::-1]):
        assert differs(before, fingerprint(opened(table(write_csv("t.csv", other)))))


def test_a_replaced_image_is_no_other_data():
    def now(root):
        source = ImageFolder(str(Path(root).absolute()), size=16)
        return fingerprint(source.open("train", source.describe({})))

    before = now(generated.photos("photos"))
    images = sorted(Path(shutil.copytree("photos", "moved")).glob("train/*/*"))
    Image.new("RGB", (20, 20)).save(images[0])
    assert not differs(before, now("moved"))
    for image in images:
        Image.new("RGB", (20, 20)).save(image)
    assert differs(before, now("moved"))


@pytest.mark.parametrize(
    "make",
    [
        TensorDataset,
        lambda values: Subset(TensorDataset(values), range(10)),
        lambda values: [{"x": row.numpy(), "path": f"/{time.time_ns()}/a.png"} for row in values],
        lambda values: datasets.Dataset.from_dict({"x": values.tolist()}),
    ],
)
def test_a_users_stored_samples_have_a_fingerprint(make):
    values = torch.randn(40, 30, generator=torch.Generator().manual_seed(0))
    before = fingerprint(make(values))
    assert not differs(before, fingerprint(make(values * (1 + 1e-7))))
    assert differs(before, fingerprint(make(values.flip(0))))


def test_no_code_of_the_users_runs_for_a_fingerprint():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            raise AssertionError

    assert fingerprint(Subset(Noisy(torch.ones(3)), [0])) is None


def cached(source, variant=0):
    return cached_arrays("kept", (Path(source), variant), 0, lambda writer: writer.add("a", [variant], np.int64))


def test_the_cache_is_private_and_bounded():
    def files():
        return list(Path("kept").glob("arrays-*.bin"))

    for name in ("a.csv", "b.csv"):
        Path(name).touch()
    in_use = cached("a.csv", 99)
    Path("kept/mine.bin").touch()
    for variant in range(20):
        cached("a.csv", variant)
    assert len(files()) == 8 + 1 and in_use._path.exists() and not any(f.stat().st_mode & 0o077 for f in files())
    del in_use
    Path("a.csv").unlink()
    old = cached("b.csv")._path
    assert files() == [old]
    os.utime(old, (time.time() - 31 * 24 * 3600, time.time()))
    assert [cached("b.csv", 1)._path] == files() and Path("kept/mine.bin").exists()


@pytest.mark.parametrize(("source", "copy"), [(0o600, 0o700), (0o640, 0o750), (0o644, 0o755)])
def test_a_run_is_no_more_readable_than_its_data(source, copy):
    Path(saved("t-1.csv", "text")).chmod(source)
    Path("run").mkdir()
    Path("run").chmod(0o755)
    keep_as_private(Path("run"), [{"news": "t-*.csv"}, None])
    assert Path("run").stat().st_mode & 0o777 == copy


def test_a_download_never_shows_its_password(caplog):
    caplog.set_level("INFO", "trainer")
    with pytest.raises(UserError) as refusal:
        download("file://ann:hunter2@/nowhere/a.gz?key=hunter2", Path("a.gz"), "")
    assert "downloading" in caplog.text and "hunter2" not in caplog.text + str(refusal.value)


def test_rows_that_come_packed_are_refused_where_a_text_would_depend_on_its_place():
    model = torch.nn.Linear(1, 1)
    model.config = transformers.Llama4TextConfig()
    batch = {"input_ids": torch.ones(1, 4).long(), "position_ids": torch.tensor([[0, 1, 0, 1]])}
    task = CausalLM(DataInfo())
    with mock.patch.object(torch.nn.Linear, "forward", lambda self, position_ids: None):
        with pytest.raises(UserError, match="by its place in the row"):
            task.arrange(batch, model)
        model.config = transformers.LlamaConfig()
        assert len(task.arrange(batch, model).targets) == 2

"""Data sets in folders, Arrow files and compressed files give the rows that the datasets package gives."""

import csv
import gzip
import json
from pathlib import Path

import architectures
import chat_models
import data_sets
import datasets
import generated
import hub_models
import pandas
import plain_language
import pytest
import pyzstd
from harness import assert_same_weights, checkpoint, summary
from inprocess import here

import trainer
from trainer.data.chats import Chats
from trainer.data.table import open_table
from trainer.data.tagged_words import TaggedWords
from trainer.errors import UserError
from trainer.formats.cells import Dialect, Notes
from trainer.formats.table import read_rows

CLASSIFIER = ("experiment=text_classifier", "model.name=bert", "data.input=text", "data.target=label", "train.epochs=1")


def table(train, **settings):
    return open_table("class", train=str(Path(train).absolute()), input="text", target="label", **settings)


def rows_of(source, split):
    records = source.records(split)
    labels = [records.label_names[number] for number in records.arrays["labels"]]
    return [(records.texts(row)[0], label) for row, label in enumerate(labels)]


def as_pairs(dataset):
    return [(row["text"], dataset.features["label"].int2str(row["label"])) for row in dataset]


def test_a_folder_gives_the_rows_of_load_dataset_also_after_a_change():
    for seed in (0, 5):
        data_sets.write("set", seed=seed)
        expected = datasets.load_dataset("set", "topics", cache_dir=f"theirs-{seed}")
        expected.save_to_disk("saved")
        for source in (table("set", subset="topics", val_fraction=0.2), table("saved", val_fraction=0.2)):
            assert rows_of(source, "train") == as_pairs(expected["train"])
            assert rows_of(source, "val") == as_pairs(expected["validation"])
            assert source.describe({}).classes == data_sets.CLASSES
    assert len(list(Path(".cache").rglob("splits.json"))) == 1
    (arrow,) = Path("saved/validation").glob("*.arrow")
    for named in ("saved:validation", "saved/validation", arrow):
        assert rows_of(table(named), "train") == as_pairs(expected["validation"])
    assert len(rows_of(table("set", subset="other"), "train")) == 9


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("data.train=set",), "topics.*Name one in data.subset"),
        (("data.train=set", "data.subset=topic"), "topic.*not found.*other"),
        (("data.train=set:trian", "data.subset=topics"), "no split trian. Did you mean train"),
        (("data.train=set:test", "data.subset=topics"), "no usable sample.*its label is empty"),
        (("data.train=set/other/all.parquet", "data.subset=topics"), "data.subset has no effect"),
        (("data.train=set", "data.revision=main"), "data.revision is for a name such as"),
        (("data.train=hf://someone/things",), "Write it as hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_name_gets_one_message(words, message):
    hub_models.bert()
    data_sets.write("set")
    with pytest.raises(UserError, match=message):
        here(*CLASSIFIER, *words, "run.dir=a")


def test_images_in_a_data_set_train_as_those_in_a_folder_do_and_can_be_predicted():
    generated.photos("photos")
    expected = datasets.load_dataset("imagefolder", data_dir="photos", cache_dir="theirs")
    expected.save_to_disk("saved")
    for split, name in (("train", "t"), ("validation", "v")):
        with open(f"{name}.csv", "w", newline="") as file:
            stored = expected[split].cast_column("image", datasets.Image(decode=False))
            names = expected[split].features["label"].names
            csv.writer(file).writerows([("image", "label"), *((r["image"]["path"], names[r["label"]]) for r in stored)])
    job = ("model=convnet", "data=table", "data.input=image", "data.target=label", "data.size=28", "data.workers=0")
    job += ("train.epochs=1", "train.batch_size=8")
    here(*job, "data.train=t.csv", "data.val=v.csv", "data.root=photos", "run.dir=paths")
    for name in ("saved", "photos"):
        here(*job, f"data.train={name}", f"run.dir=of-{name}")
        assert_same_weights(f"of-{name}", "paths")
    rows, same = (trainer.predict("paths", name, overrides=["devices=cpu"]) for name in ("saved:validation", "v.csv"))
    assert [row["top_k"] for row in rows] == [row["top_k"] for row in same]
    assert rows[0]["image"].endswith("0.jpg") and rows[0]["label"] == "blue"


def test_a_file_that_belongs_to_no_split_is_refused():
    hub_models.bert()
    Path("loose").mkdir()
    for seed, name in enumerate(("train", "more")):
        chat_models.write(f"loose/{name}.jsonl", [{"text": x, "label": y} for x, y in hub_models.rows(20, seed)])
    Path("loose/README.md").write_text("Topics")
    with pytest.raises(UserError, match=r"more\.jsonl would be in no split"):
        here(*CLASSIFIER, "data.train=loose", "command=preview")


def test_tags_take_their_names_from_the_features_and_equal_names_stay_apart():
    names = ["O", "I-X", "B-X", "B-Y"]
    rows = [{"x": row["x"], "y": list(map(names.index, row["y"]))} for row in plain_language.tagged(9)]
    tagged = datasets.Dataset.from_list(rows).cast_column("y", datasets.List(datasets.ClassLabel(names=names)))
    tagged.save_to_disk("tags")
    assert TaggedWords(target_kind="tags", train="tags", input="x", target="y").describe({}).classes == names
    birds = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [2, 1, 0]})
    birds.cast_column("label", datasets.ClassLabel(names=["crane", "hen", "CRANE"])).save_to_disk("birds")
    (arrow,) = Path("birds").glob("*.arrow")
    arrow.write_bytes(arrow.read_bytes().replace(b"CRANE", b"crane"))
    assert rows_of(table(arrow), "train") == [("a", "crane (2)"), ("b", "hen"), ("c", "crane (0)")]
    numbers = open_table("number", train=str(arrow), input="text", target="label").records("train").arrays["numbers"]
    assert numbers.tolist() == [2, 1, 0]


def test_chats_with_unlike_messages_come_through_a_data_set_unchanged():
    rows = [{"messages": chat_models.CALLING, "tools": chat_models.TOOLS}, {"messages": chat_models.says("a", "b")}]
    Path("set").mkdir()
    chat_models.write("set/train.jsonl", rows)
    direct, converted = (Chats(target_kind="text", train=name).records("train") for name in ("set/train.jsonl", "set"))
    assert [json.loads(converted.texts(n)[0]) for n in range(2)] == [json.loads(direct.texts(n)[0]) for n in range(2)]


def test_a_file_from_pandas_is_read_and_a_cut_one_refused():
    frame = pandas.DataFrame({"text": ["a", None], "day": pandas.to_datetime(["2020-01-02"] * 2), "n": [1.5, None]})
    frame.to_feather("t.feather")
    wanted = [("data.input", name) for name in frame]
    found = list(read_rows(Path("t.feather"), wanted, Dialect(), Notes()))
    assert found == [(1, "a", "2020-01-02 00:00:00", "1.5"), (2, None, "2020-01-02 00:00:00", None)]
    data_sets.labelled(hub_models.rows(50)).save_to_disk("saved")
    for path in (Path("t.feather"), *Path("saved").glob("*.arrow")):
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(UserError, match="cut short"):
            list(read_rows(path, [], Dialect(), Notes(), whole=True))


@pytest.mark.parametrize(("ending", "compress"), [("gz", gzip.compress), ("zst", pyzstd.compress)])
def test_compressed_files_read_as_plain_ones_and_a_cut_one_is_refused(ending, compress):
    architectures.saved()
    lines = [f"{prompt}{completion}\n" for prompt, completion in architectures.PAIRS * 9]
    rows = [json.dumps({"text": f"{number} {line}"}) + "\n" for number, line in enumerate(lines)]
    job = ("experiment=causal_lm", "model.name=base", "train.precision=fp32", "data.max_length=16")
    for name, parts, more in (("t.txt", lines, ()), ("t.jsonl", rows, ("data.input=text",))):
        Path(name).write_text("".join(parts))
        packed = Path(f"{name}.{ending}")
        packed.write_bytes(compress("".join(parts[:9]).encode()) + compress("".join(parts[9:]).encode()))
        for path in (name, packed):
            here(*job, *more, f"data.train={path}", f"run.dir=run-{path}")
        assert_same_weights(f"run-{name}", f"run-{packed}")
        assert checkpoint(f"run-{name}")["step"] and summary(f"run-{name}")["val"] == summary(f"run-{packed}")["val"]
        packed.write_bytes(packed.read_bytes()[:-9])
        with pytest.raises(UserError, match="cut short"):
            here(*job, *more, f"data.train={packed}", "run.dir=cut")

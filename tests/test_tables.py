"""Tables as people save them, and what is held out of them."""

import gzip
import json
import multiprocessing
from pathlib import Path

import hub_models
import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import pytest
from hub_models import write_csv

from trainer.data.table import Table
from trainer.errors import UserError
from trainer.protocols import DataInfo

ROWS = [("#hi, there", "NA"), ("'tis; café", "007"), ("boys'", "1.0"), ('say "x"\nand y', "null"), ("2020-01-01", "1")]
CLEAN = 'text,label\n"#hi, there",NA\n\'tis; café,007\nboys\',1.0\n"say ""x""\nand y",null\n2020-01-01,1\n'


def table(path, **settings):
    return Table(**{"target_kind": "class", "train": str(path), "input": "text", "target": "label", **settings})


def content(source):
    records = source.records("train")
    labels = records.arrays.ragged("labels")
    return [(*records.texts(row), *(records.label_names[n] for n in labels[row])) for row in range(len(records))]


def saved(name, data):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return name


def parquet(name, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), name)
    return name


def json_lines(name, objects):
    return saved(name, "".join(json.dumps(item) + "\n" for item in objects))


SAME_TABLE = {
    "clean": lambda: saved("t.csv", CLEAN),
    "semicolons and CRLF": lambda: write_csv("t.csv", ROWS, delimiter=";"),
    "tabs": lambda: write_csv("t.TSV", ROWS, delimiter="\t"),
    "bars, all quoted": lambda: write_csv("t.txt", ROWS, delimiter="|", quoting=1),
    "BOM": lambda: saved("t.csv", "\ufeff" + CLEAN),
    "empty rows": lambda: saved("t.csv", "\n" + CLEAN.replace("NA\n", "NA\n\n,\n") + "\n,\n"),
    "title": lambda: saved("t.csv", "Export of May\n\n" + CLEAN),
    "letter case and blanks": lambda: saved(
        "t.csv", CLEAN.replace("text,label", "TEXT, Label ").replace(",NA", ", NA ")
    ),
    "gzip": lambda: saved("t.csv.gz", gzip.compress(CLEAN.encode())),
    "a name like a pattern": lambda: saved("t1.csv", "text,label\nother,rows\n") and saved("t[1].csv", CLEAN),
    "JSON Lines": lambda: json_lines(
        "t.jsonl", [{"text": t, "label": {"1.0": 1.0, "1": 1}.get(n, n)} for t, n in ROWS]
    ),
    "JSON Lines with a BOM and CRLF": lambda: saved(
        "t.jsonl", "\ufeff" + "\r\n".join(json.dumps({"text": t, "label": n}) for t, n in ROWS)
    ),
    "Parquet": lambda: parquet("t.parquet", text=[text for text, _ in ROWS], label=[label for _, label in ROWS]),
    "several files": lambda: write_csv("a0.csv", ROWS[:2]) and write_csv("a1.csv", ROWS[2:]) and "a{0..1}.csv",
}


@pytest.mark.parametrize("kind", SAME_TABLE)
def test_a_table_as_it_is_saved_reads_like_the_clean_one(kind):
    assert content(table(SAME_TABLE[kind]())) == ROWS


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("t.csv", CLEAN.replace("label", "lable"), "no column label .* Did you mean lable"),
        ("t.csv", "Export of May,\n,\n" + CLEAN, "If a title"),
        ("t.csv", "Export, May, 2020\n" + CLEAN, "title"),
        ("t.csv", "text,label\na,b\nc,d,e\nf,g\n", "Line 3 does not fit"),
        ("t.csv", "text,label\n" + "a,b\n" * 30_000 + "c,d,e\n", "Line 30002 does not fit"),
        ("t.csv", 'text,label\n"open,a\nb,c\n', "quote that is not closed"),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("t.csv", "text,label\n" + "a" * 3_000_000 + ",b\n", "more than 2 MB"),
        ("t.csv", "", "is empty"),
        ("t.csv", "text,label\n", "no usable sample"),
        ("t.xlsx", "PK", "spreadsheet"),
        ("t.jsonl", '{"text": "a", "label": "b"}\n{"text": \n', "cannot read .*t.jsonl"),
        ("t.parquet", "PAR1", "cannot read .*t.parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_table_that_cannot_be_read_gets_the_cause(name, data, cause):
    with pytest.raises(UserError, match=cause):
        table(saved(name, data)).describe({})


def test_empty_cells_are_skipped_and_reported_also_from_the_cache(monkeypatch):
    monkeypatch.setattr("trainer.data.records.source.log.warning", lambda text, *values: said.append(text % values))
    saved("t.csv", 'text,label\na,x\n,y\nb," "\nc,y\n')
    for said in ([], []):
        assert content(table("t.csv")) == [("a", "x"), ("c", "y")]
        assert said == [
            "data.train: skipped 2 of 4 samples: t.csv, row 2: its text is empty; t.csv, row 3: its label is empty"
        ]
    saved("t.csv", "text,label\nd,x\n")
    assert content(table("t.csv")) == [("d", "x")]


def targets(source):
    info = source.describe({})
    info.tokenizer = hub_models.tokenizer()
    split = source.open("train", info)
    return info.classes, [split[index]["labels"].tolist() for index in range(len(split))]


def test_several_labels_in_every_form_and_numbers():
    texts, lists = ["a", "b", "c"], [["y", "x"], ["y"], ["z"]]
    expected = ["x", "y", "z"], [[1, 1, 0], [0, 1, 0], [0, 0, 1]]
    files = [
        write_csv("a.csv", zip(texts, ["y; x", "y", "z;"], strict=True)),
        json_lines("b.jsonl", [{"text": text, "label": label} for text, label in zip(texts, lists, strict=True)]),
        parquet("c.parquet", text=texts, label=lists),
    ]
    assert [targets(table(file, target_kind="labels")) for file in files] == [expected] * 3
    saved("d.csv", "text,z,x,y\na,0,1,TRUE\nb,0,0,1\nc,1.0,0,0\n")
    assert targets(table("d.csv", target_kind="labels", target=["z", "x", "y"])) == expected
    saved("e.csv", 'text,label\na,"y,x"\nb,y\nc,z\n')
    with pytest.raises(UserError, match=r"data\.label_separator"):
        targets(table("e.csv", target_kind="labels"))
    assert targets(table("e.csv", target_kind="labels", label_separator=",")) == expected
    saved("f.csv", "text;label\na;-1.5\nb;2e1\n")
    assert targets(table("f.csv", target_kind="number")) == (["label"], [[-1.5], [20]])
    with pytest.raises(UserError, match="row 2: its label is '2,5', and not a finite number"):
        targets(table(saved("g.csv", "text;label\na;1\nb;2,5\n"), target_kind="number"))


def test_labels_are_matched_by_name():
    info = DataInfo(classes=["POSITIVE", "NEGATIVE"], tokenizer=hub_models.tokenizer())
    split = table(None, train=None, val=saved("v.csv", "text,label\na,negative\nb,POSITIVE\n")).open("val", info)
    assert [split[index]["labels"] for index in range(2)] == [1, 0]
    with pytest.raises(UserError, match="not trained on: neutral"):
        table(None, train=None, val=saved("w.csv", "text,label\na,neutral\n")).open("val", info)


def test_whole_numbers_are_in_the_order_of_numbers_and_may_stand_for_a_models_own():
    write_csv("t.csv", [(f"cat {number}", number) for number in (10, 2, 1)])
    assert table("t.csv").describe({}).classes == ["1", "2", "10"]
    split = table("t.csv").open("train", DataInfo(classes=list("abcdefghijk"), tokenizer=hub_models.tokenizer()))
    assert [split[index]["labels"] for index in range(3)] == [10, 2, 1]


def test_rows_that_a_stray_quote_has_swallowed_are_noticed_and_keys_settle_the_dialect():
    saved("t.tsv", 'text\tlabel\na\tx\n"b\ty\nc"\tx\n')
    assert "row 2: its input seems to hold other rows" in table("t.tsv").records("train").arrays.facts["doubts"][0]
    assert content(table("t.tsv", quote="")) == [("a", "x"), ('"b', "y"), ('c"', "x")]
    assert table(saved("t.csv", CLEAN)).records("train").arrays.facts["doubts"] == []
    saved("one.csv", "text\na\nb; c\n")
    with pytest.raises(UserError, match=r"data\.separator"):
        content(table("one.csv", target=None, target_kind="text"))
    assert table("one.csv", target=None, target_kind="text", separator=",").records("train").texts(1) == ["b; c"]


def test_held_out_rows_stay_held_out_when_the_table_is_sorted_and_grows():
    def texts(source, split):
        samples = source.open(split, DataInfo(classes=sorted(hub_models.TOPICS), tokenizer=hub_models.tokenizer()))
        return [samples.sample_name(index).partition(": ")[2] for index in range(len(samples))]

    rows = hub_models.rows(90)
    first = table(write_csv("t.csv", rows[:60]), val_fraction=0.2)
    trained, held = texts(first, "train"), texts(first, "val")
    assert sorted(trained + held) == sorted(text for text, _ in rows[:60])
    assert sorted(dict(rows)[text] for text in held) == sorted([*hub_models.TOPICS] * 4)
    record, later = first.remember(), table(write_csv("t.csv", sorted(rows[:60])), val_fraction=0.2)
    later.recall(record, "continue")
    assert (texts(later, "train"), texts(later, "val")) == (trained, held)
    grown = table(write_csv("t.csv", sorted(rows)), val_fraction=0.2)
    grown.recall(record, "evaluate")
    assert sorted(texts(grown, "val")) == sorted(held)
    with pytest.raises(UserError, match="nothing held out"):
        table("t.csv", val_fraction=0.2).recall(table("t.csv").remember(), "evaluate")


def _growth_from_reading(split, answer):
    before = psutil.Process().memory_full_info().uss
    total = sum(len(split.sample_name(index)) + len(split[index]["input_ids"]) for index in range(0, len(split), 7))
    answer.put((psutil.Process().memory_full_info().uss - before, total))


def test_a_worker_does_not_copy_the_table():
    write_csv("t.csv", ((f"cat {number} " + "x" * 1000, number % 2) for number in range(20_000)))
    source = table("t.csv")
    split = source.open("train", DataInfo(classes=["0", "1"], tokenizer=hub_models.tokenizer()))
    assert np.asarray(source.records("train").arrays["text 0"]).sum()  # so that its pages count as shared
    forks = multiprocessing.get_context("fork")
    worker = forks.Process(target=_growth_from_reading, args=(split, answer := forks.Queue()), daemon=True)
    worker.start()
    try:
        growth, total = answer.get(timeout=60)
    finally:
        worker.kill()
    assert total > 500_000 and growth < Path("t.csv").stat().st_size / 4

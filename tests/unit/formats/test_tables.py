"""Tables as people save them, and what is held out of them."""

import gzip
import json
import math
import multiprocessing
import resource
from pathlib import Path

import hub_models
import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import pytest
from hub_models import write_csv
from hypothesis import given
from hypothesis import strategies as st

from trainer.data.table import Table
from trainer.data.unlabelled import UnlabelledRows
from trainer.errors import UserError
from trainer.formats.cells import Dialect, Notes
from trainer.formats.table import read_rows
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
    "a title in a spreadsheet's cells": lambda: saved("t.csv", "Export of May,\n,\n" + CLEAN),
    "a title of two lines": lambda: saved("t.csv", "Export\nof May\n" + CLEAN),
    "a title with commas": lambda: saved("t.csv", "Export, May, 2020\n" + CLEAN),
    "Excel's sep= line": lambda: saved("t.csv", "sep=,\r\n" + CLEAN.replace("\n", "\r\n")),
    "Excel's Unicode text": lambda: saved(
        "t.txt", Path(write_csv("t", ROWS, delimiter="\t")).read_text().encode("utf-16")
    ),
    "old Mac line ends": lambda: saved("t.csv", CLEAN.replace("\n", "\r")),
    "mixed line ends, and Ctrl-Z": lambda: saved("t.csv", CLEAN.replace("NA\n", "NA\r\n") + "\x1a"),
    "a line of blanks": lambda: saved("t.csv", CLEAN.replace("NA\n", "NA\n   \n")),
    "separators at the ends": lambda: write_csv("t.csv", [(*row, "") for row in ROWS], ("text", "label", "")),
    "pandas' index": lambda: write_csv("t.csv", [(n, *row) for n, row in enumerate(ROWS)], ("", "text", "label")),
    "a column in other case": lambda: write_csv("t.csv", [("x", *row) for row in ROWS], ("Label", "text", "label")),
    "joined files": lambda: saved("t.csv", CLEAN.replace("007\n", "007\n\ufefftext,label\n")),
    "a JSON list": lambda: saved("t.json", json.dumps([{"text": t, "label": n} for t, n in ROWS], indent=2)),
    "JSON Lines with gaps, NaN and other keys": lambda: json_lines(
        "t.jsonl", [{}, {"text": "a", "label": math.nan}, *({"Label": 1, "text": t, "label": n} for t, n in ROWS)]
    ),
    "Parquet with a column in other case": lambda: parquet(
        "t.parquet", Label=[{"a": [1]}] * 5, text=[text for text, _ in ROWS], label=[label for _, label in ROWS]
    ),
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
        ("t.csv", "Export\n" * 20 + CLEAN, "below any title"),
        ("t.csv", "text,label,label\na,b,c\n", "2 columns called label"),
        ("t.csv", CLEAN + "text,label,note\n" + "a,b,c\n" * 50, "line 8 is a second header"),
        ("t.csv", CLEAN + "label,text\nb,a\n", "line 8 is a second header"),
        ("t.csv", CLEAN + "Total: 5\n", "Line 8 does not fit"),
        ("t.csv", CLEAN + "\0" * 100, "NUL bytes"),
        ("t.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut short"),
        ("t.jsonl.gz", gzip.compress(b'{"text": "a", "label": "b"}\n' * 9, mtime=0)[:-8], "cut short"),
        ("t.jsonl", '{"text": "a", "label": "b"}\n'.encode("utf-16"), "UTF-16, not UTF-8"),
        ("t.jsonl", '{"text": [{"role": "user"}], "label": "b"}', "text is a list .* apply_chat_template"),
        ("t.jsonl", '{"text": [1, 2, 3], "label": "b"}', "text is a list .* data=custom"),
        ("t.jsonl", '{"text": "a", "label": ["b"]}', "label is a list .* task=multilabel"),
        ("t.jsonl", '{"text": "a", "label": "b", "label": "c"}', "a key twice"),
        ("t.jsonl", '["a", "b"]\n["c", "d"]\n', "t.jsonl"),
        ("t.json", '{"text": {"0": "a"}, "label": {"0": "b"}}', 'orient="records"'),
        ("t.csv", "text,label\na,b\nc,d,e\nf,g\n", "Line 3 does not fit"),
        ("t.csv", "text,label\n" + "a,b\n" * 30_000 + "c,d,e\n", "Line 30002 does not fit"),
        ("t.csv", 'text,label\n"open,a\nb,c\n', "quote that is not closed"),
        ("t.csv", CLEAN.encode("cp1252"), "not UTF-8"),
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
    monkeypatch.setattr("trainer.data.record_source.log.warning", lambda text, *values: said.append(text % values))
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


def test_rows_that_a_stray_quote_has_swallowed_are_refused_and_keys_settle_the_dialect():
    saved("t.tsv", 'text\tlabel\na\tx\n"b\ty\nc"\tx\n')
    with pytest.raises(UserError, match="line 3 seems to hold other rows"):
        content(table("t.tsv"))
    assert content(table("t.tsv", quote='"')) == [("a", "x"), ("b\ty\nc", "x")]
    assert content(table("t.tsv", quote="")) == [("a", "x"), ('"b', "y"), ('c"', "x")]
    saved("first.csv", 'label,text\na,"open, wide\nb,inch"\na,yam\nb,nut\n')
    with pytest.raises(UserError, match="line 2 seems to hold other rows"):
        content(table("first.csv"))
    letters = [("Dear Ann, hello\nwell, then\nbye", "x"), *((f"Hi\nnumber {n}", "y") for n in range(30))]
    assert content(table(write_csv("letters.csv", letters))) == letters
    assert content(table(saved("two.csv", "text::label\na:b::c\n"), separator="::")) == [("a:b", "c")]
    one = table(saved("one.csv", 'text\na, b\n"c, d"\ne; f\n'), target=None, target_kind="text").records("train")
    assert [one.texts(row) for row in range(3)] == [["a, b"], ["c, d"], ["e; f"]]


@given(
    st.lists(st.tuples(st.text('ab,;\t|"\n é', min_size=1).filter(str.strip), st.sampled_from("xy")), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_what_the_csv_module_writes_is_read_back(rows, separator, ending):
    path = Path(write_csv("t.csv", rows, delimiter=separator, lineterminator=ending))
    wanted = [("data.input", "text"), ("data.target", "label")]
    assert [tuple(row[1:]) for row in read_rows(path, wanted, Dialect(), Notes())] == rows


def test_labels_that_look_alike_are_one_class_and_marks_are_no_labels():
    write_csv("t.csv", [("a", "café noir"), ("b", "cafe\u0301  noir"), ("c", "café\xa0noir"), ("d", "tea")])
    assert table("t.csv").describe({}).classes == ["café noir", "tea"]
    json_lines("t.jsonl", [{"text": "a", "label": [0, 1, 0]}, {"text": "b", "label": [1, 1, 0]}])
    with pytest.raises(UserError, match="a 0 or a 1 for each label"):
        table("t.jsonl", target_kind="labels").describe({})
    with pytest.raises(UserError, match="text holds bytes"):
        table(parquet("t.parquet", text=[b"\xff"], label=["a"])).describe({})


def test_predict_keeps_every_column_and_names_one_that_it_renames(caplog):
    caplog.set_level("INFO", "trainer")
    saved("t.csv", "text,note,note\ncat,a,b\n")
    rows = UnlabelledRows("t.csv", {"input": "text"}, DataInfo(tokenizer=hub_models.tokenizer()))
    assert rows.row(0) == {"text": "cat", "note": "a", "note_1": "b"} and "calls the second note_1" in caplog.text


def _open_under_a_cap(path, answer):
    before = psutil.Process().memory_info().data
    resource.setrlimit(resource.RLIMIT_DATA, (before + (1 << 30), -1))
    try:
        answer.put(len(table(path).open("train", DataInfo(classes=["a", "b"], tokenizer=hub_models.tokenizer()))))
    except BaseException as error:
        answer.put(repr(error))


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
@pytest.mark.parametrize("millions", [9, 11, 100])
def test_a_cell_past_the_limit_is_refused_and_one_below_it_is_read_in_little_memory(name, millions):
    rows, forks = [("cat " * 250_000 * millions, "a"), ("dog", "b")], multiprocessing.get_context("fork")
    write_csv(name, rows) if name == "t.csv" else json_lines(name, [{"text": t, "label": n} for t, n in rows])
    hub_models.tokenizer()
    reader = forks.Process(target=_open_under_a_cap, args=(name, answer := forks.Queue()), daemon=True)
    reader.start()
    try:
        found = answer.get(timeout=60)
    finally:
        reader.kill()
        Path(name).unlink()
    assert found == 2 if millions < 10 else "more than 10,000,000 characters" in found, found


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

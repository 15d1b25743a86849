"""What the trainer's own split holds out of tables and chats: no near copy of a trained row, and the asked share."""

import csv

import pytest
import torch
from chat_models import says, tokenizer, write

from trainer.data.chats import Chats
from trainer.data.table import Table
from trainer.errors import UserError
from trainer.protocols import DataInfo
from trainer.splits import holdout

SPELLINGS = ("text no {}", "text no {} ", " Text  no {}", "TEXT\u00a0no {}", "\uff54ext no {}")


@pytest.fixture
def said(monkeypatch):
    warnings = []
    monkeypatch.setattr(holdout.log, "warning", warnings.append)
    return warnings


def texts_in(name, numbers, spellings=SPELLINGS[:1]):
    with open(name, "w", newline="", encoding="utf-8") as file:
        rows = [(spelling.format(number), "ab"[number % 2]) for number in numbers for spelling in spellings]
        csv.writer(file).writerows([("text", "label"), *rows])
    return name


def table(train, **settings):
    return Table(target_kind="class", train=train, input="text", target="label", **settings)


def chats(rows, name="t.jsonl", kind="text", fraction=0.05):
    return Chats(target_kind=kind, train=write(name, rows), val_fraction=fraction)


def held(source):
    return source._holdout.division.val.tolist()


def test_copies_with_other_blanks_or_letter_case_stay_on_one_side(said):
    rows = held(table(texts_in("t.csv", range(50), SPELLINGS), val_fraction=0.2))
    assert len(rows) == 50 and len({row // len(SPELLINGS) for row in rows}) == 10 and not said


def test_such_copies_in_a_given_split_are_refused_unless_the_run_has_begun():
    def open_val(purpose=None, **settings):
        source = table(texts_in("t.csv", range(40)), val=texts_in("v.csv", range(30, 50), SPELLINGS[2:3]), **settings)
        if purpose:
            source.recall({"trained_on_all": True}, purpose)
        return source.open("val", DataInfo(source.describe({}).classes, tokenizer=tokenizer()))

    with pytest.raises(UserError, match=r"10 samples of data\.val are in data\.train too"):
        open_val()
    assert len(open_val("continue")) == len(open_val(verbatim=True)) == 20


@pytest.mark.parametrize("as_mixture", [False, True])
def test_a_later_run_holds_out_no_copy_of_what_its_weights_were_trained_on(as_mixture):
    first = table(texts_in("a.csv", range(40)), val_fraction=0.2)
    trained = set(range(40)) - set(held(first))
    later = table(texts_in("b.csv", range(60), SPELLINGS[2:3]), val_fraction=0.5)
    later.recall({"sets": {"a": first.remember()}} if as_mixture else first.remember(), "start")
    assert trained.isdisjoint(held(later))
    if as_mixture:  # its record has only what was trained on, so half of the other 28 are drawn
        assert len(held(later)) == 14
    else:
        assert len(held(later)) == 8 + 10 and set(held(first)) < set(held(later))


def test_a_run_keeps_the_split_that_it_recorded_even_if_it_parts_such_copies():
    source = table(texts_in("t.csv", range(4), SPELLINGS), val_fraction=0.2)
    keys = torch.tensor(source.records("train").keys)
    source.recall({"root": "t.csv", "train": keys[3:], "val": keys[:3]}, "continue")
    assert held(source) == [0, 1, 2]


@pytest.mark.parametrize("openers", [["Hi"] * 54 + ["Hello"] * 6, [f"Hi {n % 6}" for n in range(600)], ["Hi"] * 100])
def test_chats_that_open_alike_give_the_asked_share(openers, said):
    rows = [says(opener, "Yes?", f"question {n}", "answer") for n, opener in enumerate(openers)]
    assert len(held(chats(rows))) == len(rows) // 20 and not said


def test_chats_that_begin_with_two_stock_questions_give_the_asked_share(said):
    rows = [says("Hi", "Yes?", "Can you help?", "Yes.", f"question {n}", "answer") for n in range(90)]
    rows += [says(f"question {n}", "answer") for n in range(10)]
    chosen = held(chats(rows, fraction=0.2))
    assert len(chosen) == 20 and not said


def test_the_rows_of_one_chat_stay_on_one_side():
    turns = [[text for turn in range(4) for text in (f"q{chat} {turn}", "a")] for chat in range(10)]
    rows = [says(*texts[:stop]) for texts in turns for stop in (2, 4, 6, 8)]
    chosen = held(chats(rows, fraction=0.1))
    assert len(chosen) == 4 and len({row // 4 for row in chosen}) == 1


def test_a_split_that_is_empty_or_far_from_its_share_is_reported(said):
    assert not held(chats([says("q", "a")] * 30)) and "no validation" in said.pop()
    rows = [says(f"q{n % 6}", str(n)) for n in range(600)]
    assert len(held(chats(rows, "u.jsonl"))) == 100 and "asks for 30" in said.pop()


@pytest.mark.parametrize("answered", [80, 100])
def test_pairs_are_validated_on_prompts_that_the_stage_before_has_not_trained_on(answered):
    first = chats([says(f"q{n}", "a") for n in range(answered)], fraction=0.1)
    trained = set(range(answered)) - set(held(first))
    rows = [{"question": f"q{n}", "chosen": "a", "rejected": "b"} for n in reversed(range(100))]
    pairs = chats(rows, "pairs.jsonl", "preference", 0.1)
    pairs.recall(first.remember(), "start")
    assert len(held(pairs)) == 10 and trained.isdisjoint(99 - row for row in held(pairs))


def test_the_record_of_other_data_leaves_the_split_as_it_would_be():
    rows = [says(f"q{n}", "a") for n in range(100)]
    all_trained = chats([says(f"q{n}", "b") for n in range(100)], "u.jsonl", fraction=0)
    all_trained.describe({})
    others = [table(texts_in("t.csv", range(40)), val_fraction=0.2).remember(), all_trained.remember()]
    for record in [*others, {"size": 9, "split_seed": 0}, {"file": "a.txt", "text": 1, "trained": 9}]:
        later = chats(rows)
        later.recall(record, "start")
        assert held(later) == held(chats(rows)) and len(held(later)) == 5

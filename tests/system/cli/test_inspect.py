"""command=inspect, and the messages that give it."""

import ast
import json
import re
import shlex
from pathlib import Path

import chat_models
import hub_models
import pytest
from harness import CUSTOM, in_turn, metrics
from inprocess import here
from planted import Net, Points
from small_fits import fit, warnings

from trainer.errors import UserError


def samples_in(file):
    return list(map(json.loads, Path(file).read_text().splitlines()))


def commands_in(output):
    return [shlex.split(words) for words in re.findall(r"To see its samples: python -m trainer (.*)", output)]


def test_a_bad_row_of_a_table_and_of_a_chat_file_is_found_after_a_run_on_three_ranks():
    hub_models.bert()
    rows = [(text, len(text) / 50) for text, _ in hub_models.rows(240)]
    rows[137] = (rows[137][0], 900)
    hub_models.write_csv("prices.csv", rows)
    hub_models.write_csv("val.csv", [(text, 0.5) for text, _ in hub_models.rows(3, seed=1)])
    table = ["model=transformers", "model.name=bert", "data=table", "data.train=prices.csv", "data.val=val.csv"]
    table += ["task=regression", "data.input=text", "data.target=label", "run.dir='my table'"]
    chat_models.saved()
    chats = [chat_models.says(f"question {number}", "yes") for number in range(240)]
    chats[77] = chat_models.says("question 77", "Zq#8 xK!7 %vW@ 3jP& mR$9 zQ^5")
    chat_models.write("chats.jsonl", chats), chat_models.write("val.jsonl", [chat_models.says("more", "yes")])
    chat = ["experiment=sft", "model.name=base", "data.train=chats.jsonl", "data.val=val.jsonl", "run.dir=chat"]
    common = ["train.batch_size=6", "train.epochs=1", "optimizer.lr=0.01", "log.every_steps=1", "data.workers=0"]
    output = in_turn(3, [*table, *common, "seed=3"], [*chat, *common]).ok().output

    here(*commands_in(output)[0], "output=table.jsonl")
    worst, *others = samples_in("table.jsonl")
    assert (worst["index"], worst["cells"]) == (137, {"text": rows[137][0], "label": 900})
    assert Path("prices.csv").read_text().splitlines()[worst["row"]].endswith(",900")
    assert len(others) == 5 and worst["loss"] > 100 * others[0]["loss"]

    step = max(metrics("chat")[10:], key=lambda row: row.get("train/loss", 0))["step"]
    here("run.dir=chat", "command=inspect", f"inspect.step={step}", "output=chat.jsonl")
    worst = samples_in("chat.jsonl")[0]
    assert (worst["index"], worst["row"]) == (77, 78) and "Zq#8" in json.dumps(worst["cells"])


def test_the_message_of_a_skipped_step_leads_to_its_sample(capsys):
    here(*CUSTOM, "+data.train.nan_at=[41]", "run.dir='lr=0.1,seed=1 (new)'")
    printed = capsys.readouterr()
    commands = commands_in(printed.out + printed.err)
    assert len(commands) == 2
    for words in commands:
        here(*words, "output=step.jsonl")
        first, second, *_ = samples_in("step.jsonl")
        assert (first["index"], first["problem"]) == (41, "its loss is nan") and "problem" not in second


def test_a_run_from_python_is_inspected_from_python(capsys):
    points = Points(nan_at=[41])
    fit(Net(), train=points)
    words = ast.literal_eval(warnings(capsys)[0].partition("further overrides ")[2])
    assert fit(Net(), *words, train=points).summary["samples"][0]["index"] == 41


def test_the_samples_and_their_augmentation_are_those_that_training_read():
    job = (*CUSTOM, "+data.train.noise=1", "optimizer.lr=0", "log.every_steps=1", "data.workers=0")
    here(*job, "+data.train.log=read.txt", "run.dir=a")
    read = list(map(int, Path("read.txt").read_text().split()))[-70:]
    here("run.dir=a", "command=inspect", "inspect.step=7", "output=step.jsonl")
    samples = samples_in("step.jsonl")
    assert sorted(sample["index"] for sample in samples) == sorted(read[16:32])
    losses = [sample["loss"] for sample in samples]
    (logged,) = (row["train/loss"] for row in metrics("a") if row["step"] == 7)
    assert losses == sorted(losses, reverse=True) and sum(losses) / 16 == pytest.approx(logged, rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([], "needs a step"),
        (["inspect.step=11"], "has 10 steps"),
        (["inspect.step=0"], "inspect.step"),
        (["inspect.step=1", "run.dir=nothing"], "no run in"),
        (["inspect.step=1", "data.train._target_=plain_pytorch.PointStream", "train.steps_per_epoch=5"], "a stream"),
    ],
)
def test_mistakes(overrides, words):
    with pytest.raises(UserError, match=words):
        here(*CUSTOM, "command=inspect", *overrides)

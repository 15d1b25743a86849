"""Named validation sets and mixtures of training sets."""

import json
from collections import Counter
from pathlib import Path

import generated
import hub_models
import numpy as np
import pytest
import torch
from harness import checkpoint, metrics, summary
from inprocess import here
from planted import Net, Points
from research_fit import fit
from torch.nn import functional
from torch.utils.data import TensorDataset

import trainer
from trainer.errors import UserError
from trainer.loader.order import MixedOrder


def test_named_sets_are_scored_logged_and_monitored():
    model, sets = Net(), {"errors": Points(9, 1), "mail": Points(5, 2)}
    run = fit("train.ema_decay=0.5", "run.dir=a", model=model, val=sets, test_set={"late": Points(4, 3)})
    for name, data in sets.items():
        assert run.summary["val"][name]["loss"] == pytest.approx(
            functional.cross_entropy(model(data.inputs), data.labels).item()
        )
    assert run.summary["best"]["of"] == "highest val/errors/accuracy" and run.summary["test"]["late"]["count"] == 4
    assert any("val_averaged/mail/loss" in row for row in metrics("a"))
    assert trainer.evaluate("a", sets, weights="last", overrides=["devices=cpu"])["val"] == run.summary["val"]
    assert fit("train.monitor=mail/loss", val=sets).summary["best"]["of"] == "lowest val/mail/loss"


def test_tables_are_mixed_and_each_holds_out_a_part(capsys):
    hub_models.bert()
    hub_models.write_csv("a.csv", [row for row in hub_models.rows(30) if row[1] != "NA"])
    hub_models.write_csv("b.csv", [row for row in hub_models.rows(15, 1) if row[1] != "007"])
    job = "experiment=text_classifier", "model.name=bert", "data.input=text", "data.target=label", "train.epochs=2"
    here(*job, "data.train={web:a.csv,code:b.csv}", "data.mix={web:0.25,code:0.75}", "run.dir=a")
    assert "code gives 75.0% of the samples, so the run sees its 8 samples 4.5 times" in capsys.readouterr().out
    assert checkpoint("a")["info"]["classes"] == ["007", "1.0", "NA"]
    here("run.dir=a", "command=evaluate", "weights=last")
    assert json.loads(Path("a/evaluation.json").read_text())["val"] == summary("a")["val"]
    assert [scores["count"] for scores in summary("a")["val"].values()] == [4, 2]
    with pytest.raises(UserError, match=r"data.mix cannot change"):
        here("run.dir=a", "data.mix={web:1,code:1}")
    with pytest.raises(UserError, match="to each set"):
        here(*job, "data.train={web:a.csv,code:b.csv}", "data.mix={web:1}")


def test_each_dataset_of_a_mixture_holds_out_a_part():
    run = fit("data.val_fraction=0.25", train={"a": Points(20), "b": Points(40, 1)})
    assert {name: scores["count"] for name, scores in run.summary["val"].items()} == {"a": 5, "b": 10}


def test_an_overlap_is_noticed_between_any_two_sets(capsys):
    first, second = (
        torch.utils.data.Subset(whole := Points(), range(40)),
        torch.utils.data.Subset(whole, range(30, 50)),
    )
    for train, val, name in (
        ({"a": Points(9, 1), "b": first}, second, "val"),
        (first, {"x": Points(9, 1), "y": second}, "val.y"),
    ):
        with pytest.raises(UserError, match=f"10 of the 20 samples of data.{name} are in data.train"):
            fit(train=train, val=val)
    hub_models.bert()
    for seed, name in enumerate("abc"):
        hub_models.write_csv(f"{name}.csv", [(f"{name} {text}", label) for text, label in hub_models.rows(9, seed)])
    job = "experiment=text_classifier", "model.name=bert", "data.input=text", "data.target=label", "train.epochs=1"
    here(*job, "data.train={a:a.csv,b:b.csv}", "data.val={new:c.csv,old:b.csv}")
    printed = "".join(capsys.readouterr())
    assert "9 samples of data.val.old are in data.train" in printed and "data.val.new are" not in printed


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"val": [TensorDataset(torch.ones(3, 2))] * 2}, "Give each a name"),
        ({"val": {0: TensorDataset(torch.ones(3, 2))}}, "Give each a name"),
        ({"train": {"a": Points(), "b": [(torch.ones(9), torch.tensor(0))] * 30}}, "differ in size"),
        ({"train": type("Unordered", (Points,), {"epoch_order": lambda *_: None})()}, "flat list of indices"),
    ],
)
def test_a_mistake_in_the_data_is_named(data, cause):
    with pytest.raises(UserError, match=cause):
        fit(**data)


def test_image_folders_can_be_named_sets():
    generated.photos(".", [("photos", 3), ("day", 2), ("night", 1)])
    job = "experiment=finetune", "data.root=photos", "data.size=32", "model.pretrained=false", "train.epochs=1"
    here(*job, "+data.val={day:day,night:night}", "data.workers=0", "run.dir=a")
    assert {name: scores["count"] for name, scores in summary("a")["val"].items()} == {"day": 6, "night": 3}


def test_a_mixture_goes_through_each_set_without_replacement_from_any_position():
    sizes, shares = {"a": 50, "b": 7, "c": 11}, [5, 3, 1]
    drawn = np.concatenate([MixedOrder(sizes, shares, 0, [None] * 3).part(number, 0, 68) for number in range(9)])
    for first, size, share in zip((0, 50, 57), sizes.values(), shares, strict=True):
        own = drawn[(drawn >= first) & (drawn < first + size)]
        assert len(own) == 68 * share
        assert all(set(Counter(own[start : start + size]).values()) == {1} for start in range(0, len(own), size))
    assert (
        MixedOrder(sizes, shares, 0, [None] * 3).part(5, 13, 40).tolist() == drawn[5 * 68 + 13 : 5 * 68 + 40].tolist()
    )

"""A job that starts from a run gives the model its inputs in the form that it has learned."""

from pathlib import Path

import hub_models
import pytest
from harness import checkpoint, summary
from inprocess import here

from trainer.errors import UserError

JOB = ("experiment=seq2seq", "data.train=t.csv", "data.val=t.csv", "data.input=x", "data.target=y")
JOB += ("train.epochs=1", "train.precision=fp32", "task.metric=null", "predict.tokens=2")


def test_a_next_stage_keeps_the_prefix_unless_it_is_typed():
    hub_models.encoder_decoder()
    hub_models.write_csv("t.csv", hub_models.text_pairs(6), ("x", "y"))
    here(*JOB, "model.name=base", "data.prefix='the very '", "run.dir=a")
    here("run.dir=a", "command=export", "output=out/")
    starts = [["model.name=a"], ["model.name=out"], ["model.name=base", "weights=a/checkpoints/best.pt"]]
    for number, start in enumerate(starts):
        here(*JOB, *start, "optimizer.lr=0", f"run.dir=b{number}")
        assert checkpoint(f"b{number}")["config"]["data"]["prefix"] == "the very "
        assert summary(f"b{number}")["val"]["loss"] == pytest.approx(summary("a")["val"]["loss"], abs=1e-6)
    here(*JOB, "model.name=a", "data.prefix=''", "optimizer.lr=0", "run.dir=c")
    assert summary("c")["val"]["loss"] != pytest.approx(summary("a")["val"]["loss"], abs=1e-6)
    Path("out/ddp_trainer.json").write_text('{"prefix": "${oc.env:HOME}"}')
    with pytest.raises(UserError, match="Set that key yourself"):
        here(*JOB, "model.name=out", "run.dir=d")

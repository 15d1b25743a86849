"""A run that starts from another run never validates on what that one was trained on."""

import hub_models
import pytest
import torch
from harness import checkpoint
from inprocess import here

SEEN = {True: set(), False: set()}  # the samples of training and of validation, as tokens
JOB = ("experiment=text_classifier", "data.input=text", "data.target=label", "data.val_fraction=0.3", "train.epochs=1")
JOB += ("task=custom", "task._target_=test_next_stage.noting", "data.workers=0")


def noting(model, batch, state):
    SEEN[model.training].update(tuple(row[row != 0].tolist()) for row in batch["input_ids"])
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    return torch.nn.functional.cross_entropy(logits, batch["labels"], reduction="sum"), len(logits)


@pytest.mark.parametrize("start", [["model.name=a"], ["model.name=bert", "weights=a/checkpoints/best.pt"]])
def test_more_rows_in_another_order(start):
    hub_models.bert()
    rows = hub_models.rows(70)
    hub_models.write_csv("first.csv", rows[:60])
    hub_models.write_csv("second.csv", rows[::-1])
    for samples in SEEN.values():
        samples.clear()
    here(*JOB, "model.name=bert", "data.train=first.csv", "run.dir=a")
    trained = set(SEEN[True])
    SEEN[False].clear()
    here(*JOB, *start, "data.train=second.csv", "run.dir=b")
    assert len(trained) == checkpoint("a")["train_size"] and len(SEEN[False]) >= 18
    assert not trained & SEEN[False]

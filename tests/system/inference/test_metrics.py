"""Metrics that are not sums, against scikit-learn."""

import json
from pathlib import Path

import planted
import pytest
import scripted
import torch
from harness import CUSTOM, checkpoint, on_cpu_and_gpu, solo, summary, torchrun
from sklearn import metrics as reference

from trainer.inference.metrics import StatefulMetrics


def outputs(folder, model, inputs):
    model.load_state_dict(checkpoint(folder)["model"])
    return model.requires_grad_(False)(inputs)


def class_scores(folder):
    inputs, labels = planted.points(101, 1)
    chances = outputs(folder, planted.Net(), inputs).softmax(1)
    return {
        "auroc": reference.roc_auc_score(labels, chances, multi_class="ovr"),
        "macro_f1": reference.f1_score(labels, chances.argmax(1), average="macro"),
    }


def assert_holds(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@on_cpu_and_gpu
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_metrics_of_any_kind_equal_scikit_learns(ranks):
    output = torchrun(ranks, "metrics", module="scripted").ok().output
    again = torch.load("again.pt")
    for found in (summary("classes"), again["classes"]):
        assert_holds(found["val"], class_scores("classes"))
    in_order = float((planted.points(101, 1)[1] * torch.arange(101)).sum())
    assert_holds(summary("own")["val"], {"auroc": class_scores("own")["auroc"], "weighted_by_place": in_order})
    assert "helper" not in output and "changed in evaluation" not in output
    inputs, truth = scripted.tags(101, 1).tensors
    logits = outputs("tags", planted.Net(), inputs)
    expected = {
        "map": reference.average_precision_score(truth, logits),
        "f1": reference.f1_score(truth, logits >= 0, average="micro"),
        "macro_f1": reference.f1_score(truth, logits >= 0, average="macro"),
        "loss": torch.nn.functional.binary_cross_entropy_with_logits(logits, truth).item(),
    }
    for found in (summary("tags"), again["tags"]):
        assert_holds(found["val"], expected)
    pictures, masks = scripted.masks(101, 1).tensors
    chosen, kept = outputs("masks", scripted.Segmenter(), pictures)["out"].argmax(1), masks != 255
    miou = reference.jaccard_score(masks[kept], chosen[kept], average="macro")
    assert_holds(summary("masks")["val"], {"miou": miou, "count": int(kept.sum())})


def test_the_evaluate_command_gives_them_too_on_another_n():
    solo(*CUSTOM, scripted.AUROC, "train.monitor=val/auroc", "run.dir=a").ok()
    torchrun(3, "run.dir=a", "command=evaluate", "weights=last", "output=scores.json").ok()

    found = json.loads(Path("scores.json").read_text())
    assert_holds(found["val"], class_scores("a"))


def test_ignored_labels_are_kept_from_a_metric():
    import torchmetrics

    metrics = StatefulMetrics({"auroc": torchmetrics.AUROC("multiclass", num_classes=3)}, None, torch.device("cpu"))
    inputs, labels = planted.points(101, 1)
    chances, kept = inputs[:, 1:4].softmax(1), torch.arange(101) % 7 > 1
    for place in range(0, 101, 2):
        metrics.after_batch(place, (chances[place : place + 2], labels.where(kept, -100)[place : place + 2]))
    expected = reference.roc_auc_score(labels[kept], chances[kept], multi_class="ovr")
    assert_holds(metrics.merged([metrics.own_states()]), {"auroc": expected})

"""Sums and means: what a task must return, and what is divided by what."""

import pytest
import torch
import torchmetrics
from harness import checkpoint
from sklearn import metrics as reference
from small_fits import fit, net, points, warnings
from torch import nn
from torch.nn import functional
from torchmetrics.classification import MulticlassF1Score, MulticlassRecall

import trainer
from trainer.errors import UserError
from trainer.protocols import Outcome


def each(output, labels):
    return functional.cross_entropy(output, labels, reduction="none")


MEANS = {
    "two means": lambda o, y: functional.cross_entropy(o, y) + 0.5 * o.square().mean(),
    "divided by hand": lambda o, y: each(o, y).sum() / len(y),
    "multiplied by the inverse": lambda o, y: each(o, y).sum() * (1 / len(y)),
    "divided first": lambda o, y: (each(o, y) / len(y)).sum(),
    "masked": lambda o, y: (each(o, y) * (y + 1)).sum() / (y + 1).sum(),
    "a root": lambda o, y: o.square().mean().sqrt(),
    "stacked": lambda o, y: torch.stack([each(o, y).mean(), o.abs().mean()]).sum(),
    "batchmean": lambda o, y: functional.kl_div(o.log_softmax(1), o.flip(1).softmax(1), reduction="batchmean"),
    "the negative of one": lambda o, y: -o.log_softmax(1)[:, 0].mean(),
}
SUMS = {
    "a mean times the count": lambda o, y: each(o, y).mean() * len(y),
    "means over the features": lambda o, y: o.square().mean(1).sum(),
    "halved": lambda o, y: each(o, y).sum() / 2,
    "over the width": lambda o, y: o.square().sum() / o.shape[1],
    "contrastive": lambda o, y: functional.cross_entropy(o @ o.T, torch.arange(len(o)), reduction="sum") / 2,
}


def task_of(loss):
    return lambda model, batch, state: (loss(model(batch[0]), batch[1]), len(batch[1]))


@pytest.mark.parametrize("middle", [nn.Tanh(), nn.Dropout(0.2), nn.BatchNorm1d(8)], ids=lambda m: type(m).__name__)
def test_a_mean_is_refused_however_it_is_written_and_a_sum_is_not(middle, capsys):
    for number, loss in enumerate(MEANS.values()):
        with pytest.raises(UserError, match="loss is a mean"):
            fit(net(middle), "train.batch_size=32", task=task_of(loss), run=f"mean-{number}")
    for number, loss in enumerate(SUMS.values()):
        fit(net(middle), "train.max_steps=1", task=task_of(loss), run=f"sum-{number}")
        assert len(warnings(capsys)) == (loss is SUMS["contrastive"])  # a sum, but one that couples its samples


def test_the_check_leaves_no_trace():
    calls = []

    def task(model, batch, state):
        calls.append(len(batch[1]))
        return 2 * each(model(batch[0]), batch[1]).sum() / 2, len(batch[1])

    fit(checked := net(nn.BatchNorm1d(8), nn.Dropout()), task=task)
    fit(built_in := net(nn.BatchNorm1d(8), nn.Dropout()), run="b")
    torch.testing.assert_close(checked.state_dict(), built_in.state_dict())
    assert calls == [8] * 8


def test_a_mean_within_a_sum_is_warned_of_and_a_mean_metric_is_refused(capsys):
    fit(net(), task=task_of(lambda o, y: each(o, y).sum() + 5 * o.square().mean()))
    assert ["a part that is a mean" in line for line in warnings(capsys)] == [True]

    def task(model, batch, state):
        output = model(batch[0])
        metrics = {} if model.training else {"error": each(output, batch[1]).mean()}
        return each(output, batch[1]).sum(), len(output), metrics

    with pytest.raises(UserError, match="error is a mean"):
        fit(net(), val=points(16, 1), task=task, run="b")
    assert checkpoint("b")["step"] == 4
    with pytest.raises(UserError, match="loss is a mean"):
        trainer.evaluate("a", points(), task=task_of(MEANS["two means"]))


def test_a_sum_within_of_mean_is_refused():
    def task(reduction, metric):
        def call(model, batch, state):
            output = model(batch[0])
            loss = functional.cross_entropy(output, batch[1], reduction=reduction)
            return Outcome.of_mean(loss, len(output), {"size": metric(output.detach().abs())})

        return call

    with pytest.raises(UserError, match=r"loss that the task gives Outcome\.of_mean is a sum"):
        fit(net(), task=task("sum", torch.mean))
    with pytest.raises(UserError, match=r"size that the task gives Outcome\.of_mean is a sum"):
        fit(net(), task=task("mean", torch.sum), run="b")
    assert fit(net(), task=task("mean", torch.mean), run="c").summary["status"] == "finished"


def test_a_figure_of_some_batches_is_a_mean_over_those():
    def task(model, batch, state):
        loss, first = each(model(batch[0]), batch[1]).sum(), batch[0][0, 0]
        return Outcome(loss if model.training or first > 0 else None, 1, {"first": first} if first > 0 else {})

    val = points(20, 1)
    scores = fit(model := net(), "train.eval_batch_size=1", val=val, task=task).summary["val"]
    inputs, labels = torch.utils.data.default_collate([sample for sample in val if sample[0][0] > 0])
    assert scores["first"] == pytest.approx(inputs[:, 0].mean().item())
    assert scores["loss"] == pytest.approx(functional.cross_entropy(model(inputs), labels).item())


def test_collections_and_odd_names_give_scikit_learns_scores():
    def collection(**options):
        return torchmetrics.MetricCollection({"recall": MulticlassRecall(2), "f1": MulticlassF1Score(2)}, **options)

    class Task:
        def __init__(self):
            self.straight, self.flipped = collection(), collection()

        def __call__(self, model, batch, state):
            output = model(batch[0])
            if not model.training:
                self.straight.update(output, batch[1])
                self.flipped.update(-output, batch[1])
            return Outcome(each(output, batch[1]).sum(), len(output), scored=(output, batch[1]))

    val, given = points(41, 1), {"all": collection(prefix="my_"), "f0.5": torchmetrics.FBetaScore("binary", 0.5)}
    scores = fit(model := net(), val=val, task=Task(), metrics=given).summary["val"]
    inputs, labels = torch.utils.data.default_collate(val)
    best = model(inputs).argmax(1)
    assert scores["straight_f1"] == scores["my_f1"] == pytest.approx(reference.f1_score(labels, best, average="macro"))
    assert scores["flipped_recall"] == pytest.approx(reference.recall_score(labels, 1 - best, average="macro"))
    assert 0 < scores["f0.5"] <= 1


def test_other_padding_is_no_other_validation_data(capsys):
    def padded(samples):
        inputs, labels = zip(*samples, strict=True)
        return nn.utils.rnn.pad_sequence(inputs, batch_first=True), torch.tensor(labels)

    def bag():
        return nn.Sequential(nn.EmbeddingBag(9, 2, mode="sum", padding_idx=0))

    data = [(torch.arange(1, 2 + number % 7), number % 2) for number in range(16)]
    for epochs, size, val in ((1, 2, data), (2, 8, data), (3, 4, data[::2] * 2)):
        fit(bag(), f"train.epochs={epochs}", f"train.micro_batch_size={size}", train=data, val=val, collate=padded)
        assert capsys.readouterr().out.count("validation data has changed") == (val is not data)

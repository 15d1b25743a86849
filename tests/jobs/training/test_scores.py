"""A score is that of the weights that are handed out, of today's code, and of all samples."""

import math
from pathlib import Path

import pytest
import torch
from harness import CUSTOM, checkpoint, in_turn, summary
from planted import Points
from small_fits import assert_same, fit, net, points, warnings
from torch import nn
from torch.nn.functional import cross_entropy

import trainer
from trainer.config.schema import Config
from trainer.errors import JobError, UserError
from trainer.protocols import Outcome, UnreadableSample
from trainer.report.console import format_metrics
from trainer.state.progress import monitored_tag

# The loss falls, so a run that wants it high has its best weights after the first epoch.
FIRST_IS_BEST = ("train.monitor=val/loss", "train.monitor_mode=max", "train.epochs=3")


def loss_of(model, samples):
    inputs, labels = torch.utils.data.default_collate(list(samples))
    return cross_entropy(model.eval()(inputs), labels).item()


@pytest.mark.parametrize("monitor", ["val/loss", "val_averaged/loss"])
def test_the_test_scores_are_those_of_what_load_model_gives(monitor):
    words, test = [*FIRST_IS_BEST, f"train.monitor={monitor}", "train.ema_decay=0.5"], points(40, 2)
    run = fit(model := net(nn.BatchNorm1d(8)), *words, val=points(16, 1), test_set=test)
    assert run.summary["best"]["step"] < run.summary["step"]
    for split, weights in (("test", "best"), ("test_averaged", "averaged")):
        assert run.summary[split]["loss"] == pytest.approx(loss_of(trainer.load_model("a", weights), test), abs=1e-6)
    assert_same(model, trainer.load_model("a", "last"))


class Tallying:
    def __init__(self):
        self.right, self.labels = 0, []

    def __call__(self, model, batch, state):
        scores = model(batch[0])
        if not model.training:
            self.right += int((scores.argmax(1) == batch[1]).sum())
            self.labels += batch[1].tolist()
        return cross_entropy(scores, batch[1], reduction="sum"), len(scores)

    def summarize(self, means):
        figures = {"accuracy": self.right / len(self.labels), "seen": len(self.labels)}
        self.__init__()
        return figures


class Warming(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self._samples, self.level = 0, torch.zeros(())

    def forward(self, inputs):
        if self.training:
            self._samples += len(inputs)
            self.level = 0.9 * self.level + 0.1 * inputs.mean()
        return super().forward(inputs - self.level) * min(self._samples / 40, 1)


class Bounded(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, inputs):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(inputs)


def test_scores_and_counters_on_several_ranks():
    tested = ["data.test._target_=planted.Points", "+data.test.seed=2", *FIRST_IS_BEST]
    warming = [*CUSTOM, "model._target_=test_scores.Warming", "train.batch_size=15"]
    result = in_turn(
        2,
        [*CUSTOM, *tested, "distributed.strategy=fsdp", "distributed.blocks=[Linear]", "run.dir=sharded"],
        [*CUSTOM, "task=custom", "task._target_=test_scores.Tallying", "run.dir=tallied"],
        [*warming, "run.dir=unbroken"],
        [*warming, "train.max_steps=3", "run.dir=continued"],
        ["run.dir=continued", "train.max_steps=null"],
        [*CUSTOM, "model._target_=test_scores.Bounded", "distributed.strategy=fsdp", "run.dir=bounded"],
    )
    assert "is changed in the forward pass" in result.output and not Path("bounded/checkpoints/last.pt").exists()
    expected = loss_of(trainer.load_model("sharded"), Points(seed=2))
    assert summary("sharded")["test"]["loss"] == pytest.approx(expected, abs=1e-6) != summary("sharded")["val"]["loss"]
    model = trainer.load_model("tallied", "last")
    right = sum(int(model(inputs).argmax() == label) for inputs, label in Points(101, 1))
    assert (summary("tallied")["val"]["accuracy"], summary("tallied")["val"]["seen"]) == (right / 101, 101)
    torch.testing.assert_close(checkpoint("continued")["model"], checkpoint("unbroken")["model"], rtol=0, atol=0)
    assert "model._samples" in result.output and "differs between the ranks" in result.output


def layer(factor):
    cell = {"nn": nn, "__name__": "__main__"}
    exec(f"class Layer(nn.Tanh):\n def forward(self, x): return {factor} * super().forward(x)", cell)
    return cell["Layer"]()


@pytest.mark.parametrize("epochs", [3, 4])
def test_after_the_code_is_mended_the_scores_are_the_new_codes(epochs):
    val = points(16, 1)
    fit(net(layer(1)), *FIRST_IS_BEST, val=val)
    run = fit(model := net(layer(0.5)), *FIRST_IS_BEST, f"train.epochs={epochs}", val=val)
    assert run.summary["val"]["loss"] == pytest.approx(loss_of(model, val), abs=1e-6)
    assert run.summary["best"]["value"] == pytest.approx(loss_of(trainer.load_model("a"), val), abs=1e-6)


def over_boxes(model, batch, state):
    boxes = 1 + 8 * batch[1]
    return Outcome.of_mean((model(batch[0]).square().sum(1) * boxes).sum() / boxes.sum(), len(boxes))


def over_the_right_count(model, batch, state):
    return Outcome.of_mean(over_boxes(model, batch, state).loss / len(batch[1]), (1 + 8 * batch[1]).sum())


def against_the_batch(model, batch, state):
    vectors = model(batch[0])
    return cross_entropy(vectors @ vectors.T, torch.arange(len(vectors)), reduction="sum"), len(vectors)


@pytest.mark.parametrize(("task", "is_told"), [(over_boxes, 1), (against_the_batch, 1), (over_the_right_count, 0)])
def test_a_loss_that_depends_on_its_micro_batch_is_told_at_the_start(task, is_told, capsys):
    fit(net(nn.Dropout(0.5), nn.BatchNorm1d(8)), task=task)
    assert ["depend on the number of ranks" in line for line in warnings(capsys)] == [True] * is_told


@pytest.mark.parametrize("usual", ["chrf", "miou", "map", "accuracy"])
def test_best_goes_by_the_usual_metric(usual):
    assert monitored_tag(Config(), {"val/loss": 1, "val/f1": 1, f"val/{usual}": 1}) == f"val/{usual}"


def test_a_few_rows_with_nan_do_not_pass_for_a_finished_run():
    train = points(400)
    for place in range(0, 400, 100):
        train[place] = (torch.full((4,), math.nan), train[place][1])
    with pytest.raises(JobError, match=r"not finite in 3 of \d+ steps.*max_skipped_share"):
        fit(net(), train=train)
    assert fit(net(), "train.max_skipped_share=0.1", train=train).summary["status"] == "finished"


class Damaged:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        if index % 4 == 0:
            raise UnreadableSample(f"sample {index}: damaged")
        return torch.full((4,), index / 32), index % 2


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_large_share_of_a_small_split_may_not_be_unreadable(split):
    with pytest.raises(UserError, match="max_unreadable_share"):
        fit(net(), **{split: Damaged()})


def test_a_score_that_json_could_not_hold_is_shown_as_nan():
    assert format_metrics({"loss": None, "count": 3}) == "loss nan, count 3"


def test_another_monitor_chooses_among_the_checkpoints_that_were_scored(capsys):
    words = ("checkpoint.every_steps=3", "checkpoint.keep=9")
    fit(net(), *words, val=points(16, 1))
    fit(net(), *words, "train.epochs=3", "train.monitor=val/loss", "train.monitor_mode=max", val=points(16, 1))
    assert "of the checkpoints that are kept, step 4 has the highest" in "".join(capsys.readouterr())

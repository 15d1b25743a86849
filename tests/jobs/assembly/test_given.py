"""What a user hands over has its usual effect, or gets a message that names it."""

import multiprocessing
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import CUSTOM, ForkedJob, contents, step_reached, summary
from small_fits import assert_same, fit, net, points
from torch import nn
from torch.utils.data import ChainDataset, ConcatDataset, Dataset, IterableDataset, Subset, default_collate

import trainer
from trainer.errors import UserError


def scaled(samples):
    inputs, labels = default_collate(samples)
    return 10 * inputs, labels


def test_predict_collates_as_the_run_did_and_a_collate_that_cannot_apply_is_refused():
    fit(model := net(), collate=scaled)
    rows = trainer.predict("a", points(5), weights="last")
    expected = model(scaled(points(5))[0]).softmax(1).amax(1)
    assert [row["probability"] for row in rows] == pytest.approx(expected.tolist(), abs=1e-5)
    with pytest.raises(UserError, match="run's collate function cannot take these samples"):
        trainer.predict("a", [inputs for inputs, _ in points(5)])
    with pytest.raises(UserError, match="collate is for the samples of a dataset"):
        trainer.evaluate("a", collate=scaled)
    Path("a/data.collate.pickle").unlink()
    with pytest.raises(UserError, match="given its collate function by a Python call"):
        trainer.evaluate("a", points(5))


@pytest.mark.parametrize("word", ["+model.width=3", "model=convnet", "data.train._target_=a.B", "+data.train.size=3"])
def test_a_setting_for_a_given_object_is_refused(word):
    with pytest.raises(UserError, match="has no effect"):
        fit(net(), word)


class Scaled(Dataset):
    def __init__(self, seed=0, factor=1.0):
        (self.inputs, self.labels), self.factor, self.reads = default_collate(points(32, seed)), factor, 0

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        self.reads += 1
        return self.factor * self.inputs[index], self.labels[index]


def test_a_used_folder_takes_only_a_continuation(capsys):
    fit(net(), train=(data := Scaled()), val=points(9, 1))
    before, others = contents("a"), [(net(nn.ReLU()), 0, 1, "another model"), (net(), 2, 1, "other training data")]
    for model, train, val, cause in [*others, (net(), 0, 3, "other validation data")]:
        with pytest.raises(UserError, match=cause):
            fit(model, train=Scaled(train), val=points(9, val))
        assert torch.equal(model[0].weight, net()[0].weight) and contents("a") == before
    fit(net(), "train.epochs=3", train=data, val=points(9, 1))
    assert "changed: data" not in capsys.readouterr().out
    fit(net(), "train.epochs=4", train=Scaled(factor=2.0), val=points(9, 1))
    assert "changed: data.train: factor" in capsys.readouterr().out


def test_a_finished_run_names_another_task_and_has_its_scores(capsys):
    def weighted(weight):
        return lambda model, batch, state: (weight * model(batch[0]).square().sum(), len(batch[1]))

    scores = fit(net(), val=points(9, 1), task=weighted(0.1)).summary["val"]
    again = fit(net(), val=points(9, 1), task=weighted(0.5)).summary["val"]
    assert "changed: task: weight" in capsys.readouterr().out and again["loss"] == pytest.approx(5 * scores["loss"])
    assert trainer.evaluate("a", points(9, 1), weights="last")["val"] == again


def test_tokens_that_nothing_pads_are_refused():
    with pytest.raises(UserError, match="no tokenizer to pad them"):
        fit(net(), train=[{"input_ids": [1, 2, 3, 4], "label": 0}] * 8)


def test_a_datasets_collate_fn_makes_its_batches():
    data = Scaled()
    data.collate_fn = scaled
    fit(own := net(), train=Subset(data, range(len(data))))
    fit(named := net(), train=Scaled(), collate=scaled, run="b")
    fit(plain := net(), train=Scaled(), run="c")
    assert_same(own, named)
    assert not torch.equal(next(own.parameters()), next(plain.parameters()))


def test_keys_reach_a_forward_that_takes_any_and_what_the_loss_would_lack_is_refused():
    class Open(nn.Linear):
        def forward(self, x, names=None, **more):
            seen.update(more, names=names)
            return super().forward(x), self.weight.sum()

    seen, data = {}, [{"x": x, "label": y, "weight": 1.0, "names": "n"} for x, y in points()]
    with pytest.raises(UserError, match="output 1 looks like a loss"):
        fit(Open(4, 2), train=data)
    fit(Open(4, 2), "task.ignore_extras=true", train=data, run="b")
    assert seen["names"] == ["n"] * 8 and seen["weight"].shape == (8,)
    with pytest.raises(UserError, match="weight would not be used"):
        fit(net(), train=data, run="c")
    fit(net(), train=[{"x": x, "label": y, "index": 3} for x, y in points()], run="d")


class WithMembers(Scaled):
    sample_weights = np.arange(32.0) % 2  # only the odd samples are drawn

    def collate_samples(self, samples):
        return scaled(samples)

    def __getitem__(self, index):
        assert index % 2
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: Subset(Subset(data, range(32)), range(32)),
        lambda data: ConcatDataset([Subset(data, range(11)), Subset(data, range(11, 32))]),
    ],
)
def test_a_datasets_members_work_behind_torchs_wrappers(wrap):
    fit(bare := net(), train=WithMembers())
    fit(wrapped := net(), train=wrap(WithMembers()), run="b")
    assert_same(wrapped, bare)


def test_what_a_wrapper_cannot_pass_on_is_refused():
    with pytest.raises(UserError, match="cannot pass on the collate_samples"):
        fit(net(), train=ConcatDataset([WithMembers(), Scaled()]))
    first, second = Scaled(), Scaled(1)
    first.classes, second.classes = ["a", "b"], ["b", "a"]
    with pytest.raises(UserError, match="the label 0 means b"):
        fit(net(), train=ConcatDataset([first, second]))


class Told(Scaled):
    def set_epoch(self, epoch):
        self.factor = 1.0 + epoch


def test_the_parts_of_a_chain_learn_the_pass():
    class Part(IterableDataset):
        def set_epoch(self, epoch):
            told.append(epoch)

        def __iter__(self):
            return iter(points(8))

    told = []
    fit(net(), "train.steps_per_epoch=3", train=ChainDataset([Part(), Part()]))
    assert {0, 1, 2} <= set(told)


def test_a_prompt_is_taken_as_it_is():
    Path("t.txt").write_text("hello she said\n" * 200)
    words = ["experiment=ptb", "data.root=t.txt", "train.max_steps=1", "train.precision=fp32", "run.dir=a"]
    with ForkedJob(words) as job:
        job.finish().ok()
    for prompt in ('"Hello," she said', "'tis ${not} a key", "null"):
        assert trainer.predict("a", prompt, overrides=["predict.tokens=1"])[0]["text"].startswith(prompt)


def test_fit_leaves_the_start_method_open():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    try:
        fit(net(), "data.workers=1")
        assert multiprocessing.get_start_method(allow_none=True) is None
    finally:
        multiprocessing.set_start_method(before, force=True)


def test_a_sweep_hears_a_signal_after_a_job_has_diverged():
    words = [*CUSTOM, "--multirun", "optimizer.lr=1e38,0.1,0.2", "train.epochs=10000", "train.max_skipped_steps=1"]
    with ForkedJob([*words, "run.dir=s"]) as job:
        job.wait_for(lambda: step_reached("s/optimizer.lr=0.1"))
        job.process.terminate()
        result = job.finish()
    assert "diverged" in result.output and result.code == 128 + signal.SIGTERM
    assert summary("s/optimizer.lr=0.1")["status"] == "interrupted" and not Path("s/optimizer.lr=0.2").exists()


def test_a_state_dict_is_found_under_any_one_key():
    fit(trained := net())
    torch.save({"net": trained.state_dict(), "epoch": 3, "acc": torch.tensor(0.9)}, "one.pt")
    assert_same(trainer.load_model("a", "one.pt"), trained)
    torch.save({"G": trained.state_dict(), "D": trained.state_dict()}, "two.pt")
    with pytest.raises(UserError, match="under each of G, D"):
        trainer.load_model("a", "two.pt")

"""WholeBatch, Phase, frozen, named sets, mixtures, and what hooks are offered. test_promises.py has their weights."""

import json
import random
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import generated
import hub_models
import numpy as np
import pytest
import research
import torch
from harness import checkpoint, in_own_process, metrics, summary
from inprocess import here
from planted import Net, Points
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import trainer
from trainer.errors import Diverged, UserError
from trainer.loader.order import MixedOrder
from trainer.models.hub.pooling import write_pooling
from trainer.protocols import Outcome, Phase, WholeBatch
from trainer.report.pictures import as_picture

PLAIN = [
    "devices=cpu",
    "train.epochs=1",
    "optimizer=sgd",
    "optimizer.lr=0.1",
    "schedule=constant",
    "train.batch_size=20",
]
OWN = random.Random(0)  # the trainer cannot seed it


def fit(*overrides, model=None, train=None, val=None, **more):
    return trainer.fit(model or Net(), train or Points(), val, overrides=[*PLAIN, *overrides], **more)


def test_whole_batch_gives_the_gradient_of_the_loss_that_it_saw_under_dropout():
    """The loss's own arguments show which units were dropped, so the gradient can be worked out from them."""
    seen, points = [], torch.randn(20, 4)

    def loss(rows, inputs):
        seen.append((rows.detach(), inputs.detach()))
        return (rows @ rows.T).logsumexp(1).sum(), len(rows)

    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Dropout())
    weight = model[0].weight.detach().clone().requires_grad_()
    task = WholeBatch(lambda model, batch: (model(batch), batch), loss)
    fit("train.micro_batch_size=3", model=model, train=list(points), task=task)
    ((rows, inputs),) = seen
    (loss(2 * (inputs @ weight.T) * (rows != 0), inputs)[0] / 20).backward()
    torch.testing.assert_close(model[0].weight, weight - 0.1 * weight.grad)


def test_whole_batch_validates_in_groups_of_the_batch_size_whatever_the_micro_batches():
    task, model, val = research.whole_batch(), Net(), Points(47, 1)
    scores = fit("train.micro_batch_size=3", model=model, val=val, task=task).summary["val"]
    groups = zip(val.inputs.split(20), val.labels.split(20), strict=True)
    assert scores["loss"] == pytest.approx(sum(task(model, group, None)[0].item() for group in groups) / 47)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (WholeBatch(lambda m, b: torch.cat([m(b[0])] * 2), lambda x: (x.sum(), 1)), "a row for each sample"),
        (WholeBatch(lambda m, b: (m(b[0]), b[1]), lambda x, y: (functional.cross_entropy(x, y), len(x))), "is a mean"),
        (WholeBatch(lambda m, b: m(b[0]) * OWN.uniform(1, 9), lambda x: (x.sum(), 1)), "run again"),
        ([Phase("a", research.agreeing, "out.*")], "no phase trains hidden.weight"),
        ([Phase("a", research.agreeing, "critic.*")], "phase a: the pattern critic"),
        ([Phase("a", research.agreeing, every=2)], "some steps would train nothing"),
        ([Phase("a", research.agreeing, optimizer={"rl": 1})], "has no key rl"),
        ([Phase("a", research.agreeing, optimizer={"betas": [0.5, 0.9]})], "betas means nothing to optimizer=sgd"),
        ([Phase("a", lambda m, b, s: (functional.cross_entropy(m(b[0]), b[1]), len(b[1])))], "is a mean"),
        ([Phase("a", research.agreeing)] * 2, "a name of its own"),
        ([Phase("a", research.agreeing, [*Net().parameters()])], "takes patterns"),
    ],
)
def test_a_mistake_in_a_task_is_named(task, cause):
    with pytest.raises(UserError, match=cause):
        fit("train.micro_batch_size=5", task=task)


def clip(a, b, reduction):
    both = (functional.cross_entropy(s, torch.arange(len(a)), reduction=reduction) for s in (a @ b.T, b @ a.T))
    return (next(both) + next(both)) / 2


def simclr(a, b, reduction):
    views = functional.normalize(torch.cat([a, b]))
    scores = (views @ views.T / 0.1).masked_fill(torch.eye(len(views), dtype=bool), -torch.inf)
    each = -scores.log_softmax(1).diagonal(len(a))
    return each.mean() if reduction == "mean" else each.sum()


def barlow_twins(a, b):
    a, b = ((each - each.mean(0)) / each.std(0) for each in (a, b))
    return (a.T @ b / len(a) - torch.eye(a.shape[1])).square().sum()


def siglip(a, b):
    return -functional.logsigmoid((2 * torch.eye(len(a)) - 1) * (a @ b.T)).sum() / len(a)


def two_views(loss):
    return WholeBatch(lambda model, batch: (model(batch[0]), model(batch[0] + 0.3)), loss)


@pytest.mark.parametrize("loss", [clip, simclr])
@pytest.mark.parametrize("size", [5, 20])
def test_a_whole_batch_loss_that_is_off_by_the_batch_size_is_refused(loss, size):
    with pytest.raises(UserError, match="is a mean"):
        fit(f"train.micro_batch_size={size}", task=two_views(lambda a, b: (loss(a, b, "mean"), len(a))))
    with pytest.raises(UserError, match="is a sum"):
        fit(f"train.micro_batch_size={size}", task=two_views(lambda a, b: Outcome.of_mean(loss(a, b, "sum"), len(a))))


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, b: (clip(a, b, "sum"), len(a)),
        lambda a, b: (simclr(a, b, "sum") / 2, len(a)),
        lambda a, b: Outcome.of_mean(simclr(a, b, "mean"), len(a)),
        lambda a, b: Outcome.of_mean(barlow_twins(a, b), len(a)),
        lambda a, b: Outcome.of_mean(siglip(a, b), len(a)),
        lambda a, b: (clip(a, b, "mean") * (len(a) / 2), len(a), {"cosine": torch.cosine_similarity(a, b).sum()}),
    ],
)
def test_a_right_whole_batch_loss_gets_no_complaint(loss, capsys):
    assert fit(task=two_views(loss)).summary["status"] == "finished"
    assert "a mean" not in "".join(capsys.readouterr())


def test_a_whole_batch_metric_that_is_a_mean_is_warned_of(capsys):
    fit(task=two_views(lambda a, b: (clip(a, b, "sum"), len(a), {"cosine": torch.cosine_similarity(a, b).mean()})))
    assert "cosine seems to be a mean" in "".join(capsys.readouterr())


@in_own_process
def test_ten_times_the_batch_needs_no_more_activations():
    import resource

    def peak(size):
        model = nn.Sequential(nn.Linear(2, 50_000), nn.Tanh(), nn.Linear(50_000, 2))
        task = WholeBatch(lambda model, batch: model(batch[0]), lambda rows: ((rows @ rows.T).logsumexp(1).sum(), size))
        points = torch.utils.data.TensorDataset(torch.randn(size, 2))
        fit(f"train.batch_size={size}", "train.micro_batch_size=10", model=model, train=points, task=task)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    small = peak(200)
    assert peak(2000) - small < 100  # in MB; the loss has tables of 16, and all activations would be tables of 400


def test_a_phase_that_is_not_finite_is_skipped_alone_and_each_is_logged_by_name():
    def failing(model, batch, state):
        return Outcome(model(batch[0]).sum() * torch.nan, len(batch[0]))

    model, phases = Net(), [Phase("a", research.agreeing, "out.*"), Phase("b", failing, "hidden.*", every=9)]
    run = fit(model=model, task=phases)
    assert torch.equal(model.hidden.weight, Net().hidden.weight) and not torch.equal(model.out.weight, Net().out.weight)
    assert run.summary["skipped_steps"] == 1
    run = fit(model=model, val=(val := Points(9, 1)), task=research.phases())
    assert {"train/a/loss", "train/b/loss", "train/b/lr"} <= metrics(run.dir)[0].keys()
    assert run.summary["val"]["b/loss"] == pytest.approx(model(val.inputs).square().mean().item())


def test_a_phase_that_is_never_finite_ends_the_job_though_the_others_go_on():
    def failing(model, batch, state):
        return model(batch[0]).sum() * torch.nan, len(batch[0])

    phases = [Phase("a", research.agreeing, "out.*"), Phase("b", failing, "hidden.*", every=2)]
    with pytest.raises(Diverged, match="phase b was not finite in 3 steps"):
        fit("run.dir=a", "train.epochs=3", "train.max_skipped_steps=3", task=phases)
    assert "train/a/loss" in metrics("a")[0] and "train/b/loss" not in metrics("a")[0]


def test_a_continued_run_tells_of_a_changed_phase(capsys):
    for epochs, rate in ((1, 0.1), (2, 0.2)):
        fit("run.dir=a", f"train.epochs={epochs}", task=[Phase("a", research.agreeing, optimizer={"lr": rate})])
    assert "differs from it in task: phase a" in "".join(capsys.readouterr())


@pytest.mark.parametrize("moment", ["on_start", "after_step", "after_validation"])
def test_a_frozen_teacher_that_changes_is_refused(moment):
    task = research.Distillation()
    hook = SimpleNamespace(**{moment: lambda run: task.teacher[0].weight.data.mul_(0.999)})
    with pytest.raises(UserError, match="frozen teacher has changed"):
        fit(task=task, hooks=[hook])


def test_a_frozen_teacher_is_not_saved_and_another_is_refused():
    fit("run.dir=a", task=research.Distillation())
    assert checkpoint("a")["task"] is None
    (other := research.Distillation()).teacher[0].weight.data += 1
    with pytest.raises(UserError, match="frozen teacher has other weights"):
        fit("run.dir=a", "train.epochs=2", task=other)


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


def test_images_are_logged_in_the_layouts_that_people_have():
    grey, colour = torch.rand(4, 1, 6, 5), torch.rand(4, 3, 6, 5)
    assert as_picture(grey[:, 0]) == as_picture(list(grey)) == as_picture(grey)
    assert as_picture(colour.permute(0, 2, 3, 1).numpy()) == as_picture(colour)
    assert as_picture(colour[0].permute(1, 2, 0)) == as_picture(colour[0])
    with pytest.raises(UserError, match="1 or 3 channels"):
        as_picture(torch.rand(4, 7, 6, 5))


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


def test_unfreezing_counts_epochs():
    changed = []

    class Watcher:
        def after_step(self, run):
            changed.append(not torch.equal(run.model.hidden.weight, Net().hidden.weight))

    fit("train.epochs=2", "optimizer.unfreeze=[{match:hidden.*,after_epochs:1}]", hooks=[Watcher()])
    assert changed == [False] * 4 + [True] * 4


def test_an_unfreezing_that_never_comes_is_warned_of(capsys):
    fit("optimizer.unfreeze=[{match:hidden.*,after_epochs:1}]")
    assert "ends after 4 steps, before hidden.* is trained" in "".join(capsys.readouterr())


def test_a_hook_can_borrow_the_averaged_weights():
    seen = []

    class Sampler:
        def after_step(self, run):
            with run.evaluating(averaged=True) as model:
                seen.append((model.out.weight.clone(), model.training, torch.is_grad_enabled(), run.device))
            assert run.model.training

    saved = checkpoint(fit("train.ema_decay=0.5", hooks=[Sampler()]).dir)
    assert torch.equal(seen[-1][0], saved["averaged"]["out.weight"]) and seen[-1][1:] == (
        False,
        False,
        torch.device("cpu"),
    )
    assert torch.equal(saved["model"]["out.weight"], checkpoint(fit().dir)["model"]["out.weight"])


@pytest.mark.parametrize("task", [None, lambda model, batch, state: (model(*batch[:2]).square().sum(), len(batch[0]))])
def test_predict_gives_a_model_all_of_its_inputs(task):
    model, rows = nn.Bilinear(2, 3, 2), [(torch.randn(2), torch.randn(3), number % 2) for number in range(5)]
    run = fit(model=model, train=rows, task=task)
    for given in (rows, [row[:2] for row in rows]):
        found = trainer.predict(run.dir, given, overrides=["devices=cpu"])
        for row, (first, second, _) in zip(found, rows, strict=True):
            scores = model(first, second)
            assert row.get("output_1", row.get("probability")) == pytest.approx(
                (scores[0] if task else scores.softmax(0).max()).item(), rel=1e-4
            )


class Masked(nn.Linear):
    def forward(self, inputs, mask=None):
        return super().forward(inputs if mask is None else inputs * mask)


def test_predict_gives_an_optional_input_by_its_name_and_else_warns(capsys):
    model, rows = Masked(3, 1), [{"inputs": torch.randn(3), "mask": torch.tensor([1, 0, 1])} for _ in range(5)]
    run = fit(model=model, train=rows, task=lambda model, batch, state: (model(**batch).sum(), len(batch["mask"])))
    found = trainer.predict(run.dir, rows, overrides=["devices=cpu"])
    assert [row["output"] for row in found] == pytest.approx([model(**row).item() for row in rows], rel=1e-4)
    assert "keeps its default" not in "".join(capsys.readouterr())
    trainer.predict(run.dir, [tuple(row.values()) for row in rows], overrides=["devices=cpu"])
    assert "the model's mask keeps its default" in "".join(capsys.readouterr())


EMBEDDINGS = "experiment=embeddings", "model.name=bert", "data.input=q", "data.target=p", "data.val_fraction=0"


def test_embeddings_cut_texts_where_sentence_transformers_does():
    from sentence_transformers import SentenceTransformer

    hub_models.bert()
    write_pooling(Path("bert"), "mean", 16, max_length=6)
    texts = [f"{text} " * 3 for text, _ in hub_models.rows(8)]
    hub_models.write_csv("t.csv", list(zip(texts[:4], texts[4:], strict=True)), "qp")
    here(*EMBEDDINGS, "data.train=t.csv", "train.precision=fp32", "run.dir=a")
    here("run.dir=a", "command=export", "output=out/")
    model, predicted = (
        SentenceTransformer("out", device="cpu"),
        trainer.predict("a", "t.csv", overrides=["devices=cpu"]),
    )
    assert model.max_seq_length == 6
    np.testing.assert_allclose([row["vector"] for row in predicted], model.encode(texts[:4]), atol=1e-5)


def test_labelled_pairs_and_lists_of_matches_are_named(capsys):
    hub_models.bert()
    hub_models.write_csv("t.csv", [("a", "b", 1), ("c", "d", 0)], ("q", "p", "Label"))
    here(*EMBEDDINGS, "data.train=t.csv")
    assert "Label of t.csv is not used, so every row counts as a match" in "".join(capsys.readouterr())
    with pytest.raises(UserError, match="Labelled or scored pairs"):
        here(*EMBEDDINGS, "data.train=t.csv", "data.input=[q,p]", "data.target=Label")
    Path("t.jsonl").write_text(json.dumps({"q": "a", "p": ["b", "c"]}))
    with pytest.raises(UserError, match="each match a row of its own"):
        here(*EMBEDDINGS, "data.train=t.jsonl")


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_embeddings_are_ranked_over_the_whole_set_and_exported_for_sentence_transformers(pooling):
    from sentence_transformers import SentenceTransformer

    hub_models.bert()
    texts = [text for text, _ in hub_models.rows(60)]
    hub_models.write_csv("t.csv", rows := [(texts[n], texts[20 + n // 2], texts[40 + n]) for n in range(20)], "qpn")
    job = (
        "experiment=embeddings",
        "data.train=t.csv",
        "data.val=t.csv",
        "data.input=q",
        "data.target=[p,n]",
        "train.precision=fp32",
    )
    here(*job, "model.name=bert", f"task.pooling={pooling}", "train.batch_size=8", "optimizer.lr=0.003", "run.dir=a")
    here("run.dir=a", "command=export", "output=out/")
    model, candidates = SentenceTransformer("out", device="cpu"), [*texts[20:30], *texts[40:]]
    vectors = model.encode(texts[:20])
    order = (-vectors @ model.encode(candidates).T).argsort(1).tolist()
    ranks = np.array([1 + found.index(candidates.index(row[1])) for found, row in zip(order, rows, strict=True)])
    scores = summary("a")["val"]
    assert (scores["mrr"], scores["recall_at_10"]) == pytest.approx(((1 / ranks).mean(), (ranks <= 10).mean()))
    predicted = [row["vector"] for row in trainer.predict("a", "t.csv", overrides=["devices=cpu"])]
    np.testing.assert_allclose(predicted, vectors, atol=1e-5)
    here(*job, "model.name=out", "train.batch_size=8", "command=evaluate", "output=again.json")
    assert json.loads(Path("again.json").read_text())["val"] == pytest.approx(scores, abs=1e-5)

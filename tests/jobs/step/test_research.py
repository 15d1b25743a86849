"""WholeBatch, Phase and frozen. test_promises.py has their weights."""

import random
from types import SimpleNamespace

import pytest
import research
import torch
from harness import checkpoint, in_own_process, metrics
from planted import Net, Points
from research_fit import fit
from torch import nn
from torch.nn import functional

from trainer.errors import Diverged, UserError
from trainer.protocols import Outcome, Phase, WholeBatch

OWN = random.Random(0)  # the trainer cannot seed it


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
        ([Phase("a", research.agreeing, optimizer={"name": "lion"})], "must be sgd or adamw"),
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


def test_a_phase_takes_parameter_groups_as_the_job_does():
    groups = {"groups": [{"match": "out.*", "lr": 0.5}]}
    fit(model=(phased := Net()), task=[Phase("a", research.agreeing, optimizer=groups)])
    fit("optimizer.groups=[{match:out.*,lr:0.5}]", model=(plain := Net()), task=research.agreeing)
    torch.testing.assert_close(phased.state_dict(), plain.state_dict())


def test_a_continued_run_tells_of_a_changed_phase(capsys):
    for epochs, rate in ((1, 0.1), (2, 0.2)):
        fit("run.dir=a", f"train.epochs={epochs}", task=[Phase("a", research.agreeing, optimizer={"lr": rate})])
    assert "changed: task: phase a" in "".join(capsys.readouterr())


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

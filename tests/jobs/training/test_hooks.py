"""What hooks and tasks may change in training, and what they cannot change by accident."""

import copy
from types import SimpleNamespace

import pytest
import torch
from harness import checkpoint
from small_fits import assert_same, fit, net, points
from torch import nn
from torch.nn import functional

import trainer
from trainer.errors import Diverged, UserError
from trainer.protocols import Outcome


def hook(**moments):
    return [SimpleNamespace(**moments)]


def summed(model, batch, state):
    return functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


def with_teacher():
    """Its second norm is frozen."""
    model = net(nn.BatchNorm1d(8), nn.BatchNorm1d(8))
    model[2].requires_grad_(False).eval()
    return model


SLIPS = {
    "a forward pass": lambda run: run.model(torch.ones(3, 4)),
    "eval and no train": lambda run: run.model.eval(),
    "eval and train": lambda run: run.model.eval().train(),
    "a forward pass in training mode": lambda run: run.model.train()(torch.rand(3, 4)),
    "a backward pass": lambda run: run.model(torch.rand(3, 4)).sum().backward(),
}


@pytest.mark.parametrize("moment", ["on_start", "after_step", "after_validation"])
def test_a_hook_that_only_looks_changes_nothing(moment):
    fit(alone := with_teacher(), val=points(9, 1))
    for number, slip in enumerate(SLIPS.values()):
        fit(watched := with_teacher(), val=points(9, 1), hooks=hook(**{moment: slip}), run=f"b{number}")
        assert_same(watched, alone)


def test_a_hook_sees_the_stated_mode():
    seen = {}
    moments = ("on_start", "after_step", "after_validation")
    notes = {name: lambda run, name=name: seen.update({name: run.model[1].training}) for name in moments}
    fit(with_teacher(), val=points(9, 1), hooks=hook(**notes))
    assert seen == {"on_start": True, "after_step": True, "after_validation": False}


def test_the_mode_of_a_part_lasts_and_survives_a_stop():
    hooks = hook(after_step=lambda run: run.step == 2 and run.model[1].eval())
    fit(with_teacher(), "train.max_steps=3", hooks=hooks)
    fit(model := with_teacher(), "train.max_steps=null", hooks=hooks)
    assert model[1].num_batches_tracked == 2 and model[2].num_batches_tracked == 0


def test_a_hook_may_estimate_the_statistics_anew():
    batches = [torch.rand(5, 4) for _ in range(3)]
    hooks = hook(after_step=lambda run: run.step == 8 and torch.optim.swa_utils.update_bn(batches, run.model))
    fit(model := net(nn.BatchNorm1d(8)), hooks=hooks)
    torch.testing.assert_close(model[1].running_mean, model[0](torch.cat(batches)).mean(0))


def test_on_start_does_not_freeze_again_what_a_later_step_has_thawed():
    hooks = hook(
        on_start=lambda run: run.model[0].requires_grad_(False),
        after_validation=lambda run: run.step == 4 and run.model.requires_grad_(True),
    )
    words = {"val": points(9, 1), "hooks": hooks}
    fit(net(), "train.max_steps=4", **words)
    assert torch.equal(checkpoint("a")["model"]["0.weight"], net()[0].weight)
    fit(continued := net(), "train.max_steps=null", **words)
    fit(unbroken := net(), run="b", **words)
    assert_same(continued, unbroken)
    assert not torch.equal(unbroken[0].weight, net()[0].weight)


def test_a_parameter_that_the_task_thaws_is_trained_and_a_new_one_is_refused():
    def thawing(model, batch, state):
        model[0].requires_grad_(True)
        return summed(model, batch, state)

    model = net()
    model[0].requires_grad_(False)
    fit(model, task=thawing)
    assert not torch.equal(model[0].weight, net()[0].weight)
    with pytest.raises(UserError, match=r"new parameter 3\.weight"):
        fit(net(), hooks=hook(after_step=lambda run: run.step == 6 and run.model.append(nn.Linear(2, 2))), run="b")
    with pytest.raises(UserError, match="none is left to train"):
        fit(net(), hooks=hook(after_step=lambda run: run.model.requires_grad_(False)), run="c")


def test_a_task_that_scores_in_training_mode_leaves_no_trace():
    def task(model, batch, state):
        return summed(model.train(), batch, state)

    fit(scored := net(nn.BatchNorm1d(8)), val=points(16, 1), task=task)
    fit(alone := net(nn.BatchNorm1d(8)), run="b")
    assert_same(scored, alone)


def test_a_task_that_leaves_the_model_in_eval_mode_finds_it_training_again():
    def task(model, batch, state):
        outcome = summed(model, batch, state)
        model.eval()
        return outcome

    fit(left := net(nn.BatchNorm1d(8)), task=task)
    fit(usual := net(nn.BatchNorm1d(8)), run="b")
    assert_same(left, usual)


def test_a_frozen_teacher_stays_in_eval_mode():
    fit(model := with_teacher().eval())
    assert [int(norm.num_batches_tracked) for norm in model[1:3]] == [8, 0]


@pytest.mark.parametrize("call", [trainer.evaluate, trainer.predict])
def test_evaluate_and_predict_leave_a_given_model_as_it_was(call):
    fit(with_teacher())
    before = copy.deepcopy(model := with_teacher())
    assert call("a", points(4), model=model) == call("a", points(4))
    assert_same(model, before)
    assert [module.training for module in model] == [True, True, False, True]


class Distilling:
    """A plain class, whose teacher follows the student."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.networks, self.calls = {"teacher": nn.Linear(4, 2)}, 0

    def __call__(self, model, batch, state):
        output = model(batch[0])
        with torch.no_grad():
            self.calls += model.training
            self.networks["teacher"].bias.lerp_(output.mean(0), 0.1 * model.training)
            target = self.networks["teacher"](batch[0]) / (1 + self.calls)
        return Outcome(functional.mse_loss(output, target, reduction="sum"), len(output))

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_the_state_of_a_plain_task_is_saved():
    fit(unbroken := net(), task=Distilling(0), run="b")
    fit(net(), "train.max_steps=3", task=Distilling(0))
    fit(continued := net(), "train.max_steps=null", task=Distilling(1))
    assert_same(continued, unbroken)


def test_a_plain_tasks_network_with_gradients_is_refused_and_a_changing_number_is_saved():
    head = nn.Linear(2, 2)
    with pytest.raises(UserError, match=r"head\.weight, head\.bias gets a gradient"):
        fit(net(), task=lambda model, batch, state: summed(lambda x: head(model(x)), batch, state))

    class Counting:
        def __init__(self):
            self.calls = 0

        def __call__(self, *arguments):
            self.calls += 1
            return summed(*arguments)

    fit(net(), "train.max_steps=3", task=Counting(), run="b")
    fit(net(), "train.max_steps=null", task=(task := Counting()), run="b")
    assert task.calls == 8


def test_attributes_that_a_hook_sets_survive_a_stop_and_reach_evaluate():
    class Weighted:
        def __init__(self):
            self.weight = 1.0

        def __call__(self, *arguments):
            loss, count = summed(*arguments)
            return self.weight * loss, count

        def after_step(self, run):
            if run.step == 2:
                self.weight, run.model[1].momentum = 0.1, 0.9

    for run, steps in (("a", 3), ("a", 8), ("b", 8)):
        task, model = Weighted(), net(nn.BatchNorm1d(8))
        scores = fit(model, f"train.max_steps={steps}", val=points(9, 1), task=task, hooks=[task], run=run).summary
    assert_same(trainer.load_model("a", "last"), model)
    assert trainer.evaluate("a", points(9, 1), weights="last")["val"] == scores["val"]


class Centred(nn.Module):
    def __init__(self, reads_it):
        super().__init__()
        self.reads_it = reads_it
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("mask", torch.tensor(-torch.inf))

    def forward(self, model, batch, state):
        self.centre.add_(batch[0][:, 0].mean())
        loss, count = summed(model, [batch[0].nan_to_num(), batch[1]], state)
        return loss + self.centre * self.reads_it if self.reads_it else loss, count


def test_a_tasks_buffer_is_rolled_back_with_a_skipped_step_and_never_saved_as_nan():
    data = [(torch.full((4,), torch.nan), torch.tensor(0)), *points(31)]
    assert fit(net(), train=data, task=(task := Centred(True))).summary["skipped_steps"] == 2
    assert task.centre.isfinite()
    with pytest.raises(Diverged, match="task/centre"):
        fit(net(), train=data, task=Centred(False), run="b")


def test_ranks_get_a_hooks_state_back_and_a_printed_error_hides_nothing(capsys):
    class Counter:
        steps = 0

        def after_step(self, run):
            self.steps += 1
            print(f"error: {run.step}")
            if run.rank == 1 and run.step == 4:  # one rank's change counts for all
                run.model.requires_grad_(True)

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    model, data = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 2)), points()
    first = model[0].weight.clone()
    fit(model, train=data, hooks=[counter := Counter()], ranks=2)
    assert counter.steps == 8 and not torch.equal(model[0].weight, first)
    assert "finished at step 8" in capsys.readouterr().out

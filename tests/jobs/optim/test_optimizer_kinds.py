"""Optimizers and schedulers with conventions of their own, and those that cannot work."""

from pathlib import Path

import pytest
import torch
from small_fits import assert_same, fit, net, points
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from trainer.errors import UserError

HERE = "optimizer._target_=test_optimizer_kinds."
SCHEDULER = ("schedule=custom", "schedule._target_=torch.optim.lr_scheduler.")


class Halved(torch.Tensor):
    """A tensor subclass that holds half of its values, as a low-bit optimizer's moments hold codes."""

    def __new__(cls, half):
        return torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype)

    def __init__(self, half):
        self.half_of_it = half

    def __tensor_flatten__(self):
        return ["half_of_it"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, shape, stride):
        return cls(inner["half_of_it"])

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        return function(*tree_map_only(cls, lambda tensor: 2 * tensor.half_of_it, arguments), **keywords or {})


class LowBit(torch.optim.Optimizer):
    """SGD with a momentum of 0.5. As in torchao, each group's rate is a tensor, and must stay one."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "weight_decay": 0})
        for group in self.param_groups:
            group["lr"] = torch.tensor(group["lr"])

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                moment = self.state[parameter].setdefault("moment", Halved(torch.zeros_like(parameter)))
                moment.half_of_it.mul_(0.5).add_(parameter.grad / 2)
                parameter.sub_(group["lr"].float() * moment)


class Moded(torch.optim.SGD):
    def train(self): ...

    def eval(self): ...


def test_a_tensor_rate_and_a_subclass_in_the_state_survive_a_schedule_and_a_stop():
    warm = "schedule.warmup_steps=4"
    for steps in (3, 8):
        fit(model := net(), "optimizer=custom", f"{HERE}LowBit", "optimizer.lr=0.1", warm, f"train.max_steps={steps}")
    fit(built_in := net(), "optimizer.momentum=0.5", warm, run="b")
    assert_same(model, built_in, 1e-6)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("optimizer=custom", f"{HERE}Moded"), r"has train\(\) and eval\(\)"),
        (("optimizer=custom", "optimizer._target_=torch.optim.Adam", "+optimizer.capturable=true"), "cannot take a"),
        ((SCHEDULER[0], f"{SCHEDULER[1]}OneCycleLR", "+schedule.max_lr=1", "+schedule.total_steps=5"), "ends after 5"),
        ((SCHEDULER[0], f"{SCHEDULER[1]}StepLR", "+schedule.step_size=3", "+schedule.gamma=half"), "in its step 3"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_trained(words, cause):
    with pytest.raises(UserError, match=cause):
        fit(model := net(), *words)
    assert_same(model, net())
    assert not list(Path("a").glob("checkpoints/*"))


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.spare = nn.Parameter(torch.randn(4, 2, dtype=torch.cfloat)), nn.Linear(2, 2)

    def forward(self, inputs):
        return (inputs.cfloat() @ self.weight).abs()


@pytest.mark.parametrize("invariant", [False, True])
def test_complex_parameters_are_trained_and_unused_ones_are_left_alone(invariant):
    words = "optimizer=adamw", "optimizer.lr=0.1", "train.batch_size=32", "distributed.find_unused_parameters=true"
    fit(
        model := Spectral(), *words, "optimizer.weight_decay=0.1", f"train.invariant={invariant}", "train.ema_decay=0.5"
    )
    inputs, labels = torch.utils.data.default_collate(points())
    optimizer = torch.optim.AdamW((plain := Spectral()).parameters(), 0.1, weight_decay=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        functional.cross_entropy(plain(inputs), labels).backward()
        optimizer.step()
    assert_same(model, plain, 1e-5)

"""The schedules that have no row in test_promises.py. They run on the host, so one rank on the CPU shows them."""

import pytest
from comparing import assert_same
from harness import checkpoint
from inprocess import unwatched
from plain_pytorch import Plain
from promise_jobs import TORCH_SCHEDULE, Row
from torch.optim import lr_scheduler as schedulers

SCHEDULES = {
    "constant_schedule": Row(
        "schedule=constant schedule.warmup_steps=10",
        Plain(scheduler=lambda sgd: schedulers.LinearLR(sgd, 0.1, total_iters=9)),
    ),
    "linear_schedule": Row(
        "schedule=linear schedule.final_factor=0.2",
        Plain(scheduler=lambda sgd: schedulers.LinearLR(sgd, 1.0, 0.2, total_iters=15)),
    ),
    # The trainer's cycle ends after the last step and torch's ends in it, so torch's is given one step more.
    "onecycle_schedule": Row(
        "schedule=onecycle schedule.warmup_fraction=0.4 schedule.final_factor=0.01",
        Plain(
            scheduler=lambda sgd: schedulers.OneCycleLR(
                sgd, 0.1, total_steps=16, pct_start=7 / 16, final_div_factor=4, cycle_momentum=False
            )
        ),
    ),
    "step_schedule": Row(
        "schedule=step schedule.every_epochs=1 schedule.gamma=0.5",
        Plain(scheduler=lambda sgd: schedulers.StepLR(sgd, 5, gamma=0.5)),
    ),
    "piecewise_schedule": Row(
        "schedule=piecewise schedule.from_epochs=[2,3] schedule.factors=[0.2,0.6]",
        Plain(
            scheduler=lambda sgd: schedulers.LambdaLR(sgd, lambda step: 1 if step < 5 else 0.2 if step < 10 else 0.6)
        ),
    ),
    "OneCycleLR": Row(
        f"{TORCH_SCHEDULE}OneCycleLR +schedule.max_lr=0.2",
        Plain(scheduler=lambda sgd: schedulers.OneCycleLR(sgd, 0.2, total_steps=15)),
    ),
    "MultiStepLR": Row(
        f"{TORCH_SCHEDULE}MultiStepLR +schedule.milestones=[4,11] +schedule.gamma=0.5",
        Plain(scheduler=lambda sgd: schedulers.MultiStepLR(sgd, [4, 11], gamma=0.5)),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_run_that_stops_in_mid_epoch_gives_the_weights_of_torchs_scheduler(name):
    job = SCHEDULES[name]
    with unwatched():
        job.train("devices=cpu", "train.max_steps=7")
        job.train("devices=cpu", "train.max_steps=null")
    assert_same(checkpoint("run")["model"], job.plain.train()["model"], 1e-5)

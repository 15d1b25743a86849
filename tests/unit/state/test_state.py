"""Parts of the training state, against torch's own classes and exact arithmetic."""

from collections import Counter
from functools import partial

import pytest
import torch
from harness import checkpoint
from torch.optim.lr_scheduler import ChainedScheduler, MultiStepLR

import trainer
from trainer.assembly.modes import evaluation_mode
from trainer.migrations import migrated_checkpoint
from trainer.optim.ema import EMA
from trainer.optim.torch_schedule import TorchSchedule


@pytest.mark.parametrize("saves", [0, 1, 3])
@pytest.mark.parametrize("chained", [False, True])
def test_milestones_that_an_earlier_release_saved_still_lower_the_rate(chained, saves):
    make = partial(MultiStepLR, milestones=[4, 6, 6], gamma=0.5)
    make = partial(ChainedScheduler, schedulers=[make]) if chained else make
    stopped, continued = (TorchSchedule(make, [{"lr": 1.0}], 1, 8) for _ in range(2))
    stopped.at(2)
    saved = stopped.state_dict()
    own = saved["scheduler"]["_schedulers"][0] if chained else saved["scheduler"]
    for _ in range(saves):
        own["milestones"] = Counter(iter(own["milestones"].items()))
    continued.load_state_dict(migrated_checkpoint({"config": {}, "schedule": saved})["schedule"])
    assert [continued.at(step)[0]["lr"] for step in range(3, 8)] == [1, 0.5, 0.5, 0.125, 0.125]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_ema_follows_a_change_that_is_small_for_the_weights_dtype(dtype):
    model = torch.nn.Linear(1, 1, bias=False, dtype=dtype)
    torch.nn.init.constant_(model.weight, 1.0)
    ema = EMA(model, 0.999)
    torch.nn.init.constant_(model.weight, 1.25)
    ema.set_decay(10**6)
    for _ in range(1000):
        ema.update()
    expected = 1.25 - 0.25 * 0.999**1000
    with ema.applied():
        assert model.weight.item() == pytest.approx(expected, abs=0.005)
    assert model.weight.item() == 1.25 and ema.state_dict()["weight"].item() == pytest.approx(expected, abs=1e-4)


def test_an_error_in_validation_leaves_the_model_its_own_weights_and_modes():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Dropout().eval())
    ema = EMA(model, 0.9)
    torch.nn.init.constant_(model[0].weight, 5.0)
    with pytest.raises(KeyError), ema.applied(), evaluation_mode(model):
        raise KeyError
    assert model[0].weight.item() == 5.0 and [module.training for module in model] == [True, False]


def test_a_bf16_models_ema_survives_a_stop_and_loads_in_bf16():
    points = [(torch.full((2,), index / 16, dtype=torch.bfloat16), index % 2) for index in range(16)]
    for run, steps in (("a", 6), ("b", 3), ("b", 6)):
        torch.manual_seed(0)
        words = [f"run.dir={run}", f"train.max_steps={steps}", "train.batch_size=4", "train.ema_decay=0.9"]
        trainer.fit(torch.nn.Linear(2, 2).bfloat16(), points, points, overrides=[*words, "devices=cpu"])
    averaged = checkpoint("a")["averaged"]["weight"]
    assert averaged.dtype == torch.float32 and torch.equal(averaged, checkpoint("b")["averaged"]["weight"])
    loaded = trainer.load_model("b", weights="averaged").weight
    assert loaded.dtype == torch.bfloat16 and torch.equal(loaded, averaged.bfloat16())

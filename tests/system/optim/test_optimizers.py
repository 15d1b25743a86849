"""Any optimizer and scheduler, and runs that are counted in steps."""

from pathlib import Path

import pytest
import scripted
import timm.optim
import torch
from harness import CUSTOM, assert_same_weights, checkpoint, metrics, on_cpu_and_gpu, solo, summary, torchrun


def plain_optimizers(name, parameters):
    if name == "muon":
        matrices, rest = [p for p in parameters if p.ndim == 2], [p for p in parameters if p.ndim != 2]
        return [torch.optim.Muon(matrices, 0.02, weight_decay=0), torch.optim.AdamW(rest, 0.02, weight_decay=0)]
    if name == "sparse":
        return [torch.optim.SparseAdam(parameters[-1:], 0.02), torch.optim.AdamW(parameters[:-1], 0.02, weight_decay=0)]
    make = {
        "rmsprop": lambda: torch.optim.RMSprop(parameters, 0.02, momentum=0.9),
        "adafactor": lambda: torch.optim.Adafactor(parameters, 0.02),
        "lamb": lambda: timm.optim.Lamb(parameters, 0.02, weight_decay=0),
        "temperature": lambda: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    }
    return [make[name]()]


def plain_loop(name, order):
    model, task, inputs, labels = scripted.parts(name)
    parameters = [*model.parameters(), *task.parameters()]
    optimizers = plain_optimizers(name, parameters)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizers[0], 0.05, 10) if name == "rmsprop" else None
    for batch in (batch for epoch in order.split(scripted.SIZE) for batch in epoch.split(16)):
        model.zero_grad()
        task.zero_grad()
        loss, count = task(model, (inputs[batch], labels[batch]), None)
        if loss.isfinite():
            (loss / count).backward()
            norm = torch.cat([parameter.grad.to_dense().flatten() for parameter in parameters]).norm()
            for parameter in parameters:
                parameter.grad *= min(1, 0.5 / (norm + 1e-6))
            for optimizer in optimizers:
                optimizer.step()
        if cycle:
            cycle.step()
    return model, task


@on_cpu_and_gpu
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("ranks", [1, 3])
def test_any_optimizer_gives_a_plain_loops_weights_and_resumes_to_the_same_bytes(ranks):
    solo(*CUSTOM, "+data.train.log=order", "run.dir=logged").ok()
    order = torch.tensor([int(line) for line in Path("order").read_text().split()])
    torchrun(ranks, "optimizers", module="scripted").ok()
    for name in scripted.OPTIMIZERS:
        (model, task), saved = plain_loop(name, order), checkpoint(name)
        assert summary(name)["skipped_steps"] == scripted.EPOCHS
        # Muon orthogonalizes in bf16, where the last bit of a gradient can round the other way.
        close = {"rtol": 0, "atol": 2e-3 if name == "muon" else 2e-5, "msg": lambda text, name=name: f"{name}: {text}"}
        torch.testing.assert_close(saved["model"], dict(model.state_dict()), **close)
        torch.testing.assert_close(saved.get("task") or {}, dict(task.state_dict()), **close)
        for part in ("model", "optimizer", *(["task"] if task.state_dict() else [])):
            assert_same_weights(name, f"{name}-resumed", part=part)
    assert abs(checkpoint("temperature")["task"]["temperature"] - 1) > 1e-3


def test_a_length_in_steps_is_spanned_by_the_schedule_and_validated_on_the_way():
    words = [word for word in CUSTOM if not word.startswith("schedule")]
    words += ["schedule=linear", "optimizer.lr=0.1", "train.steps=8", "train.validate_every_steps=3"]
    solo(*words, "run.dir=a").ok()
    assert [row["train/lr"] for row in metrics("a")] == pytest.approx([0.1 * (1 - step / 8) for step in range(8)])
    scores = {row["step"]: row["val/accuracy"] for row in metrics("a") if "val/accuracy" in row}
    assert list(scores) == [3, 5, 6, 8] and checkpoint("a", "best.pt")["step"] == max(scores, key=scores.get)
    solo(*CUSTOM, "optimizer.lr=0", "train.validate_every_steps=2", "train.patience=2", "run.dir=b").ok()
    assert summary("b")["step"] == 6


@pytest.mark.parametrize(
    ("target", "words"), [("torch.optim.LBFGS", "several passes"), ("torch.optim.RMSprop +optimizer.alpa=1", "alpa")]
)
def test_an_optimizer_that_cannot_work_is_refused(target, words):
    rest = [word for word in CUSTOM if not word.startswith("optimizer")]
    solo(*rest, "optimizer=custom", *f"optimizer._target_={target}".split()).refused(words)


TORCHS = "_target_:torch.optim.lr_scheduler"
PARTS = f"[{{{TORCHS}.ConstantLR,_partial_:true,factor:0.5}},{{{TORCHS}.ExponentialLR,_partial_:true,gamma:0.1}}]"


@pytest.mark.parametrize(
    ("name", "keys", "factors"),
    [
        ("ExponentialLR", ["+schedule.gamma=0.5", "schedule.per=epoch"], [1, 1, 0.5, 0.5, 0.25, 0.25]),
        ("SequentialLR", [f"+schedule.schedulers={PARTS}", "+schedule.milestones=[4]"], [0.5] * 4 + [1, 0.1]),
        # No loss can fall by the threshold, so each epoch after the first is a plateau.
        (
            "ReduceLROnPlateau",
            ["+schedule.patience=0", "+schedule.threshold=0.99", "train.monitor=loss"],
            [1] * 4 + [0.1] * 2,
        ),
    ],
)
def test_schedulers_by_epoch_in_sequence_and_on_plateaus_keep_their_rates_over_a_stop(name, keys, factors):
    schedule = ("schedule=custom", f"schedule._target_=torch.optim.lr_scheduler.{name}", *keys)
    job = [word for word in CUSTOM if word != "schedule=constant"]
    solo(
        *job,
        *schedule,
        "optimizer.lr=0.1",
        "train.steps_per_epoch=2",
        "train.epochs=3",
        "train.max_steps=3",
        "run.dir=a",
    ).ok()
    solo("run.dir=a", "train.max_steps=null").ok()
    assert [row["train/lr"] for row in metrics("a")] == pytest.approx([0.1 * factor for factor in factors])

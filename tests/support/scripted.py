"""Users' scripts that call the trainer from Python. `python -m scripted NAME` runs one."""

import importlib
import math
import sys
import time
from pathlib import Path

import planted
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import trainer
from trainer.protocols import Outcome

SIZE, EPOCHS, POISONED = 70, 2, 7
ON_GPU = [word for word in sys.argv[1:] if "=" in word]  # the overrides that the harness adds
BASE = ("train.batch_size=16", f"train.epochs={EPOCHS}", "schedule=constant", *ON_GPU)


def custom(target, *more):
    return ("optimizer=custom", f"optimizer._target_={target}", "optimizer.lr=0.02", *more)


ONE_CYCLE = ("schedule=custom", "schedule._target_=torch.optim.lr_scheduler.OneCycleLR", "+schedule.max_lr=0.05")
OPTIMIZERS = {
    "rmsprop": custom("torch.optim.RMSprop", "+optimizer.momentum=0.9", *ONE_CYCLE),
    "adafactor": custom("torch.optim.Adafactor"),
    "muon": custom("torch.optim.Muon"),
    "lamb": custom("timm.optim.Lamb"),
    "sparse": custom("torch.optim.SparseAdam"),
    "temperature": ("optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0.9", "optimizer.weight_decay=0"),
}


class Looked(planted.Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.linspace(-1, 1, 120).view(40, 3), freeze=False, sparse=True)

    def forward(self, inputs):
        return super().forward(inputs) + self.table((inputs[:, 0] * 8 + 20).long().clamp(0, 39))


class Tempered(nn.Module):
    def __init__(self, learned):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(())) if learned else 1.0

    def forward(self, model, batch, state):
        # Not a softmax, whose gradient lacks a rank: Muon would fill that in with rounding noise.
        logits, targets = model(batch[0]) / self.temperature, functional.one_hot(batch[1], 3).float()
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum"), len(logits)


def parts(name):
    inputs, labels = planted.points(SIZE, 0)
    inputs[POISONED, 1] = math.nan
    return Looked() if name == "sparse" else planted.Net(), Tempered(name == "temperature"), inputs, labels


def optimizers():
    for name, overrides in OPTIMIZERS.items():
        for folder, last in ((name, "null"), (f"{name}-resumed", 4), (f"{name}-resumed", "null")):
            model, task, inputs, labels = parts(name)
            words = [*BASE, *overrides, "train.clip_norm=0.5", f"train.max_steps={last}", f"run.dir={folder}"]
            trainer.fit(model, TensorDataset(inputs, labels), task=task, overrides=words)


def tags(size, seed):
    inputs = planted.points(size, seed)[0]
    return TensorDataset(inputs, (inputs[:, :3] + inputs[:, 1:4] > 0.5).float())


def masks(size, seed):
    pictures = torch.randn(size, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(pictures, pictures.argmax(1).masked_fill(pictures[:, 0] > 1, 255))


class Segmenter(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 1)

    def forward(self, pictures):
        return {"out": super().forward(pictures)}


class Ranked:
    """Keeps a metric of its own, and has a helper sum and a value for each sample."""

    def __init__(self):
        import torchmetrics

        self.auroc = torchmetrics.AUROC("multiclass", num_classes=3)

    def __call__(self, model, batch, state):
        logits = model(batch[0])
        if not model.training:
            self.auroc.update(logits.softmax(1), batch[1])
        loss = functional.cross_entropy(logits, batch[1], reduction="sum")
        return Outcome(loss, len(logits), {"_helper": logits.sum()}, per_sample={"label": batch[1]})

    def summarize(self, means, per_sample):
        return {"weighted_by_place": float((per_sample["label"] * torch.arange(101)).sum())}


AUROC = "+metrics.auroc={_target_:torchmetrics.AUROC,task:multiclass,num_classes:3}"


def metrics():
    words, points = [*BASE, "train.eval_batch_size=7"], (planted.Points(), planted.Points(101, 1))
    trainer.fit(planted.Net(), *points, overrides=[*words, AUROC, "run.dir=classes"])
    trainer.fit(planted.Net(), *points, task=Ranked(), overrides=[*words, "run.dir=own"])
    trainer.fit(planted.Net(), tags(70, 0), tags(101, 1), overrides=[*words, "task=multilabel", "run.dir=tags"])
    trainer.fit(Segmenter(), masks(70, 0), masks(101, 1), overrides=[*words, "task=segmentation", "run.dir=masks"])
    again = {
        "classes": trainer.evaluate("classes", points[1], weights="last", overrides=ON_GPU),
        "tags": trainer.evaluate("tags", tags(101, 1), weights="last", overrides=ON_GPU),
    }
    if again["tags"]:
        torch.save(again, "again.pt")


class Counting:
    def __init__(self, stop_after=None, fault=None):
        self.steps, self.stop_after, self.fault = 0, stop_after, fault

    def on_start(self, run):
        run.log_text("hook/start", f"at {run.step}")

    def after_step(self, run):
        self.steps += 1
        if self.fault == "raise" and run.rank == 1 and run.step == 3:
            raise KeyError("planted")  # hook raises
        if self.fault == "hang" and run.rank == 1 and run.step == 3:
            time.sleep(600)  # hook hangs
        if run.step == self.stop_after and run.rank == 1:
            run.request_stop()

    def after_validation(self, run):
        run.log_scalar("hook/steps", self.steps)
        run.log_scalar("hook/loss", run.metrics["val/loss"])
        run.log_image("hook/weights", run.model.out.weight.sigmoid()[None])

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def process_state():
    import logging
    import os
    import random
    import signal
    import threading

    import psutil

    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [(each.handlers[:], each.level, each.propagate) for each in map(logging.getLogger, ("", "trainer"))],
        "threads": threading.enumerate(),
        "children": psutil.Process().children(),
        "cores": (os.sched_getaffinity(0), torch.get_num_threads()),
        "flags": (torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()),
        "random": (torch.get_rng_state().tolist(), random.getstate()),
        "group": torch.distributed.is_initialized(),
        "environment": dict(os.environ),
    }


class Interrupting:
    def after_step(self, run):
        import signal

        if run.step == 3:
            signal.raise_signal(signal.SIGINT)


def like_the_command():
    """With a mistake and a Ctrl-C on the way."""
    from trainer.errors import UserError

    importlib.import_module("trainer.api")  # this imports parts of torch that set a variable of their own
    model, points = planted.Net(), (planted.Points(), planted.Points(101, 1))
    words, before = [*BASE, "optimizer=sgd", "run.dir=python", "data.workers=1"], process_state()
    try:
        trainer.fit(model, *points, overrides=["train.epoch=2"])
    except UserError as error:
        Path("mistake").write_text(str(error))
    stopped = trainer.fit(model, *points, hooks=[Interrupting()], overrides=words)
    assert (stopped.summary["status"], stopped.summary["step"]) == ("interrupted", 4), stopped
    assert trainer.fit(model, *points, overrides=words).summary["status"] == "finished"
    rows = trainer.predict("python", points[1], weights="last")
    loaded = trainer.load_model("python", "last")
    after = process_state()
    assert not {key: (value, after[key]) for key, value in before.items() if value != after[key]}
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert [int(row["class"]) for row in rows] == model(planted.points(101, 1)[0]).argmax(1).tolist()


if __name__ == "__main__":
    import scripted

    getattr(scripted, sys.argv[-1])()

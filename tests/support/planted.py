"""Models, datasets and tasks as a user might write them, some with a fault planted in them."""

import atexit
import ctypes
import itertools
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from trainer.protocols import UnreadableSample, draw_on_host

FEATURES, CLASSES = 6, 3


def rank():
    return int(os.environ.get("RANK", 0))


def points(size, seed):
    inputs = torch.randn(size, FEATURES, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :CLASSES].argmax(1)


class Points(Dataset):
    def __init__(
        self, size=70, seed=0, noise=0.0, as_dict=False, log=None, label=None, nan_at=(), delay=0.0, slow=None
    ):
        self.inputs, self.labels = points(size, seed)
        self.noise, self.as_dict, self.log = noise, as_dict, log
        self.delay = delay if slow in (None, rank()) else 0
        if label is not None:
            self.labels[size // 2] = label
        self.inputs[list(nan_at)] = torch.nan

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if self.delay:
            time.sleep(self.delay)
        sample = self.inputs[index]
        if self.noise:
            sample = sample + self.noise * (random.random() + np.random.rand() + torch.rand(FEATURES))
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{index}\n")
        label = int(self.labels[index])
        return {"id": f"p{index}", "x": sample, "label": label} if self.as_dict else (sample, label)


def tensors(size=70, label=None):
    dataset = Points(size, label=label)
    return TensorDataset(dataset.inputs, dataset.labels)


def numbers(size=50):
    inputs = points(size, 0)[0]
    return TensorDataset(inputs, inputs.sum(1).double())


class Endless(IterableDataset):
    def __iter__(self):
        yield from ()


class Net(nn.Module):
    def __init__(self, width=8, dropout=0.0, norm=False, outputs=CLASSES, spare=False, delay=0.0):
        super().__init__()
        self.hidden, self.norm = nn.Linear(FEATURES, width), nn.BatchNorm1d(width) if norm else nn.Identity()
        self.dropout, self.out, self.delay = nn.Dropout(dropout), nn.Linear(width, outputs), delay
        if spare:
            self.spare = nn.Linear(2, 2)
        generator = torch.Generator().manual_seed(7)
        for parameter in (*self.hidden.parameters(), *self.out.parameters()):
            parameter.data = torch.randn(parameter.shape, generator=generator) / 3

    def forward(self, inputs):
        time.sleep(self.delay * self.training)
        return self.out(self.dropout(self.norm(self.hidden(inputs)).tanh()))


class Heavy(Net):
    def __init__(self, megabytes):
        super().__init__()
        self.ballast = nn.Parameter(torch.arange(megabytes * 250_000, dtype=torch.int32), requires_grad=False)


class ViewingConvNet(nn.Module):
    """As in the tutorials: `.view` fails on channels_last."""

    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv2d(1, 4, 5, 3), nn.LazyLinear(10)

    def forward(self, images):
        return self.out(self.conv(images).view(len(images), -1))


def uneven_task(model, batch, state):
    """Samples count 1 to 3 times, as sentences have more or fewer tokens."""
    inputs, labels = batch
    return (nn.functional.cross_entropy(model(inputs), labels, reduction="none") * (labels + 1)).sum(), (
        labels + 1
    ).sum()


def strike(fault):
    """The tests find each fault's line by its comment."""
    with open("struck", "w") as file:
        file.write(str(time.time()))
    if fault == "sleep":
        time.sleep(1000)  # sleep
    elif fault == "gil":
        ctypes.PyDLL(None).pause()  # gil
        strike(fault)
    elif fault == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)  # stop
    elif fault == "segfault":
        ctypes.string_at(0)  # segfault
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "raise":
        raise ValueError("planted")  # raise
    elif fault == "memory":
        torch.empty(1 << 50)  # memory
    elif fault == "collective":
        dist.all_reduce(torch.ones(1))  # collective
    elif fault == "pause":
        while not Path("go on").exists():
            time.sleep(0.05)


class Faulty(Net):
    def __init__(self, fault, place, culprit, step=3, once=False, **options):
        super().__init__(**options)
        self.fault, self.place, self.step = fault, place, step
        self.calls = []  # a number would go into the checkpoints, which are compared with those of a Net
        self.armed = rank() == culprit and not (once and Path("struck").exists())
        if self.armed and place == "exit":
            atexit.register(strike, fault)

    def maybe(self, place):
        if self.armed and place == self.place and len(self.calls) >= self.step:
            self.armed = False
            if self.fault == "drift":
                self.out.bias.data += 1
            strike(self.fault)

    def forward(self, inputs):
        self.calls += [None] if self.training else []
        self.maybe("forward" if self.training else "evaluation")
        outputs = super().forward(inputs)
        if self.training:
            outputs.register_hook(lambda _: self.maybe("backward"))
        return outputs

    def state_dict(self, *args, **kwargs):
        self.maybe("checkpoint")
        return super().state_dict(*args, **kwargs)


class FaultyPoints(Points):
    def __init__(self, fault, culprit):
        super().__init__()
        self.fault, self.culprit, self.reads = fault, culprit, 0

    def __getitem__(self, index):
        self.reads += 1
        if rank() == self.culprit and self.reads == 12:
            strike(self.fault)
        return super().__getitem__(index)


def slow_start(seconds):
    """Long indexing: the CPU is busy, and nothing reports progress."""
    end = time.monotonic() + seconds * (rank() == 0)
    while time.monotonic() < end:
        pass
    return Points()


class Centring(Net):
    """Training both changes and reads its buffer."""

    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("centre", torch.zeros(FEATURES))

    def forward(self, inputs):
        if self.training:
            self.centre.lerp_(inputs.mean(0), 0.5)
        return super().forward(inputs - self.centre)


class NumpyTask:
    def __call__(self, model, batch, state):
        return uneven_task(model, batch, state)

    def summarize(self, means):
        return {"perplexity": np.exp(means["loss"])}


_CALLS = itertools.count()  # no model holds it, so only the operators show it


class Impure(Net):
    """Each kind has Python state that a graph would freeze."""

    def __init__(self, kind, **options):
        super().__init__(**options)
        self.kind, self.calls = kind, 0
        self.register_buffer("gain", torch.ones(()))

    def forward(self, inputs):
        if self.training and self.kind == "random":
            inputs = inputs * random.uniform(0.5, 1.5)  # random
        elif self.training and self.kind == "counter":
            self.calls += 1  # counter
            inputs = inputs * (1 if self.calls < 15 else 2)
        elif self.training and self.kind == "item":
            inputs = inputs / inputs.abs().max().item()  # item
        elif self.training and self.kind == "copied":
            inputs = inputs * torch.ones(FEATURES).to(inputs.device)
        elif self.training and self.kind == "listed":
            inputs = inputs * inputs.new_tensor([1.0] * FEATURES)
        elif self.training and self.kind == "rebound":
            self.gain = self.gain * 0.99
        elif self.training and self.kind == "alternating":
            inputs = inputs.tanh() if next(_CALLS) % 2 else inputs.sin()
        elif self.training and self.kind == "drawn":
            inputs = inputs * draw_on_host(lambda: [random.uniform(0.5, 1.5)], inputs.device).float()
        elif not self.training and self.kind == "replaced":
            self.gain = self.gain * 1.1
        return super().forward(inputs * self.gain)


class Holey(Points):
    def __getitem__(self, index):
        if index == 5:
            raise UnreadableSample("sample 5: planted")
        return super().__getitem__(index)


class Hurrying(Net):
    """Slow until the test has seen what it waits for."""

    def forward(self, inputs):
        time.sleep(0.15 * (self.training and not Path("../hurry").exists()))
        return super().forward(inputs)


class Cramped(Net):
    """Each rank's device has room for another number of samples."""

    def __init__(self, room=(99, 99), complaint=None, **options):
        super().__init__(**options)
        self.room, self.complaint = room[rank()], complaint

    def forward(self, inputs):
        outputs = super().forward(inputs)
        if self.training and len(inputs) > self.room:
            raise RuntimeError(self.complaint) if self.complaint else torch.OutOfMemoryError("CUDA out of memory.")
        return outputs


class Hoarding(Points):
    def __init__(self):
        super().__init__(size=600)
        self.kept = []

    def __getitem__(self, index):
        self.kept.append(np.ones(50_000))
        return super().__getitem__(index)

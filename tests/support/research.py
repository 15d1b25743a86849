"""Tasks and data for whole-batch losses, phases, teachers and mixtures, and the plain loops that they must match."""

import copy

import numpy as np
import torch
from plain_pytorch import BATCH, EPOCHS, SIZE, Plain, batches_in
from planted import Net, Points
from torch import nn
from torch.nn import functional

from trainer.loader.seeds import derive
from trainer.protocols import Phase, WholeBatch, frozen


def embed(model, batch):
    return model(batch[0]), model(batch[0].flip(1)), batch[1]


class Contrast(nn.Module):
    """A loss that couples all samples, depends on their order and their labels, and has a parameter."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, queries, keys, labels):
        scores = self.scale * queries @ keys.T + (labels[:, None] == labels.roll(1))
        return functional.cross_entropy(scores, torch.arange(len(keys), device=keys.device), reduction="sum"), len(keys)


def whole_batch():
    return WholeBatch(embed, Contrast())


class PlainContrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = Contrast()

    def forward(self, model, batch, state):
        return self.loss(*embed(model, batch))


def in_twenties():
    orders = [np.random.RandomState([0, epoch]).permutation(SIZE + 12) for epoch in range(EPOCHS)]
    return batches_in(orders, Points(SIZE + 12), size=20)


def teacher():
    with torch.random.fork_rng([]):
        model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3))
    generator = torch.Generator().manual_seed(5)
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) / 2
    return model


class Distillation:
    def __init__(self, mark=frozen):
        self.teacher = mark(teacher())

    def __call__(self, model, batch, state):
        return functional.mse_loss(model(batch[0]), self.teacher(batch[0]), reduction="sum") / 4, len(batch[0])


def plain_distillation():
    return Distillation(lambda module: module.eval().requires_grad_(False))


class MomentumTeacher(nn.Module):
    """As in docs/research.md: the teacher is a part of the model, and a hook moves it."""

    def __init__(self):
        super().__init__()
        self.student = Net()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()

    def forward(self, inputs):
        return self.student(inputs) + self.teacher(inputs)


class Momentum:
    @torch.no_grad()
    def after_step(self, run):
        for old, new in zip(run.model.teacher.parameters(), run.model.student.parameters(), strict=True):
            old.lerp_(new, 0.1)


def agreeing(model, batch, state):
    return functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


def opposing(model, batch, state):
    outputs = model(batch[0])
    return outputs.square().sum(), outputs.numel()


def phases():
    return [
        Phase("a", agreeing, optimizer={"name": "adamw", "lr": 0.02}, clip_norm=0.3),
        Phase("b", opposing, "hidden.*", {"lr": 0.05}, every=2),
    ]


class PlainPhases:
    def train(self):
        model, step = Net(), 0
        first = torch.optim.AdamW(model.parameters(), 0.02, weight_decay=0)
        second = torch.optim.SGD(model.hidden.parameters(), 0.05, 0.9)
        for batch in (batch for epoch in in_twenties() for batch in epoch):
            for task, optimizer in [(agreeing, first), (opposing, second)][: 2 - step % 2]:
                model.zero_grad()
                loss, count = task(model, batch, None)
                (loss / count).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.3 if optimizer is first else 1e9)
                optimizer.step()
            step += 1
        return {"step": step, "model": model.state_dict()}


def mixed_batches():
    """Three samples of the large set for one of the small, each set in shuffled passes of its own."""

    def passes(name, dataset):
        for number in range(100):
            seed = derive(0, "set", name) % 2**32
            yield from map(dataset.__getitem__, np.random.RandomState([seed, number]).permutation(len(dataset)))

    large, small = passes("large", Points(75)), passes("small", Points(7, 2))
    samples = [next(small if place % 4 == 2 else large) for place in range(82 * EPOCHS)]
    return batches_in([range(82 * epoch, 82 * (epoch + 1)) for epoch in range(EPOCHS)], samples, size=20)


class Curriculum(Points):
    def epoch_order(self, epoch):
        return [(7 * place + epoch) % SIZE // 2 for place in range(4 * BATCH + 3)]


def curriculum_batches():
    return batches_in(list(map(Curriculum().epoch_order, range(EPOCHS))), Points())


CONTRAST = Plain(task=PlainContrast, batches=in_twenties)

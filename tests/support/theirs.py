"""Users' models, datasets and tasks that a trainer can easily disturb or misread."""

import functools
import io
import zipfile

import numpy as np
import planted
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset, TensorDataset, default_collate, random_split

from trainer.protocols import Outcome


def drawn_part(split):
    return random_split(planted.tensors(100), [80, 20])[split == "val"]


def named(order):
    dataset = planted.Points()
    dataset.classes = list(order)
    return dataset


class Sliced(planted.Net):
    def __init__(self):
        super().__init__()
        wide = self.hidden.weight.detach().repeat(1, 2)
        self.hidden.weight = nn.Parameter(wide[:, : planted.FEATURES])


def frozen_norm():
    return nn.Sequential(nn.BatchNorm1d(planted.FEATURES).requires_grad_(False).eval(), from_a_hub())


def from_a_hub():
    return planted.Net(norm=True).eval()


class Recomputed(planted.Net):
    def forward(self, inputs):
        features = self.hidden(inputs)
        for _ in range(2):
            features = checkpoint(self.norm, features, use_reentrant=True)
        return self.out(features)


class Thresholded(planted.Net):
    def __init__(self, loadable=True):
        super().__init__()
        self.extra = {"threshold": np.float64(0.5), "prior": np.arange(3)} if loadable else functools.partial(abs)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def convolution():
    return nn.Sequential(nn.Conv2d(1, 2, 8), nn.Flatten())


class Archive(Dataset):
    """Opens its file on first use, which must be in the worker that reads it."""

    def __init__(self):
        self.file = None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        assert torch.utils.data.get_worker_info(), "read before the fork"
        self.file = self.file or zipfile.ZipFile("samples.zip")
        return np.load(io.BytesIO(self.file.read(str(index)))), index % 2


class Counting:
    """A metric with state of its own."""

    seen = 0

    def __call__(self, model, batch, state):
        assert not model._forward_pre_hooks
        self.seen += len(batch[1]) * (not model.training)
        return functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])

    def summarize(self, means):
        return {"seen": self.seen}


class OnlyBatches(Dataset):
    points = planted.Points()

    def __len__(self):
        return len(self.points)

    def __getitems__(self, indices):
        return [self.points[index] for index in indices]


class Fetched(TensorDataset):
    def __init__(self):
        inputs, labels = planted.points(70, 0)
        super().__init__(-inputs, labels)

    def fetch_batch(self, indices, seeds):
        return [-self.tensors[0][indices], self.tensors[1][indices]]


class Noisy(planted.Points):
    def without_augmentation(self):
        self.noise = 0


class Collator:
    def __call__(self, samples):
        return default_collate(samples)


def make_collate(unused=0):
    return default_collate


collator, wide_net = Collator(), functools.partial(planted.Net, width=5)


def net_from_config(inner):
    assert inner.width == 5  # not yet built
    return planted.Net(inner.width)


class Masked(planted.Net):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


class MaskedPoints(planted.Points):
    def __init__(self, form="dict", **options):
        super().__init__(**options)
        self.form = form

    def __getitem__(self, index):
        (sample, label), mask = super().__getitem__(index), torch.full([planted.FEATURES], 0.5)
        return {"x": sample * 2, "mask": mask, "label": label} if self.form == "dict" else (sample * 2, mask, label)


def with_means(model, batch, state, wrapped=True):
    scores = model(batch[0])
    loss, accuracy = functional.cross_entropy(scores, batch[1]), (scores.argmax(1) == batch[1]).float().mean()
    return Outcome.of_mean(loss, len(scores), {"accuracy": accuracy}) if wrapped else (loss, len(scores))


def word_errors(model, batch, state):
    scores = model(batch[0])
    return (
        functional.cross_entropy(scores, batch[1], reduction="sum"),
        len(scores),
        {"wer": (scores.argmax(1) != batch[1]).sum()},
    )

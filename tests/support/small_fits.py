"""Calls of `trainer.fit` that take a fraction of a second, and what they have said."""

import torch
from inprocess import unwatched
from torch import nn

import trainer


def points(size=32, seed=0):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return list(zip(inputs, (inputs.sum(1) > 0).long(), strict=True))


def net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *(middle or [nn.Tanh()]), nn.Linear(8, 2))


def fit(model, *words, train=None, val=None, run="a", **options):
    """Two epochs of four steps, unless `words` say otherwise."""
    chosen = {word.partition("=")[0] for word in words}
    usual = ["optimizer=sgd", "optimizer.lr=0.1"] * ("optimizer" not in chosen) + ["schedule=constant"]
    usual += ["devices=cpu", "train.batch_size=8", "train.epochs=2", f"run.dir={run}"]
    with unwatched():
        return trainer.fit(model, points() if train is None else train, val, overrides=[*usual, *words], **options)


def warnings(capsys):
    """The warnings that have been printed since the last call."""
    printed = capsys.readouterr()
    return [line for line in (printed.out + printed.err).splitlines() if line.startswith("warning")]


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)

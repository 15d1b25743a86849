"""A small `fit` in this process, for the tests of research loops."""

from planted import Net, Points

import trainer

PLAIN = [
    "devices=cpu",
    "train.epochs=1",
    "optimizer=sgd",
    "optimizer.lr=0.1",
    "schedule=constant",
    "train.batch_size=20",
]


def fit(*overrides, model=None, train=None, val=None, **more):
    return trainer.fit(model or Net(), train or Points(), val, overrides=[*PLAIN, *overrides], **more)

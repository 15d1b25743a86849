"""Gives a model that is being trained the weights of its best.pt for a while, to score what the run hands out."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from trainer.checkpoint.weights import Weights, read_on_all_ranks, read_weights
from trainer.compat import with_versions_of
from trainer.state.train_state import TrainState
from trainer.storage.run_folder import RunFolder
from trainer.storage.torch_files import copy_out


@contextmanager
def best_weights(state: TrainState, folder: RunFolder) -> Iterator[None]:
    """All ranks must enter it, and the present step must be saved: its weights come back from their file."""
    progress = state.progress
    world = state.strategy.world
    is_averaged = "_averaged/" in (progress.monitored or "")
    if progress.best_step in (None, progress.step) and not is_averaged:
        yield
        return
    best = read_on_all_ranks(partial(read_weights, "best", folder), world, folder)
    last = read_on_all_ranks(lambda _verify: read_weights("last", folder, verify=False), world, folder)
    assert best and last
    try:
        _load(state, best)
        with state.attributes.applied(best.checkpoint.get("attributes") or {}):
            yield
    finally:
        _load(state, last)


@torch.no_grad()
def _load(state: TrainState, weights: Weights) -> None:
    own = state.model.state_dict(keep_vars=True)
    strategy = state.strategy
    others = {}
    for name, value in weights.state.items():
        if isinstance(own.get(name), nn.Parameter):
            copy_out(strategy.as_own({name: value})[name], strategy.own(own[name]))
        else:
            others[name] = value
    if others:
        state.model.load_state_dict(with_versions_of(own, others), strict=False)
    if state.task is not None and weights.checkpoint.get("task"):
        state.task.load_state_dict(weights.checkpoint["task"])

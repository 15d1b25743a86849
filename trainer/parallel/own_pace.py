"""Lets each rank call a sharded model as often as it needs to, as generating does."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from trainer.compat import forward_replaced
from trainer.compat.peft import bare_model
from trainer.parallel.sharding import Sharding
from trainer.parallel.world import World

T = TypeVar("T")


def at_own_pace(sharding: Sharding, work: Callable[[], T], gathers_once: bool, world: World) -> T:
    """Do `work`, which calls the model without gradients. All ranks must call it, also those with nothing to do."""
    if gathers_once:
        return sharding.gathered(functools.partial(_with_whole_model, sharding, work))
    return sharding.gathered(functools.partial(_in_lockstep, bare_model(sharding.model), work, world))


def _with_whole_model(sharding: Sharding, work: Callable[[], T]) -> T:
    with sharding.whole():
        return work()


def _in_lockstep(model: Any, work: Callable[[], T], world: World) -> T:
    """Each call gathers the blocks anew, so a rank that has finished goes on calling until all have."""
    forward = model.forward

    @functools.wraps(forward)
    def announced(*arguments: Any, **keywords: Any) -> Any:
        world.all_agree(False)
        return forward(*arguments, **keywords)

    with forward_replaced(model, announced):
        result = work()
    token = torch.zeros((1, 1), dtype=torch.long, device=world.device)
    while not world.all_agree(True):
        forward(input_ids=token, attention_mask=torch.ones_like(token))
    return result

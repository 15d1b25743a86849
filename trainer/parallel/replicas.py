"""Checking that all ranks still hold the same weights."""

from collections import Counter

import torch
from torch import Tensor, nn

from trainer.errors import JobError, some
from trainer.parallel.world import World


def _fingerprint(parameter: Tensor) -> Tensor:
    # The sum of the bit patterns: exact, and cheap enough to take before each save.
    flat = parameter.detach().as_strided((parameter.numel(),), (1,))
    return flat.view(torch.int32 if flat.element_size() >= 4 else torch.uint8).sum(dtype=torch.int32)


def compare_replicas(trained: dict[str, nn.Parameter], world: World) -> None:
    if world.size == 1:
        return
    names, parameters = zip(*trained.items(), strict=True)
    with world.heartbeat.flag("waiting"):  # on a GPU, for the queued all-reduce
        mine = tuple(torch.stack([_fingerprint(parameter) for parameter in parameters]).tolist())
    prints = world.gather_object(mine)
    world.on_first(lambda: _refuse_differences(prints, names))


def _refuse_differences(prints: list[tuple[int, ...]], names: tuple[str, ...]) -> None:
    usual, agreeing = Counter(prints).most_common(1)[0]
    if agreeing == len(prints):
        return
    odd = [rank for rank, other in enumerate(prints) if other != usual]
    differing = [name for place, name in enumerate(names) if prints[odd[0]][place] != usual[place]]
    raise JobError(
        "replicas_differ",
        f"the ranks no longer hold the same weights; they differ in {some(differing)}",
        "Look for code that changes parameters outside the optimizer, or for parameters that only some batches "
        "use (distributed.find_unused_parameters=true). Otherwise suspect the hardware: run command=doctor.",
        odd[0] if len(odd) == 1 and agreeing > 1 else None,
    )

"""What a built-in task's `prepare` is told, once the model is on its device."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from trainer.config.schema import Config


@dataclass
class Setup:
    config: Config
    device: torch.device
    is_sharded: bool
    agree: Callable[[bool], bool]  # whether it holds on all ranks; this is a collective
    undo: ExitStack  # for changes to the model that must not outlast the job
    first_batch: Callable[[int], Any] | None = None  # given a number, returns so many validation samples as a batch
    dtype: torch.dtype = torch.float32  # of the products; `prepare` runs under autocast
    abandon_pass: Callable[[], None] = lambda: None  # after an error in a pass, lets a sharded model begin another

    @property
    def tunes(self) -> bool:
        return wants_tuned_step(self.config, self.device.type == "cuda")


def wants_tuned_step(config: Config, on_gpu: bool) -> bool:
    return on_gpu and config.train.fast_paths and config.train.tuned_step

"""Data-parallel PyTorch training: `torchrun --nproc_per_node=N -m trainer`, or `trainer.fit` from Python."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.api import Run, evaluate, fit, load_model, predict

__all__ = ["Run", "evaluate", "fit", "load_model", "predict"]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that --help and the monitor never load torch."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module("trainer.api"), name)

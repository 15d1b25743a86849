"""Takes from a model all that makes a sample's result depend on the pass that it is in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn

from trainer.assembly.modes import is_random_or_batchwise


def calm(model: nn.Module) -> None:
    """Turn dropout off, and have BatchNorm use its running statistics. The model as a whole stays in training mode."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "drop" in name or (name == "p" and "Drop" in type(module).__name__)
            if is_rate and type(value) is float:
                setattr(module, name, 0.0)
        if is_random_or_batchwise(module):
            module.training = False


@contextmanager
def without_functional_dropout() -> Iterator[None]:
    """A model that calls F.dropout(x, 0.1, self.training) has no rate that `calm` could find."""
    with ExitStack() as patches:
        for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
            patches.enter_context(mock.patch.object(nn.functional, name, _unchanged))
        yield


def _unchanged(input: Tensor, *_: Any, **__: Any) -> Tensor:
    return input

"""Training and evaluation mode, with the modules that the user froze left as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def enter_training_mode(model: nn.Module) -> None:
    """Call train(), but leave frozen modules in eval mode, unless the whole model is in it, as hub models are."""
    kept = list(_frozen(model)) if any(module.training for module in model.modules()) else []
    model.train()
    for module in kept:
        module.eval()


def _frozen(parent: nn.Module) -> Iterator[nn.Module]:
    for module in parent.children():
        trained = [parameter.requires_grad for parameter in module.parameters()]
        # Dropout within a hub model is in eval mode only because that whole model is.
        if not any(part.training for part in module.modules()) and not any(trained) and (trained or parent.training):
            yield module
        else:
            yield from _frozen(module)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training

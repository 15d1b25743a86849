"""Takes from a model all that makes a sample's result depend on the pass that it is in."""

from torch import nn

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

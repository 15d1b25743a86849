"""Turns a model's dropout off while it is trained."""

from torch import nn

from trainer.errors import UserError

_RATES = ("dropout", "layerdrop", "hidden_dropout", "activation_dropout")


def turn_off_dropout(model: nn.Module, task_name: str) -> None:
    for module in model.modules():
        # transformers recomputes a block only in training mode.
        module.training = module is model or getattr(module, "gradient_checkpointing", False) is True
        if module.training and _drops_by_itself(module):
            raise UserError(
                f"{task_name} cannot turn this model's dropout off under model.gradient_checkpointing. "
                "Use train.activation_checkpointing=true."
            )


def _drops_by_itself(module: nn.Module) -> bool:
    """Whether the module has a rate of dropout of its own, in place of an nn.Dropout that could be in eval mode."""
    rates = (getattr(module, name, None) for name in _RATES)
    return any(isinstance(rate, float) and rate for rate in rates)

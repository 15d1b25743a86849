"""Suits a rate that nobody has chosen to the model. The rate for random weights would wipe out pretrained ones."""

from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from trainer.config.schema import Config

_FINE_TUNING_BELOW = 1e-3  # a default under this is a fine-tuning recipe's, and any other is for random weights
_ADAPTERS_FACTOR = 10


def suited_rates(model: nn.Module, config: Config) -> tuple[dict[str, float], str]:
    """Return the optimizer's keys that should change, and for what kind of model."""
    rate = config.optimizer.lr
    is_sgd = "sgd" in str(config.targets.get("optimizer", {}).get("_target_", config.optimizer.name)).lower()
    has_adapters = any("lora_" in name and each.requires_grad for name, each in model.named_parameters())
    if rate < _FINE_TUNING_BELOW:
        return ({"lr": float(f"{rate * _ADAPTERS_FACTOR:.6g}")} if has_adapters else {}), "adapters"
    if has_adapters:
        return ({} if is_sgd else {"lr": 2e-4}), "adapters"
    if not _trains_pretrained_weights(model, config):
        return {}, ""
    is_for_images = any(isinstance(module, nn.Conv2d) for module in model.modules())
    adaptive_rate = 1e-4 if is_for_images else 5e-5
    rates = {"lr": 1e-3 if is_sgd else adaptive_rate}
    has_head = any(isinstance(module, nn.Linear) for module in model.modules())
    if is_for_images and has_head and config.choices.get("task") == "classification" and not config.optimizer.head_lr:
        rates["head_lr"] = 1e-2
    return rates, "a pretrained model"


def _trains_pretrained_weights(model: nn.Module, config: Config) -> bool:
    """Whether more than a head is trained, in a model that was trained before."""
    frozen = {
        parameter
        for name, parameter in model.named_parameters()
        if any(fnmatchcase(name, pattern) for pattern in config.optimizer.freeze)
    }
    norms: list[Any] = [module for module in model.modules() if _is_trained_norm(module)]
    norms = [norm for norm in norms if norm.weight not in frozen]
    if config.model.get("pretrained"):
        trained = [each for each in model.parameters() if each.requires_grad and each not in frozen]
        return bool(norms) or sum(each.ndim > 1 for each in trained) > 1
    is_from_scratch = config.model.get("pretrained") is False and not config.weights
    return not is_from_scratch and any(map(_has_learned, norms))


def _is_trained_norm(module: nn.Module) -> bool:
    scale = getattr(module, "weight", None)
    is_norm = "Norm" in type(module).__name__ and isinstance(scale, nn.Parameter) and not nn.parameter.is_lazy(scale)
    return is_norm and scale.requires_grad and scale.ndim == 1  # type: ignore[union-attr]


def _has_learned(norm: Any) -> bool:
    """A norm's scales all start alike. Some models draw BatchNorm's at random, but that layer counts its batches."""
    if getattr(norm, "running_var", None) is not None:
        return not torch.equal(norm.running_var, torch.ones_like(norm.running_var)) and _is_uneven(norm.weight)
    return _is_uneven(norm.weight)


def _is_uneven(scale: torch.Tensor) -> bool:
    return bool(scale.detach().min() != scale.detach().max())

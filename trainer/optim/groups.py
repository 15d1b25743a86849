"""Which parameters are trained, and at which rate and decay."""

import re
from collections.abc import Container
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from trainer import compat
from trainer.config.schema import OptimizerConfig
from trainer.errors import UserError, some

# The first number in a name, or the second where a stage holds blocks, as in stages.2.layers.5.
_BLOCK = re.compile(r"(.*?\.)??\d+\.((blocks|layers)\.\d+\.)?")


def named_parameters(model: nn.Module, task: Any = None, remove_duplicate: bool = True) -> dict[str, nn.Parameter]:
    """Return the model's parameters and the task's own, such as a learned temperature."""
    named = dict(model.named_parameters(remove_duplicate=remove_duplicate))
    if isinstance(task, nn.Module):
        known = set(named.values())
        prefix = "task_" if hasattr(model, "task") else "task"
        named.update({name: value for name, value in task.named_parameters(prefix) if value not in known})
    return named


def freeze(model: nn.Module, config: OptimizerConfig, task: Any = None) -> None:
    for pattern in config.freeze:
        for parameter in matching(model, task, pattern, "optimizer.freeze"):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in named_parameters(model, task).values()):
        raise UserError("the model has no parameter to train. Check optimizer.freeze and the model.")


class Thawing:
    """Freezes what optimizer.unfreeze names, and thaws each part when its time has come."""

    def __init__(self, model: nn.Module, config: OptimizerConfig, task: Any) -> None:
        """Call this before `freeze`. What the model itself has frozen, such as the base of adapters, stays so."""
        self._rules = []
        for rule in config.unfreeze:
            if not (own := [p for p in matching(model, task, rule.match, "optimizer.unfreeze") if p.requires_grad]):
                raise UserError(
                    f"optimizer.unfreeze: the model has frozen all that {rule.match} matches. Leave it thawed."
                )
            self._rules.append((rule, own))
        for _, own in self._rules:
            for parameter in own:
                parameter.requires_grad = False

    def refuse_if_too_late(self, total_steps: int, epoch_steps: int) -> None:
        for rule, _ in self._rules:
            if _thawed_after(rule, epoch_steps) >= total_steps:
                raise UserError(
                    f"optimizer.unfreeze: the run ends after {total_steps} steps, before {rule.match} is trained. "
                    "Thaw it sooner, or name it in optimizer.freeze instead."
                )

    def thaw(self, step: int, epoch_steps: int, keep: Container[nn.Parameter] | None = None) -> bool:
        """Thaw what is due after this step, and return whether anything is.

        At the start of a job, `keep` has the parameters that the run has changed before. All others that are overdue
        are thawed too.
        """
        due = []
        for rule, own in self._rules:
            after = _thawed_after(rule, epoch_steps)
            if after == step or (keep is not None and after < step):
                due += [parameter for parameter in own if parameter not in (keep or ())]
        for parameter in due:
            parameter.requires_grad = True
        return bool(due)


def _thawed_after(rule: Any, epoch_steps: int) -> int:
    return rule.after_steps if rule.after_epochs is None else rule.after_epochs * epoch_steps


def matching(model: nn.Module, task: Any, pattern: str, key: str) -> set[nn.Parameter]:
    named = named_parameters(model, task, remove_duplicate=False).items()
    found = {parameter for name, parameter in named if fnmatchcase(name, pattern)}
    if not found:
        names = [name for name, _ in named]
        raise UserError(f"{key}: the pattern {pattern} matches no parameter. They are named like {some(names, 4)}.")
    return found


def _head(model: Any) -> set[nn.Parameter]:
    named = model.get_classifier() if hasattr(model, "get_classifier") else []
    heads = [head for head in compat.tree_leaves(named) if isinstance(head, nn.Module)]  # a distilled model has two
    if not heads:
        layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)}
        if not layers:
            raise UserError("optimizer.head_lr is set, but the model has no Linear layer. Use optimizer.groups.")
        last_of_auxiliary = {
            name.split(".")[0]: layer for name, layer in layers.items() if name.lower().startswith("aux")
        }
        heads = [[*layers.values()][-1], *last_of_auxiliary.values()]
    return {parameter for head in heads for parameter in head.parameters()}


def parameter_groups(
    model: nn.Module, config: OptimizerConfig, task: Any = None, frozen_too: Container[nn.Parameter] = ()
) -> list[dict[str, Any]]:
    """One group for each pair of lr and decay. The group at optimizer.lr comes first."""
    rules = [(rule, matching(model, task, rule.match, "optimizer.groups")) for rule in config.groups]
    head = _head(model) if config.head_lr is not None else set()
    exempt = _without_decay(model)
    groups: dict[tuple[Any, float], list[nn.Parameter]] = {}
    layers = _layers_from_the_top(model) if config.layer_decay else {}
    for parameter in named_parameters(model, task).values():
        if not parameter.requires_grad and parameter not in frozen_too:
            continue
        lr = config.head_lr if parameter in head else config.lr * (config.layer_decay or 1) ** layers.get(parameter, 0)
        is_decayed = config.decay_norms_and_biases or (parameter.ndim > 1 and parameter not in exempt)
        decay = config.weight_decay if is_decayed else 0.0
        if rule := next((rule for rule, members in rules if parameter in members), None):
            lr = lr if rule.lr is None else rule.lr
            decay = decay if rule.weight_decay is None else rule.weight_decay
        groups.setdefault((lr, decay), []).append(parameter)
    ordered = sorted(groups.items(), key=lambda item: item[0][0] != config.lr)
    return [{"params": members, "lr": lr, "weight_decay": decay} for (lr, decay), members in ordered]


def _without_decay(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that the model, or a backbone within it, lists in no_weight_decay(), as timm's do."""
    exempt = set()
    module: Any
    for module in model.modules():
        if callable(getattr(module, "no_weight_decay", None)):
            patterns = module.no_weight_decay()
            named = module.named_parameters()
            exempt |= {each for name, each in named if any(fnmatchcase(name, pattern) for pattern in patterns)}
    return exempt


def _timms_layers(model: Any) -> dict[nn.Parameter, int]:
    from timm.models import group_parameters

    number_of: Any = group_parameters(model, model.group_matcher(coarse=False), reverse=True)
    top = max(number_of.values())
    return {parameter: top - number_of.get(name, top) for name, parameter in model.named_parameters()}


def _layers_from_the_top(model: nn.Module) -> dict[nn.Parameter, int]:
    """Number the layers from the top: each block, such as blocks.3, is one, as is all before and all after them."""
    if hasattr(model, "group_matcher") and hasattr(model, "pretrained_cfg"):
        return _timms_layers(model)
    named = list(model.named_parameters())
    blocks = [found and found[0] for name, _ in named for found in [_BLOCK.match(name)]]
    blocks = blocks if any(blocks) else [name.split(".")[0] for name, _ in named]
    last = max(place for place, block in enumerate(blocks) if block)
    depths = {}
    depth = 0
    current = None
    for place, ((_, parameter), block) in enumerate(zip(named, blocks, strict=True)):
        if (block and block != current) or place == last + 1:
            depth = depth + 1
            current = block
        depths[parameter] = depth
    return {parameter: depth - own for parameter, own in depths.items()}

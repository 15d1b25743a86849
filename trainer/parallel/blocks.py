"""A model's repeated blocks, which are the units of sharding, recomputing and compiling."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.compat import forward_replaced
from trainer.compat.transformers import block_classes
from trainer.errors import UserError, suggest

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(model: nn.Module, classes: list[str]) -> list[nn.Module]:
    """Return the outermost modules of these classes, or of the model's own list, or else its repeated children."""
    present = {_class_of(module) for module in model.modules() if module is not model}
    if unknown := [name for name in classes if name not in present]:
        raise UserError(
            f"the model has no module of the class {unknown[0]} (distributed.blocks). {suggest(unknown[0], present)}"
        )
    # transformers lists the classes that must not be split, and often its embeddings among them.
    listed = {name for module in model.modules() for name in block_classes(module)}
    names = set(classes) or {name for name in listed & present if "Embed" not in name}
    return list(dict.fromkeys(_outermost(model, names)))


def _class_of(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")


def _outermost(parent: nn.Module, names: set[str]) -> Iterator[nn.Module]:
    children = [child for child in parent.children() if any(True for _ in child.parameters())]
    counts = Counter(map(type, children)) if isinstance(parent, _CONTAINERS) else Counter()
    for child in children:
        is_repeated = counts[type(child)] > 1 and not _holds_blocks(child)
        if _class_of(child) in names if names else is_repeated:
            yield child
        else:
            yield from _outermost(child, names)


def _holds_blocks(module: nn.Module) -> bool:
    """Whether it is only a stage: a container with no forward, or of one class alone."""
    kinds = set(map(type, module.children()))
    return isinstance(module, _CONTAINERS) and (not isinstance(module, nn.Sequential) or len(kinds) == 1)


class Recomputing:
    """Has each block keep only its inputs, and run again in the backward pass, in the passes that are too large."""

    def __init__(self, above: float) -> None:
        self.above = above  # the most tokens, or samples, of a pass that keeps all its activations
        self._is_on = not above

    def install(self, model: nn.Module, classes: list[str], undo: ExitStack) -> None:
        if not (blocks := find_blocks(model, classes)):
            raise UserError(
                "train.activation_checkpointing finds no repeated block. Name its class in distributed.blocks."
            )
        for block in blocks:
            saved = block.state_dict().keys()  # the codes of a base in four bits are not among them
            moving = [name for name, _ in block.named_buffers() if name in saved]
            undo.enter_context(forward_replaced(block, functools.partial(self._forward, block, moving, block.forward)))

    def before_pass(self, size: float) -> None:
        self._is_on = size > self.above

    def _forward(self, block: nn.Module, moving: list[str], forward: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not (self._is_on and torch.is_grad_enabled()):
            return forward(*arguments, **keywords)
        # A cache of keys and values would get this block's a second time.
        keywords |= {key: None for key in ("past_key_values", "layer_past", "cache") if key in keywords}
        arguments = tuple(None if hasattr(value, "get_seq_length") else value for value in arguments)
        options: dict[str, Any] = {}
        if moving and not torch.compiler.is_compiling():
            options["context_fn"] = lambda: (nullcontext(), _buffers_kept(block, moving))
        return checkpoint(functools.partial(forward, **keywords), *arguments, use_reentrant=False, **options)


@contextmanager
def _buffers_kept(block: nn.Module, names: list[str]) -> Iterator[None]:
    """The second pass must not count a batch into BatchNorm's statistics again."""
    before = {name: block.get_buffer(name).clone() for name in names}
    try:
        yield
    finally:
        for name, values in before.items():
            block.get_buffer(name).data.copy_(values)

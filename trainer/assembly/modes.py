"""Training and evaluation mode, with the modules that the user froze left as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


def enter_training_mode(model: nn.Module) -> list[nn.Module]:
    """Call train(), but leave in eval mode the modules that are in it and have nothing to train. Return those."""
    kept = list(_frozen(model))
    model.train()
    for module in kept:
        module.eval()
    return kept


def _frozen(parent: nn.Module) -> Iterator[nn.Module]:
    for module in parent.children():
        trained = [parameter.requires_grad for parameter in module.parameters()]
        # Dropout within a hub model is in eval mode only because that whole model is.
        if not any(part.training for part in module.modules()) and not any(trained) and (trained or parent.training):
            yield module
        else:
            yield from _frozen(module)


def _set_modes(model: nn.Module, modes: dict[nn.Module, bool]) -> None:
    model.train(modes[model])  # a model may do more in train() than set the flags
    for module, training in modes.items():
        module.training = training


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        _set_modes(model, modes)


@contextmanager
def modes_guarded(model: nn.Module, modules: list[nn.Module], evaluating: bool) -> Iterator[None]:
    """Lend the model to a hook. A change to the mode of a part lasts, and one to that of the whole model is undone."""
    before = {module: module.training for module in modules}
    if evaluating:
        model.eval()
    shown = [module.training for module in modules]
    try:
        yield
    finally:
        changed = {
            module: module.training for module, was in zip(modules, shown, strict=True) if module.training != was
        }
        if changed or evaluating:
            _set_modes(model, before)
        if changed and changed.get(model, True):
            # train() on the whole model also reaches a frozen teacher.
            kept = {part for top in _frozen(model) if list(top.parameters()) for part in top.modules()}
            for module in changed.keys() - kept:
                module.training = changed[module]


@contextmanager
def buffers_guarded(modules: list[nn.Module]) -> Iterator[None]:
    """Undo what forward passes within the block do to the modules' buffers, such as BatchNorm's statistics."""
    held: dict[nn.Module, dict[str, tuple[Tensor, Tensor]]] = {}

    def hold(module: nn.Module, _: object) -> None:
        if module not in held:
            own = dict(module.named_buffers(recurse=False))
            # This is how swa_utils.update_bn prepares a norm, to estimate its statistics anew.
            is_estimated_anew = getattr(module, "momentum", 0) is None and own.get("num_batches_tracked") == 0
            held[module] = {} if is_estimated_anew else {name: (value, value.clone()) for name, value in own.items()}

    try:
        with nn.modules.module.register_module_forward_pre_hook(hold):
            yield
    finally:
        for module in filter(held.__contains__, modules):
            for name, (buffer, values) in held[module].items():
                if buffer.shape == values.shape and getattr(module, name, None) is buffer:
                    buffer.data.copy_(values)
                elif getattr(getattr(module, name, None), "shape", None) == values.shape:
                    setattr(module, name, buffer.detach().copy_(values))


def is_random_or_batchwise(module: nn.Module) -> bool:
    """Whether, in training mode, a sample's result depends on the pass that it is in, as under dropout or BatchNorm."""
    name = type(module).__name__
    rates = [getattr(module, key, None) for key in (("p", "drop_prob") if "Drop" in name else ("dropout",))]
    is_random = any(isinstance(rate, float) and rate > 0 for rate in rates)
    is_iterated = name == "_SpectralNorm" or hasattr(module, "weight_u")  # each pass refines its estimate
    return module.training and (is_random or is_iterated or ("BatchNorm" in name and hasattr(module, "momentum")))

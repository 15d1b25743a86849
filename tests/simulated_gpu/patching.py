"""Putting the simulation's functions in the place of torch's."""

import functools

import torch

# Within it, tensors show what they really are: memory of the CPU.
plainly = torch._C.DisableTorchFunction
_HOLD_NO_TENSOR = {int, float, bool, type(None), slice, torch.dtype, torch.device, torch.layout, torch.Size}


def replace(owner, **members):
    for name, member in members.items():
        getattr(owner, name)  # a name that torch has dropped must not live on here
        setattr(owner, name, member)


def around(owner, name):
    """Decorates a replacement that gets the original as its first argument."""

    def decorate(replacement):
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*arguments, **options):
            return replacement(original, *arguments, **options)

        setattr(owner, name, call)

    return decorate


def tensors_in(value):
    if type(value) is torch.Tensor:
        return [value]
    return _collect_tensors(value if type(value) is tuple else (value,), [])


def tensors_among(arguments, options):
    found = _collect_tensors(arguments, [])
    return _collect_tensors(options.values(), found) if options else found


def _collect_tensors(items, found):
    """It runs several times for each operator, and a look at the type is much faster than `isinstance`."""
    for item in items:
        kind = type(item)
        if kind in _HOLD_NO_TENSOR:
            continue
        if kind is torch.Tensor or isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            _collect_tensors(item, found)
        elif isinstance(item, dict):
            _collect_tensors(item.values(), found)
    return found

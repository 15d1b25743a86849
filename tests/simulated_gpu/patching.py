"""Putting the simulation's functions in the place of torch's."""

import functools

import torch

# Within it, tensors show what they really are: memory of the CPU.
plainly = torch._C.DisableTorchFunction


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
    found = []
    _collect_tensors([value], found)
    return found


def _collect_tensors(items, found):
    """It runs several times for each operator, so it makes no call for an item that holds nothing."""
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            _collect_tensors(item, found)
        elif isinstance(item, dict) and item:
            _collect_tensors(item.values(), found)

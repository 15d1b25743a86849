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
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []

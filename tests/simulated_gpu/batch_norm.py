"""The five kernels behind SyncBatchNorm, which torch has only for GPUs."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _rows(tensor):
    """One row for each channel."""
    return tensor.transpose(0, 1).flatten(1).float()


def _by_channel(values, like):
    return values.view(-1, *[1] * (like.ndim - 2))


def batch_norm_stats(inputs, eps):
    variance, mean = torch.var_mean(_rows(inputs), 1, correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(inputs, means, invstds, running_mean, running_var, momentum, eps, counts):
    shares = (counts / counts.sum()).float()[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(inputs, weight, bias, mean, invstd, eps):
    outputs = (inputs - _by_channel(mean, inputs)) * _by_channel(invstd if weight is None else invstd * weight, inputs)
    return (outputs if bias is None else outputs + _by_channel(bias, inputs)).to(inputs.dtype)


def batch_norm_backward_reduce(gradient, inputs, mean, invstd, weight, *_):
    total, centred = _rows(gradient).sum(1), (_rows(gradient) * (_rows(inputs) - mean[:, None])).sum(1)
    return total, centred, centred * invstd, total.clone()


def batch_norm_backward_elemt(gradient, inputs, mean, invstd, weight, total, centred, counts):
    slope = _by_channel(invstd**2 * centred / counts.sum(), inputs)
    rest = gradient - _by_channel(total / counts.sum(), inputs) - (inputs - _by_channel(mean, inputs)) * slope
    return (rest * _by_channel(invstd if weight is None else invstd * weight, inputs)).to(inputs.dtype)


def install():
    for name, kernel in globals().items():
        if name.startswith("batch_norm_"):
            _library.impl(name, kernel, "CPU")

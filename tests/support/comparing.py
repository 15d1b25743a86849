"""Compares nested values, such as whole checkpoints, and names each place where they differ."""

import math

import pytest
import torch


def assert_same(actual, expected, tolerance=None):
    if found := differences(actual, expected, tolerance):
        raise AssertionError("\n".join(found))


def differences(actual, expected, tolerance=None, place=""):
    """List the places where two nested values differ. Without a tolerance, tensors must have the same bytes."""
    if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if isinstance(actual, dict) and isinstance(expected, dict):
        found = [f"{place}/{key} is on one side only" for key in actual.keys() ^ expected.keys()]
        for key in filter(expected.__contains__, actual):
            found += differences(actual[key], expected[key], tolerance, f"{place}/{key}")
        return found
    if torch.is_tensor(actual) and torch.is_tensor(expected):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return [f"{place} is {actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"]
        gap = (actual.double() - expected.double()).abs()
        same = bytes_of(actual) == bytes_of(expected) if tolerance is None else (gap <= tolerance).all()
        return [] if same else [f"{place} differs by up to {gap.max():.3g}"]
    if tolerance and place.endswith("/perplexity"):  # it is the exponential of a loss, which the tolerance is for
        actual, expected = math.log(actual), math.log(expected)
    if tolerance and isinstance(actual, float) and isinstance(expected, float):
        same = actual == pytest.approx(expected, abs=tolerance)
    else:
        same = type(actual) is type(expected) and actual == expected
    return [] if same else [f"{place} is {actual!r}, not {expected!r}"]


def bytes_of(tensor):
    return tensor.flatten().contiguous().view(torch.uint8).tolist()

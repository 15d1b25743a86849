"""Estimates how many tokens a second the GPUs would train on at their peak."""

from typing import Any

import torch
from torch import nn

from trainer.compat.transformers import config_of
from trainer.interfaces.model import quantized_size

# The makers' figures for dense products in 16 bits with float32 sums, in TFLOPS. The first name that matches counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "NVIDIA L40": 181,
    "NVIDIA L4": 121,
    "NVIDIA A40": 150,
    "RTX A6000": 155,
    "V100-SXM": 125,
    "Tesla T4": 65,
}


def peak_of(name: str) -> float | None:
    """Return the GPU's operations a second. A MIG instance has only a part of them."""
    return next((1e12 * peak for known, peak in _PEAKS.items() if known in name and "MIG" not in name), None)


def operations_per_token(model: Any, has_reference: bool) -> float | None:
    """Count a weight twice each for the forward pass, the backward pass, its gradient and a reference's pass.

    Attention, embeddings and the head are left out. Return None if not every token passes every other weight.
    """
    config = config_of(model)
    if config is None or getattr(config, "is_encoder_decoder", False):
        return None
    outer = [model.get_output_embeddings(), *(part for part in model.modules() if isinstance(part, nn.Embedding))]
    left_out = {parameter for part in outer if part is not None for parameter in part.parameters()}
    weights = [parameter for parameter in model.parameters() if parameter.ndim > 1 and parameter not in left_out]
    if any(weight.ndim > 2 or not weight.is_floating_point() for weight in weights):  # experts, images or others' codes
        return None
    every = quantized_size(model) + sum(weight.numel() for weight in weights)
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    passes = 3 if has_reference else 2
    return 2 * (passes * every + trained)


def tokens_at_peak(model: Any, has_reference: bool, precision: str, device: torch.device, ranks: int) -> float | None:
    """Return the tokens a second that the job's GPUs would train on at their peak, if that is known."""
    if device.type != "cuda" or precision == "fp32":
        return None
    peak = peak_of(torch.cuda.get_device_name(device))
    if peak is None:
        return None
    operations = operations_per_token(model, has_reference)
    return ranks * peak / operations if operations else None

"""A number that changes when a split's samples do, whatever their order and however they are batched."""

from typing import Any

import numpy as np
import torch

from trainer.device.cuda import map_tensors
from trainer.loader.seeds import spread

_VALUES_PER_SAMPLE = 256
_ODD_WEIGHTS = spread(0, 0, _VALUES_PER_SAMPLE) * np.uint64(2) + np.uint64(1)


def fingerprint(batch: Any, samples: int) -> int:
    """Return the fingerprint of a batch on the host. A split's fingerprint is the sum over its batches."""
    totals = np.zeros(samples, np.uint64)
    tensors: list[torch.Tensor] = []
    map_tensors(lambda tensor: tensors.append(tensor) or tensor, batch)  # type: ignore[func-returns-value]
    for tensor in tensors:
        is_plain = tensor.numel() and tensor.layout == torch.strided and not tensor.is_complex()
        if is_plain and tensor.shape[:1] == (samples,):
            rows = tensor.detach().reshape(samples, -1)
            values = rows[:, :: rows.shape[1] // _VALUES_PER_SAMPLE + 1].double().cpu().contiguous().numpy()
            totals = _mix(totals + (_mix(values.view(np.uint64)) * _ODD_WEIGHTS[: values.shape[1]]).sum(1))
    return samples + int(totals.sum())


def _mix(values: np.ndarray) -> np.ndarray:
    values = (values ^ (values >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(29))

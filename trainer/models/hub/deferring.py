"""Builds a transformers model whose matrices are placeholders, so that no process holds all of its weights."""

from typing import Any

import torch

from trainer import deferred
from trainer.compat.transformers import initialize_only, kept_in_float32


@torch.no_grad()
def defer_weights(model: Any, new: set[str], dtype: torch.dtype, generator_state: torch.Tensor) -> None:
    """Turn a model that is mapped from its file, in the file's dtype, into one of `dtype`.

    Its `new` parameters are drawn again, from the state that the generator had before loading. They are then the same
    as if the model had been loaded in that dtype.
    """
    is_converted = model.dtype != dtype
    kept_wide = kept_in_float32(model)
    for name, parameter in model.named_parameters():
        wanted = torch.float32 if any(part in name for part in kept_wide) else dtype
        if parameter.ndim > 1 and name not in new:
            deferred.defer(parameter, parameter.data, wanted)
        else:
            parameter.data = parameter.data.to(wanted, copy=True)
    for buffer in model.buffers():
        if buffer.is_floating_point() and buffer.element_size() < dtype.itemsize:
            buffer.data = buffer.data.to(dtype)
    for config in (model.config, *(getattr(model.config, key, None) for key in model.config.sub_configs)):
        if config is not None:
            config.dtype = dtype
    if is_converted and new:
        torch.set_rng_state(generator_state)
        initialize_only(model, new)

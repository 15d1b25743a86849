"""What is needed to try out any transformers model, wherever it was built."""

import sys
from typing import Any

TEXTS = ["Is this the same model, in 2 places?", "Naïve CHECKS fail"]


def unwrapped(model: Any) -> Any:
    """Return the transformers model within peft's wrapper. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_transformers_model(model: Any) -> bool:
    transformers = sys.modules.get("transformers")  # if it is not imported, there is no such model
    return transformers is not None and isinstance(unwrapped(model), transformers.PreTrainedModel)

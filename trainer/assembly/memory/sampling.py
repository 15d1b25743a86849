"""How much memory the model's answers take while they are sampled, and how many fit at once."""

from dataclasses import dataclass
from typing import Any

from trainer.assembly.memory.workload import Workload
from trainer.compat.transformers import text_config
from trainer.loader.sampler import ceil_div

_STEADY_TOKENS = 65_536  # an invariant run's batches may not depend on its hardware
_LOGIT_BYTES = 14  # a logit in 16 bits, and three float32 tensors like it
_LAYERS_COPIED = 3  # while the cache drops rows or attention repeats its heads


@dataclass(frozen=True)
class Sampling:
    """The most tokens that a batch of prompts and answers may have, and the bytes that sampling it takes."""

    tokens: int | None = None
    memory: float = 0


def plan_sampling(workload: Workload, spare: float, gathered: float) -> Sampling:
    """Fit the cache into `spare` bytes, of which a sharded model's `gathered` weights take some."""
    config = text_config(workload.model)
    longest = workload.longest
    if not (workload.rollouts and config and longest):
        return Sampling()
    train = workload.config.train
    answers = workload.rollouts.answers
    size = _bytes_of_a_token(config, 4 if workload.style.precision == "fp32" else 2, answers)
    size += _LOGIT_BYTES * config.vocab_size / longest
    fitting = max(int((spare - gathered) / size / longest), 1)
    # A power of two, so that a little more or less free memory gives the same batches.
    rows = min(1 << (fitting.bit_length() - 1), 1 << (train.batch_size * answers - 1).bit_length())
    tokens = _STEADY_TOKENS if train.invariant else rows * longest
    own_share = ceil_div(train.batch_size, workload.hardware.ranks) * answers * longest
    return Sampling(tokens, gathered + size * max(min(tokens, own_share), longest))


def _bytes_of_a_token(config: Any, value_bytes: int, answers: int) -> float:
    width = getattr(config, "hidden_size", 0)
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_width = getattr(config, "head_dim", None) or width // heads
    layers = getattr(config, "num_hidden_layers", 0) + _LAYERS_COPIED
    cached = 2 * layers * key_heads * head_width * value_bytes
    # A prompt passes the model once for all its answers, and keeps one block's activations meanwhile.
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * width
    return cached + (6 * width + 3 * inner) * value_bytes / answers

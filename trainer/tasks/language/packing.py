"""Lays a micro-batch's sequences end to end, and proves on the model that they do not see each other."""

import inspect
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from trainer.compat.peft import bare_model
from trainer.compat.transformers import attention_of, config_of, has_extra_loss
from trainer.errors import is_out_of_memory
from trainer.interfaces.task import Setup
from trainer.protocols import IGNORED_LABEL
from trainer.tasks.language.attention import Buckets, bounds_of, in_buckets, use_buckets

log = logging.getLogger(__name__)

# Under `positions` and `flash`, transformers keeps the sequences apart itself.
Packing = Literal["buckets", "positions", "flash"]

_LONGEST_MASKED_ROW = 2048  # beyond it, a mask over the whole row costs more than padding does
# How far a sequence's logits may move, as a share of the largest.
_LEAK = 1e-5  # when the sequence before it changes
_ROUNDING = 1e-3  # when it is packed, in float32 on a CPU
_COARSE_ROUNDING = 0.05  # when it is packed, anywhere else


class TokenBatch(NamedTuple):
    """A micro-batch as the model gets it. It is made on the host, where finding the scored tokens waits for nothing."""

    inputs: dict[str, Any]
    labels: Tensor  # in the padded layout, and aligned with the tokens
    slots: Tensor  # in the padded layout, the flat place of each token whose next one is scored
    places: Tensor  # the same places in the model's input
    targets: Tensor  # those next tokens
    buckets: Buckets | None = None
    extras: dict[str, Tensor] | None = None  # what the loss needs and the model does not

    @classmethod
    def of(cls, inputs: dict[str, Any], labels: Tensor, targets: Tensor, packing: Packing | None) -> "TokenBatch":
        slots = (targets.flatten() != IGNORED_LABEL).nonzero()[:, 0]
        padded = cls(inputs, labels, slots, places=slots, targets=targets.flatten()[slots])
        is_plain = inputs.keys() == {"input_ids", "attention_mask"} and inputs["attention_mask"] is not None
        if not packing or not is_plain:
            return padded
        is_real = inputs["attention_mask"].bool()
        if packing == "positions" and is_real.sum() > _LONGEST_MASKED_ROW:
            return padded
        tokens = inputs["input_ids"][is_real][None]
        inputs = {"input_ids": tokens, "position_ids": (is_real.cumsum(1) - 1)[is_real][None]}
        places = (is_real.flatten().cumsum(0) - 1)[slots]
        lengths = is_real.sum(1)
        if packing == "buckets":
            inputs["attention_mask"] = torch.ones_like(tokens)  # with none, transformers would search the positions
            return padded._replace(inputs=inputs, places=places, buckets=Buckets.of(lengths))
        if packing == "flash":  # or every layer would search the positions, and wait for the GPU
            inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds_of(lengths))
            inputs |= dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max()))
        return padded._replace(inputs=inputs, places=places)

    def sharing(self, repeated: Tensor, is_real: Tensor) -> "TokenBatch":
        """Leave out of a row in buckets each sequence's first `repeated` tokens, which the one before it has too."""
        assert self.buckets
        is_own = is_real & (torch.arange(is_real.shape[1], device=is_real.device) >= repeated[:, None])
        places = (is_own.flatten().cumsum(0) - 1).view(is_own.shape)
        firsts = (repeated == 0).nonzero()[:, 0][(repeated == 0).cumsum(0) - 1]  # the sequence that has them
        sources = torch.where(is_own, places, places[firsts])[is_real]
        owners = is_own[is_real].nonzero()[:, 0]
        return self._replace(
            inputs={name: values[:, owners] for name, values in self.inputs.items()},
            places=sources[self.places],
            buckets=self.buckets._replace(sources=sources, owners=owners),
        )

    def run(self, model: Any, **more: Any) -> Any:
        with in_buckets(self.buckets):
            return model(**self.inputs, **{"use_cache": False, **more})

    def sums(self, values: Tensor) -> Tensor:
        """Add up a value of each scored token for each sequence, in an order that is the same in every run."""
        return values.new_zeros(self.labels.numel()).index_copy(0, self.slots, values).view(self.labels.shape).sum(1)


def trial_batch(sequences: list[list[int]], packing: Packing | None, device: torch.device) -> TokenBatch:
    width = max(map(len, sequences))
    labels = torch.tensor([row + [IGNORED_LABEL] * (width - len(row)) for row in sequences], device=device)
    inputs = {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long()}
    return TokenBatch.of(inputs, labels, torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL), packing)


def counts_places_in_row(config: Any) -> bool:
    """Whether attention goes by a token's place in the row and not by its position, as Llama 4's does.

    That begins only after thousands of tokens, so no short trial shows it.
    """
    text = config.get_text_config()
    return bool(getattr(text, "attn_temperature_tuning", False) or getattr(text, "attention_chunk_size", None))


def _logits(model: Any, rows: TokenBatch) -> Tensor:
    return rows.run(model).logits


def choose_packing(
    models: list[Any], setup: Setup, others: Sequence[Any] = (), outputs_of: Callable[..., Tensor] = _logits
) -> Packing | None:
    """Return the fastest way that passes the proof on all ranks.

    `models` are the model and any reference. `others` get the same batches, and need a proof of their own.
    """
    tried = [models[0], *others]

    def passes(packing: Packing) -> bool:
        return all(setup.agree(_is_isolated(model, packing, setup, outputs_of)) for model in tried)

    if all(map(_may_be_packed, tried)):
        with ExitStack() as undo:
            # Those modes compile the model as a whole, and would make a CUDA graph for each layout of buckets.
            can = not setup.config.train.compiles_graphs
            can = can and all(use_buckets(bare_model(m), undo) for m in (*models, *others))
            if can and passes("buckets"):
                setup.undo.enter_context(undo.pop_all())
                return _announced("buckets")
        packing: Packing = "flash" if "flash" in str(attention_of(bare_model(models[0]).config)) else "positions"
        if passes(packing):
            return _announced(packing)
    log.info("samples are padded and not packed, since this model would let those of one row affect each other")
    return None


def _may_be_packed(model: Any) -> bool:
    bare = bare_model(model)
    takes_positions = "position_ids" in inspect.signature(type(bare).forward).parameters
    return takes_positions and config_of(bare) is not None and not counts_places_in_row(bare.config)


def can_share_prompts(model: Any, setup: Setup) -> bool:
    """Whether sequences in buckets may share their first tokens, and still get their own logits on all ranks."""
    config = bare_model(model).config.get_text_config()
    goes_by_length = re.search("longrope|dynamic", str(getattr(config, "rope_parameters", None)))
    if goes_by_length or has_extra_loss(model):  # a router's loss would count a prompt only once
        return False
    size = min(config.vocab_size, 1000)
    prompt, first, second = (
        [(start + 7 * n) % size for n in range(count)] for start, count in ((3, 7), (5, 4), (8, 5))
    )
    apart = trial_batch([prompt + first, prompt + second], "buckets", setup.device)
    shared = apart.sharing(torch.tensor([0, len(prompt)]).to(setup.device), apart.labels != IGNORED_LABEL)
    expected, found = (_logits(model, rows)[0, rows.places].float().nan_to_num(neginf=0) for rows in (apart, shared))
    return setup.agree(bool((found - expected).abs().max() <= _rounding(model, setup) * expected.abs().max()))


def _rounding(model_or_output: Any, setup: Setup) -> float:
    is_exact = model_or_output.dtype == torch.float32 and setup.device.type == "cpu" and setup.dtype == torch.float32
    return _ROUNDING if is_exact else _COARSE_ROUNDING


def _announced(packing: Packing) -> Packing:
    log.info("samples are packed, as a trial on this model has shown that they do not see each other")
    return packing


def _is_isolated(model: Any, packing: Packing, setup: Setup, outputs_of: Callable[..., Tensor]) -> bool:
    """A sequence's logits must not change with the one before it, and must be those that it has alone."""
    size = min(bare_model(model).config.get_text_config().vocab_size, 1000)
    first, other, second = ([(start + 7 * n) % size for n in range(count)] for start, count in ((3, 7), (5, 7), (8, 6)))
    try:
        after_first, after_other, alone = (
            outputs_of(model, trial_batch(rows, layout, setup.device))[0, -len(second) :]
            for rows, layout in (([first, second], packing), ([other, second], packing), ([second], None))
        )
    except (TypeError, ValueError, AttributeError, RuntimeError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        setup.abandon_pass()
        return False
    rounding = _rounding(alone, setup)
    after_first, after_other, alone = (
        logits.float().nan_to_num(neginf=0) for logits in (after_first, after_other, alone)
    )
    leak = (after_first - after_other).abs().max()
    shift = (after_first - alone).abs().max()
    scale = alone.abs().max()
    return bool(leak <= _LEAK * scale and shift <= rounding * scale)

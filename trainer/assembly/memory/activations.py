"""How much memory a pass takes for each token, or for each sample. It needs no weights, no data and no GPU."""

import copy
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainer import compat
from trainer.compat.peft import bare_model, spare_casts
from trainer.compat.transformers import attention_of, text_config
from trainer.device.choice import DTYPES, autocast
from trainer.errors import headline
from trainer.interfaces.model import info_of
from trainer.interfaces.task import TuningImitation
from trainer.parallel.blocks import find_blocks

log = logging.getLogger(__name__)

_LOGIT_BYTES = 14  # a logit in 16 bits, and in float32 its copy, its log-probability and its gradient
_SCORE_BYTES = 14  # likewise an attention score, with its dropout
_BACKWARD_SHARE = 0.4  # the gradients within a block, beside what it has kept
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Activations:
    """Bytes at a pass's peak, for each token, or for each sample if samples have no lengths."""

    kept: float
    recomputed: float  # if each block keeps only its inputs
    is_measured: bool = True


@dataclass(frozen=True)
class PassStyle:
    """What, besides the model, decides the memory of a pass."""

    precision: str
    on_gpu: bool
    imitate_tuning: TuningImitation | None = None  # if the pass is the tuned step's
    logit_width: int | None = None  # how many logits of a token the loss holds at once; None: all


def roughly(model: nn.Module, longest: int, classes: list[str], style: PassStyle) -> Activations:
    """A generous guess from the sizes of the matrices, for a model that reads tokens. It takes no time."""
    config = text_config(model)
    experts = getattr(config, "num_experts_per_tok", None) or 1
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    outer = {id(table) for table in tables}
    vocabulary = max(map(len, tables), default=0)
    matrices = [p for p in model.parameters() if not nn.parameter.is_lazy(p) and p.ndim > 1 and id(p) not in outer]
    inner = [matrix for matrix in matrices if len(matrix) != vocabulary]
    # Each matrix keeps a token's input and its output.
    values = sum(sum(matrix.shape[-2:]) * (experts if matrix.ndim == 3 else 1) for matrix in inner)
    value_bytes = 4 if style.precision == "fp32" else 2
    kept = 2 * value_bytes * values
    blocks = max(len(find_blocks(model, classes)), 1)
    if not style.on_gpu or attention_of(config) == "eager":
        kept += _SCORE_BYTES * longest * getattr(config, "num_attention_heads", 0) * blocks
    logits = 0
    if hasattr(model, "can_generate") and bare_model(model).can_generate():
        logits = _LOGIT_BYTES * min(vocabulary, style.logit_width or vocabulary)
    return Activations(kept + logits + 1, kept * min(0.1 + 2 / blocks, 1) + logits + 1, is_measured=False)


def outline_of(model: nn.Module) -> nn.Module:
    """Copy the model without its values."""
    tensors: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    tensors |= {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in model.parameters()}
    shared = [info_of(model).hub, getattr(model, "tokenizer", None)]  # a user's may be of any library
    return copy.deepcopy(model, tensors | {id(each): each for each in shared})


def measure(
    outline: Callable[[], nn.Module], shape: list[int], classes: list[str], style: PassStyle
) -> Activations | None:
    """Run a forward pass on fake tensors, and add up what autograd keeps. `shape` is a sample's: [tokens] for a text.

    Return None if the model needs real values, as one that routes tokens in a Python loop does.
    """
    try:
        with ExitStack() as undo:
            torchs_log = logging.getLogger("torch._subclasses.fake_tensor")  # it prints the errors that it raises
            undo.callback(torchs_log.setLevel, torchs_log.level)
            torchs_log.setLevel(logging.CRITICAL)
            # The pass gets a copy, since adapters on experts do not survive the swap of their parameters.
            return _dry_pass(outline_of(outline()), shape, classes, style, undo=undo)
    except Exception as error:  # it may be anything that a model raises
        log.info("a pass on fake tensors failed: %s", headline(error), extra={"file_only": True})
        return None


def _dry_pass(model: Any, shape: list[int], classes: list[str], style: PassStyle, undo: ExitStack) -> Activations:
    config = text_config(model) if len(shape) == 1 else None
    count = 2  # of the samples, as BatchNorm refuses one, or else of the tokens
    if config:
        count = min(shape[0], getattr(config, "max_position_embeddings", None) or shape[0])
    spare_casts(model, _CPU, undo)
    if style.imitate_tuning:
        style.imitate_tuning(model, tokens=count, precision=style.precision, kernel=_Fused.apply, undo=undo)
    tally = _Tally(find_blocks(model, classes), undo)
    undo.enter_context(compat.fake_tensors())
    state = _fake_state(model, style.precision)
    arguments = () if config else (torch.zeros((count, *shape)),)
    keywords = _text_inputs(model, count) if config else {}
    with torch.enable_grad(), autocast(style.precision, _CPU), _FusedAttention(style.on_gpu), tally.counting(state):
        output = torch.func.functional_call(model.train(), state, arguments, keywords, tie_weights=False)
    logits = getattr(output, "logits", output)
    head = _LOGIT_BYTES * logits.numel() if isinstance(logits, Tensor) else 0
    if config and style.logit_width:
        head = count * (_LOGIT_BYTES * min(config.vocab_size, style.logit_width) + 8 * config.hidden_size)
    block = max(tally.of_blocks, default=0)
    kept = tally.total + max(head, _BACKWARD_SHARE * block)
    recomputed = tally.total - sum(tally.of_blocks) + tally.inputs + max(head, (1 + _BACKWARD_SHARE) * block)
    return Activations(kept / count, recomputed / count)


def _text_inputs(model: Any, length: int) -> dict[str, Any]:
    if bare_model(model).main_input_name == "input_features":  # Whisper's length has a whole window of sound in it
        window = model.config.max_source_positions
        text = torch.zeros((1, min(max(length - window, 1), model.config.max_target_positions)), dtype=torch.long)
        features = torch.zeros((1, model.config.num_mel_bins, 2 * window))
        return {"input_features": features, "decoder_input_ids": text, "use_cache": False}
    tokens = torch.zeros((1, length), dtype=torch.long)
    inputs: dict[str, Any] = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = tokens
    if bare_model(model).can_generate():
        inputs["use_cache"] = False
    return inputs


def _fake_state(model: nn.Module, precision: str) -> dict[str, Tensor]:
    """The matrices already have autocast's dtype, since its copies of them do not grow with the pass."""
    tables = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
    state = {
        name: torch.empty(each.shape, dtype=each.dtype) for name, each in model.named_buffers(remove_duplicate=False)
    }
    for name, parameter in model.named_parameters(remove_duplicate=False):
        is_cast = parameter.ndim > 1 and name not in tables
        dtype = DTYPES.get(precision, parameter.dtype) if is_cast else parameter.dtype
        state[name] = torch.empty(parameter.shape, dtype=dtype, requires_grad=parameter.requires_grad)
    return state


class _Tally:
    """Adds up the memory of the tensors that autograd saves, in all and for each call of a block."""

    def __init__(self, blocks: list[nn.Module], undo: ExitStack) -> None:
        self.total = 0
        self.inputs = 0
        self.of_blocks: list[int] = []
        self._seen: dict[int, Tensor] = {}  # holding a tensor keeps its key from being used again
        for block in blocks:
            undo.enter_context(block.register_forward_pre_hook(self._enter_block))
            undo.enter_context(block.register_forward_hook(self._leave_block))

    def counting(self, state: dict[str, Tensor]) -> Any:
        self._seen = {compat.storage_key(tensor): tensor for tensor in state.values()}
        return torch.autograd.graph.saved_tensors_hooks(self._add, lambda tensor: tensor)

    def _add(self, tensor: Tensor) -> Tensor:
        if compat.storage_key(tensor) not in self._seen:
            self._seen[compat.storage_key(tensor)] = tensor
            self.total += tensor.untyped_storage().nbytes()
        return tensor.detach()

    def _enter_block(self, _block: nn.Module, inputs: tuple[Any, ...]) -> None:
        self.of_blocks.append(-self.total)
        self.inputs += sum(each.nbytes for each in inputs[:1] if isinstance(each, Tensor))

    def _leave_block(self, *_: Any) -> None:
        self.of_blocks[-1] += self.total


class _Fused(torch.autograd.Function):
    """Stands for a kernel that keeps only its inputs, and whose output is like the first."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])


class _FusedAttention(TorchFunctionMode):
    """On fake tensors torch would keep all of SDPA's scores. It really does so only on a CPU, under dropout."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self._on_gpu = on_gpu

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not functional.scaled_dot_product_attention or (kwargs.get("dropout_p") and not self._on_gpu):
            return function(*args, **kwargs)
        query, key, value = (each.to(args[2].dtype) for each in args[:3])
        output = _Fused.apply(query, key, value)
        return output if output.shape[-1] == value.shape[-1] else output[..., : value.shape[-1]]

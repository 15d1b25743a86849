"""LoRA through peft. The model's state dict leaves out the base weights, and a fingerprint identifies them."""

import functools
import re
import warnings
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer import deferred
from trainer.config.schema import require, require_fraction
from trainer.errors import UserError, first_line, some, suggest
from trainer.models.hub.files import Origin

# peft finds the experts of a mixture by the names that they had as layers of their own.
_OF_EXPERTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


@dataclass
class Adapters:
    rank: int
    alpha: Any
    dropout: float
    modules: Any
    unreached: list[str]  # modules that get none
    new_tokens: list[int]  # their rows of the embeddings are trained


def with_adapters(
    model: Any,
    origin: Origin,
    trained: set[str],
    target_kind: str,
    adapters: Adapters,
    is_outline: bool,
    ranks: deferred.Ranks | None = None,
) -> Any:
    """`trained` names the parameters that are trained in full: the head, and any that the base has no weights for."""
    try:
        import peft
    except ImportError:
        raise UserError("model.lora_rank needs the transformers extra. Install it: pip install peft.") from None
    rank, alpha, dropout = adapters.rank, adapters.alpha, adapters.dropout
    require_fraction("model.lora_dropout", dropout)
    require(alpha is None or (isinstance(alpha, int | float) and alpha > 0), "model.lora_alpha", alpha, "above 0")
    alpha = alpha or 2 * rank
    untouched = (parameter for name, parameter in model.named_parameters() if name not in trained)
    base = {
        "name": origin.name,
        "revision": origin.revision,
        "fingerprint": None if is_outline else deferred.fingerprint(untouched, ranks),
        "alpha": alpha,
        "dtype": str(model.dtype).removeprefix("torch."),
    }
    # peft copies a head as one module, and a copy within that copy would never be called.
    body = f"{model.base_model_prefix}."
    whole = sorted({name.rpartition(".")[0] if name.startswith(body) else name.partition(".")[0] for name in trained})
    if target_kind == "text":
        kind = "CAUSAL_LM" if model.can_generate() else None
    elif target_kind in ("sequence", "tags"):
        kind = "SEQ_2_SEQ_LM" if target_kind == "sequence" else "TOKEN_CLS"
    else:
        kind = "SEQ_CLS" if type(model).__name__.endswith("ForSequenceClassification") else None
    settings = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=_layers(model, adapters, whole),
        exclude_modules="|".join(rf"{re.escape(name)}\..*" for name in adapters.unreached) or None,
        trainable_token_indices=_new_rows(model, adapters.new_tokens),
        modules_to_save=whole or None,
        task_type=kind,
    )
    for name in whole if not is_outline else ():  # peft copies these
        for parameter in model.get_submodule(name).parameters():
            deferred.fill(parameter)
    model.name_or_path = str(origin.merged or origin.name)  # exported adapters name their base by it
    try:
        with warnings.catch_warnings(), torch.device("meta") if is_outline else nullcontext():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            adapted = peft.get_peft_model(model, settings, revision=origin.revision)
    except ValueError as error:
        raise UserError(f"cannot add adapters: {first_line(error)[:200]} Name layers in model.lora_modules.") from None
    if (
        _has_experts(model)
        and isinstance(adapters.modules, list)
        and (named := set(adapters.modules) & set(_OF_EXPERTS))
    ):
        _refuse_unmatched(adapted, named)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    if model.dtype != torch.float32:
        for name in whole:
            model.get_submodule(name).register_forward_pre_hook(_in_float32)
    frozen = {name for name, value in adapted.named_parameters(remove_duplicate=False) if not value.requires_grad}
    adapted.register_state_dict_post_hook(functools.partial(_leave_out, frozen))
    adapted.base_weights = base
    return adapted


class _OutsideAutocast:
    """True whenever autocast is off for this kind of device."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type

    def __bool__(self) -> bool:
        return not torch.is_autocast_enabled(self._device_type)


def spare_casts(model: nn.Module, device: torch.device, undo: ExitStack) -> None:
    """peft casts each input to the adapters' float32. Autocast would cast it back, and autograd would keep the copy."""
    switch = _OutsideAutocast(device.type)
    for layer in model.modules():
        if getattr(layer, "cast_input_dtype_enabled", None) is True:
            undo.callback(setattr, layer, "cast_input_dtype_enabled", True)
            layer.cast_input_dtype_enabled = switch  # type: ignore[assignment]


def _has_experts(model: Any) -> bool:
    return any("experts." in name and parameter.ndim == 3 for name, parameter in model.named_parameters())


def _refuse_unmatched(adapted: Any, named: set[str]) -> None:
    trained = [name for name, parameter in adapted.named_parameters() if parameter.requires_grad]
    if not any(".experts." in name or not named.isdisjoint(name.split(".")) for name in trained):
        raise UserError(f"peft finds no layer {some(sorted(named))} in this model (model.lora_modules). Leave it out.")


def _new_rows(model: Any, tokens: list[int]) -> dict[str, list[int]] | None:
    layers: Any = [model.get_input_embeddings(), model.get_output_embeddings()] if tokens else [None, None]
    is_tied = layers[1] is not None and layers[0].weight is layers[1].weight  # peft then sees to the output itself
    return {name: tokens for name, module in model.named_modules() if module in layers[: 1 if is_tied else 2]} or None


def _layers(model: Any, adapters: Adapters, whole: list[str]) -> list[str] | str:
    from transformers.pytorch_utils import Conv1D

    modules = {
        name: module
        for name, module in model.named_modules()
        if not f"{name}.".startswith(tuple(f"{w}." for w in whole))
    }
    named, has_experts = adapters.modules, _has_experts(model)
    if named in (None, "all-linear"):
        if has_experts:
            return "all-linear"
        output = model.get_output_embeddings()
        return [
            name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D) and module is not output
        ]
    wanted = list(map(str, named if isinstance(named, list) else [named]))
    for ending in wanted:
        is_known = any(f".{name}".endswith(f".{ending}") for name in modules)
        if not is_known and not (has_experts and ending in _OF_EXPERTS):
            hint = suggest(ending, {name.rpartition(".")[2] for name in modules})
            raise UserError(f"the model has no layer {ending} (model.lora_modules). {hint}")
    return wanted


def _in_float32(_module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value.float() if torch.is_tensor(value) and value.is_floating_point() else value for value in inputs)


def _leave_out(frozen: set[str], _module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for name in frozen:
        state.pop(prefix + name, None)

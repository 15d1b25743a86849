"""LoRA through peft. The model's state dict leaves out the base weights, and a fingerprint identifies them."""

import functools
import re
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer import deferred
from trainer.compat.peft import PREFIX
from trainer.config.schema import require, require_fraction
from trainer.errors import UserError, first_line, some, suggest
from trainer.models.hub.files import Origin

# peft finds the experts of a mixture by the names that they had as layers of their own.
_OF_EXPERTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


# The kernels of these models read the weights of a Mamba block's out_proj directly, and so would skip its adapter.
_WITH_MAMBA_KERNELS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


@dataclass
class SavedAdapters:
    """What a checkpoint says about its adapters. That decides what is built, whatever has happened to the base."""

    layers: list[str]  # those that have one
    whole: list[str]  # the modules that are trained in full
    tokens: list[int] | None  # those whose rows are trained, if they are recorded
    token_count: int
    fingerprint: str | None

    @classmethod
    def of(cls, state: Mapping[str, Any], base: Mapping[str, Any]) -> "SavedAdapters":
        def owners(mark: str) -> list[str]:
            return sorted({name.partition(mark)[0].removeprefix(PREFIX) for name in state if mark in name})

        count = max((len(value) for name, value in state.items() if ".trainable_tokens_delta." in name), default=0)
        return cls(owners(".lora_"), owners(".modules_to_save."), base.get("tokens"), count, base["fingerprint"])


@dataclass
class Adapters:
    """The settings of LoRA."""

    rank: int
    alpha: Any
    dropout: float
    modules: Any
    unreached: list[str]  # modules that get none
    new_tokens: list[int]  # their rows of the embeddings are trained
    saved: SavedAdapters | None = None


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
    # peft copies a head as one module, and a copy within that copy would never be called.
    body = f"{model.base_model_prefix}."
    is_bare = model.base_model is model
    owners = {
        name: name.rpartition(".")[0] if is_bare or name.startswith(body) else name.partition(".")[0]
        for name in trained
    }
    whole = adapters.saved.whole if adapters.saved else sorted(set(owners.values()))
    untouched = (parameter for name, parameter in model.named_parameters() if owners.get(name) not in whole)
    base = {
        "name": origin.name,
        "revision": origin.revision,
        "fingerprint": None if is_outline else deferred.fingerprint(untouched, ranks),
        "alpha": alpha,
        "dtype": str(model.dtype).removeprefix("torch."),
        "tokens": adapters.new_tokens,
    }
    if (
        adapters.saved
        and adapters.saved.tokens is None
        and base["fingerprint"] not in (None, adapters.saved.fingerprint)
    ):
        # A record without tokens may have counted the published head as a part of the base.
        with_head = (
            value for name, value in model.named_parameters() if name not in trained or not name.startswith(body)
        )
        base["fingerprint"] = deferred.fingerprint(with_head, ranks)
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
        exclude_modules=_excluded(model, adapters),
        trainable_token_indices=rows_by_layer(model, adapters.new_tokens),
        modules_to_save=whole or None,
        task_type=kind,
    )
    copied = [*whole, *(rows_by_layer(model, adapters.new_tokens) or ())]
    for name in copied if not is_outline else ():
        for parameter in model.get_submodule(name).parameters():
            deferred.fill(parameter)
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


def _excluded(model: Any, adapters: Adapters) -> str | None:
    adapted = adapters.saved.layers if adapters.saved else []
    unreached = [name for name in adapters.unreached if not any(layer.startswith(f"{name}.") for layer in adapted)]
    patterns = [rf"{re.escape(name)}\..*" for name in unreached]
    if model.config.model_type in _WITH_MAMBA_KERNELS and adapters.modules in (None, "all-linear"):
        patterns.append(r".*\.(out_proj|dt_proj)")
    return "|".join(patterns) or None


def _has_experts(model: Any) -> bool:
    return any("experts." in name and parameter.ndim == 3 for name, parameter in model.named_parameters())


def _refuse_unmatched(adapted: Any, named: set[str]) -> None:
    trained = [name for name, parameter in adapted.named_parameters() if parameter.requires_grad]
    if not any(".experts." in name or not named.isdisjoint(name.split(".")) for name in trained):
        raise UserError(f"peft finds no layer {some(sorted(named))} in this model (model.lora_modules). Leave it out.")


def own_weight(layer: Any) -> Any:
    """Return a layer's published matrix. The `weight` of one with trained rows is worked out anew at each use."""
    return getattr(layer, "original_module", layer).weight


def rows_by_layer(model: Any, tokens: list[int]) -> dict[str, list[int]] | None:
    """Name the embedding and the head, for peft's trainable_token_indices. It sees to a tied head itself."""
    layers: Any = [model.get_input_embeddings(), model.get_output_embeddings()] if tokens else [None, None]
    is_tied = layers[1] is not None and own_weight(layers[0]) is own_weight(layers[1])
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
        saved = adapters.saved.layers if adapters.saved else []
        if saved and all(isinstance(modules.get(name), nn.Linear | Conv1D) for name in saved):
            return saved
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

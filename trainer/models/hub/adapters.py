"""LoRA through peft. The model's state dict leaves out the base weights, and a fingerprint identifies them."""

import functools
import re
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from trainer import deferred
from trainer.config.schema import require, require_fraction
from trainer.errors import UserError, first_line, some, suggest
from trainer.interfaces.model import BaseWeights, ModelRequest, SavedAdapters
from trainer.models.hub.pretrained import Pretrained

# peft finds the experts of a mixture by the names that they had as layers of their own.
_OF_EXPERTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


# The kernels of these models read the weights of a Mamba block's out_proj directly, and so would skip its adapter.
_WITH_MAMBA_KERNELS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


@dataclass
class Adapters:
    """The settings of LoRA."""

    rank: int
    alpha: Any
    dropout: float
    modules: Any
    unreached: list[str] = field(default_factory=list)  # modules that get none
    new_tokens: list[int] = field(default_factory=list)  # their rows of the embeddings are trained
    saved: SavedAdapters | None = None


def with_adapters(
    model: Any, hub: Pretrained, adapters: Adapters, *, trained: set[str], request: ModelRequest
) -> tuple[Any, BaseWeights]:
    """Return the model in peft's wrapper, and the record of its base.

    `trained` names the parameters that are trained in full: the head, and any that the base has no weights for.
    """
    try:
        import peft
    except ImportError:
        raise UserError("model.lora_rank needs the transformers extra. Install it: pip install peft.") from None
    alpha = adapters.alpha
    require_fraction("model.lora_dropout", adapters.dropout)
    require(alpha is None or (isinstance(alpha, int | float) and alpha > 0), "model.lora_alpha", alpha, "above 0")
    alpha = alpha or 2 * adapters.rank
    owners = _owners(model, trained)
    whole = adapters.saved.whole if adapters.saved else sorted(set(owners.values()))
    base: BaseWeights = {
        "name": hub.origin.name,
        "revision": hub.revision,
        "fingerprint": None if request.is_outline else _fingerprint(model, owners, whole, request),
        "alpha": alpha,
        "dtype": str(model.dtype).removeprefix("torch."),
        "tokens": adapters.new_tokens,
    }
    settings = peft.LoraConfig(
        r=adapters.rank,
        lora_alpha=alpha,
        lora_dropout=adapters.dropout,
        target_modules=_layers(model, adapters, whole),
        exclude_modules=_excluded(model, adapters),
        trainable_token_indices=rows_by_layer(model, adapters.new_tokens),
        modules_to_save=whole or None,
        task_type=_task_type(model, hub.target_kind),
    )
    if not request.is_outline:
        for name in (*whole, *(rows_by_layer(model, adapters.new_tokens) or ())):  # peft copies their values
            for parameter in model.get_submodule(name).parameters():
                deferred.fill(parameter)
    try:
        with warnings.catch_warnings(), torch.device("meta") if request.is_outline else nullcontext():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            adapted = peft.get_peft_model(model, settings, revision=hub.revision)
    except ValueError as error:
        raise UserError(f"cannot add adapters: {first_line(error)[:200]} Name layers in model.lora_modules.") from None
    if _has_experts(model) and isinstance(adapters.modules, list):
        _refuse_unmatched(adapted, set(adapters.modules) & set(_OF_EXPERTS))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    if model.dtype != torch.float32:
        for name in whole:
            model.get_submodule(name).register_forward_pre_hook(_in_float32)
    frozen = {name for name, value in adapted.named_parameters(remove_duplicate=False) if not value.requires_grad}
    adapted.register_state_dict_post_hook(functools.partial(_leave_out, frozen))
    return adapted, base


def _owners(model: Any, trained: set[str]) -> dict[str, str]:
    """Name the module that peft must copy for each parameter that is trained in full."""
    is_bare = model.base_model is model
    owners = {}
    for name in trained:
        is_of_body = is_bare or name.startswith(f"{model.base_model_prefix}.")
        # peft copies a head as one module, and a copy within that copy would never be called.
        owners[name] = name.rpartition(".")[0] if is_of_body else name.partition(".")[0]
    return owners


def _fingerprint(model: Any, owners: dict[str, str], whole: list[str], request: ModelRequest) -> str:
    untouched = (parameter for name, parameter in model.named_parameters() if owners.get(name) not in whole)
    fingerprint = deferred.fingerprint(untouched, request.ranks)
    saved = request.adapters
    if saved is None or saved.tokens is not None or fingerprint == saved.fingerprint:
        return fingerprint
    # A record without tokens may have counted the published head as a part of the base.
    body = f"{model.base_model_prefix}."
    with_head = (value for name, value in model.named_parameters() if name not in owners or not name.startswith(body))
    return deferred.fingerprint(with_head, request.ranks)


def _task_type(model: Any, target_kind: str) -> str | None:
    """Return peft's name for what the model does."""
    if target_kind == "text":
        return "CAUSAL_LM" if model.can_generate() else None
    if target_kind == "sequence":
        return "SEQ_2_SEQ_LM"
    if target_kind == "tags":
        return "TOKEN_CLS"
    return "SEQ_CLS" if type(model).__name__.endswith("ForSequenceClassification") else None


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
    if named and not any(".experts." in name or not named.isdisjoint(name.split(".")) for name in trained):
        raise UserError(f"peft finds no layer {some(sorted(named))} in this model (model.lora_modules). Leave it out.")


def own_weight(layer: Any) -> Any:
    """Return a layer's published matrix. The `weight` of one with trained rows is worked out anew at each use."""
    return getattr(layer, "original_module", layer).weight


def rows_by_layer(model: Any, tokens: list[int]) -> dict[str, list[int]] | None:
    """Name the embedding and the head, for peft's trainable_token_indices. It sees to a tied head itself."""
    if not tokens:
        return None
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_tied = head is not None and own_weight(embedding) is own_weight(head)
    layers = [embedding] if is_tied else [embedding, head]
    return {name: tokens for name, module in model.named_modules() if module in layers} or None


def _layers(model: Any, adapters: Adapters, whole: list[str]) -> list[str] | str:
    from transformers.pytorch_utils import Conv1D

    modules = {
        name: module
        for name, module in model.named_modules()
        if not f"{name}.".startswith(tuple(f"{w}." for w in whole))
    }
    named = adapters.modules
    has_experts = _has_experts(model)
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

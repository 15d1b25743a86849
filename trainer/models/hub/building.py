"""Builds a transformers model that fits the data, with its tokenizer or image processor."""

import copy
import importlib.util
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer import deferred
from trainer.config.schema import UNSTATED, require, require_int
from trainer.errors import UserError, first_line, some, suggest
from trainer.models.hub import chat, heads, quantization, vocabulary
from trainer.models.hub.adapters import Adapters, with_adapters
from trainer.models.hub.deferring import defer_weights, without_weights
from trainer.models.hub.files import Origin, quietly
from trainer.models.hub.pictures import preprocessing_of
from trainer.models.hub.pooling import published_length, published_pooling
from trainer.models.hub.quantization import check_quantize

log = logging.getLogger(__name__)

_GENERATED = ("text", "sequence")  # the kinds of target that need no new head
_REPLACED = ("id2label", "label2id")
_TOWER = re.compile(r"(\w+\.)?(vision_\w+|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)")


@dataclass
class Pretrained:
    """Where a transformers model came from and what belongs to it. The model holds this as `model.hub`."""

    origin: Origin
    folder: Path  # where its config and its processor were read from
    config: Any
    auto_class: Any
    processor: Any  # its tokenizer or image processor
    takes_images: bool
    generation_config: Any = None
    padding_side: str | None = None  # as published, for a model that generates
    new_tokens: list[int] = field(default_factory=list)  # those that the published embeddings have no rows for
    template_tokens: list[int] = field(default_factory=list)  # those of a chat template that the model has not learned
    stop_tokens: list[int] = field(default_factory=list)  # those that end a turn
    options: dict[str, Any] = field(default_factory=dict)  # further arguments for building the model

    def keep(self, run_dir: Path) -> None:
        parts = [part for part in (self.config, self.processor_to_save(), self.generation_config) if part is not None]
        self.origin.keep(run_dir, self.folder, parts)

    def processor_to_save(self) -> Any:
        """Training pads on the right, but generating in a batch needs the side that the model was published with."""
        if self.padding_side in (None, getattr(self.processor, "padding_side", None)):
            return self.processor
        processor = copy.deepcopy(self.processor)
        processor.padding_side = self.padding_side
        processor.init_kwargs["padding_side"] = self.padding_side  # transformers saves only the settings named there
        return processor


def transformers_model(
    name: str,
    target_kind: str,
    class_names: list[str] | None,
    num_classes: int | None,
    input_shape: list[int] | None,
    vocabulary_size: int | None,
    fetch_weights: bool,
    run_dir: str | None,
    pretrained: bool = True,
    revision: str | None = None,
    auto_class: str | None = None,
    config: dict[str, Any] | None = None,
    dtype: str = "auto",
    gradient_checkpointing: bool = False,
    trust_remote_code: bool = False,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_modules: Any = None,
    use_kernels: bool = False,
    quantize: str | None = None,
    loading: str = "whole",
    attention: str | None = None,
    chat_template: str | None = None,
    ranks: deferred.Ranks | None = None,
) -> nn.Module:
    """With the `loading` deferred, the matrices are placeholders that know their values.

    An outline has no values, and has its tokenizer only if `loading` is tokenizer. A `chat_template` says that the data
    has conversations: it is the user's own, or empty for the model's. `ranks` all make this call, and share its work.
    """
    dtype = "float32" if dtype == "auto" else dtype  # a run settles it, by its precision
    is_outline, target_kind = (
        loading in ("outline", "tokenizer"),
        "text" if target_kind == "preference" else target_kind,
    )
    check_quantize(quantize, lora_rank)
    _check_settings(
        dtype,
        lora_rank,
        pretrained=pretrained,
        gradient_checkpointing=gradient_checkpointing,
        trust_remote_code=trust_remote_code,
        use_kernels=use_kernels,
    )
    if vocabulary_size:
        raise UserError("data=text has a vocabulary of its own, and this model has a tokenizer. Use data=table.")
    origin = Origin(str(name), revision and str(revision), trust_remote_code, run_dir)
    kept = None if fetch_weights else origin.kept_in(run_dir)
    loads_weights = not is_outline and pretrained and (fetch_weights or lora_rank is not None)
    published = kept if kept and not loads_weights else origin.fetch(loads_weights, is_known=kept is not None)
    labels = class_names or (heads.unnamed(num_classes) if num_classes else None)
    with _loading(origin):
        settings = _read_config(origin, kept or published)
        _change(settings, config or {}, "model.config")
        if target_kind == UNSTATED:  # a task of the user's own, which gets the model as it was published
            target_kind = "text" if heads.is_language_model(settings) and not (labels or auto_class) else "class"
        maker, takes_images = heads.choose_class(settings, auto_class, target_kind, bool(input_shape))
        hub = Pretrained(origin, kept or published, settings, maker, None, takes_images)
        if loading != "outline":
            _open_processor(hub, target_kind, chat_template)
        if chat_template is not None and lora_rank is not None and loading != "outline":
            hub.template_tokens = chat.untrained_tokens(hub.processor, _read_processor(hub, published))
        if target_kind == "vector":
            _read_sentence_settings(hub)
        if attention:
            _refuse_fetched_attention(str(attention), use_kernels)
            hub.options["attn_implementation"] = str(attention)
        own_labels = heads.labels_of(hub.config)
        if labels and target_kind not in _GENERATED:
            heads.name_outputs(hub.config, labels, target_kind)
        # A model that is built from nothing draws all its weights in one order, and so is built whole.
        defers = (loading == "deferred" or bool(quantize)) and (pretrained or not fetch_weights)
        if is_outline:
            model, new = _outline(hub, getattr(torch, dtype)), set[str]()
        else:
            model, new = _make(hub, published if loads_weights else None, getattr(torch, dtype), defers)
    has_head = target_kind not in (*_GENERATED, "vector") and (not auto_class or heads.has_own_head(model))
    head = heads.parameter_names(model) if has_head else set()
    for key in head if loads_weights else ():
        deferred.fill(model.get_parameter(key))
    if strays := sorted(key for key in new - head if "pooler" not in key):
        log.warning("%s has no weights that fit %s, so these are initialised at random", name, some(strays))
    if head and loads_weights and fetch_weights and (class_names or not auto_class):
        heads.settle(model, origin.name, own_labels, labels, is_new=bool(new & head))
    positions: Any = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (
        hub.processor is not None and getattr(positions, "padding_idx", None) is not None
    ):  # models like RoBERTa count positions from there
        usable = positions.num_embeddings - positions.padding_idx - 1
        hub.processor.model_max_length = min(hub.processor.model_max_length, usable)
    _prepare_for_training(model, gradient_checkpointing)
    if use_kernels and not is_outline:
        _use_hub_kernels(model, origin)
    towers = [] if hub.takes_images or auto_class else _freeze_towers(model)
    if target_kind == "vector" and getattr(model, "pooler", None) is not None:  # the vectors do not pass through it
        model.pooler.requires_grad_(False)
        towers, new = [*towers, "pooler"], {name for name in new if not name.startswith("pooler.")}
    if lora_rank is not None:
        rows = sorted({*hub.new_tokens, *hub.template_tokens})
        adapters = Adapters(lora_rank, lora_alpha, lora_dropout, lora_modules, towers, rows)
        model = with_adapters(model, origin, new | head, target_kind, adapters, is_outline, ranks)
    if quantize:
        model.base_weights["quantize"] = quantize
        quantization.mark(model, origin.merged)
    if quantize and loading == "whole":
        quantization.quantize(model)
        for parameter in model.parameters():
            deferred.fill(parameter)
    model.hub = hub
    if loading == "outline":
        return model
    if hub.takes_images:
        model.preprocessing = preprocessing_of(hub.processor)
    else:
        model.tokenizer = hub.processor
    if head and not class_names:
        model.classes = labels or own_labels
    return model.train()


def _check_settings(dtype: str, lora_rank: int | None, **switches: bool) -> None:
    if not importlib.util.find_spec("transformers"):
        raise UserError("model=transformers needs the transformers extra. Install it: pip install transformers peft.")
    for key, value in switches.items():
        require(isinstance(value, bool), f"model.{key}", value, "true or false")
    # Weights that are trained in bfloat16 would lose small updates to rounding.
    usable = dtype == "float32" or (dtype == "bfloat16" and bool(lora_rank))
    require(usable, "model.dtype", dtype, "auto, float32, or bfloat16 if model.lora_rank is set")
    if lora_rank is not None:
        require_int("model.lora_rank", lora_rank, 1)
        require(switches["pretrained"], "model.lora_rank", lora_rank, "null when model.pretrained is false")


@contextmanager
def _loading(origin: Origin) -> Iterator[None]:
    try:
        with quietly():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # transformers raises many kinds of errors
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{origin.name} brings code of its own. If you trust it, set model.trust_remote_code=true."
            ) from None
        raise UserError(f"cannot load model.name={origin.name}: {first_line(error)[:300]}") from None


def _read_processor(hub: Pretrained, folder: Path) -> Any:
    import transformers

    kind = transformers.AutoImageProcessor if hub.takes_images else transformers.AutoTokenizer
    return kind.from_pretrained(hub.origin.with_tokenizer(folder), trust_remote_code=hub.origin.allows_code)


def _open_processor(hub: Pretrained, target_kind: str, chat_template: str | None) -> None:
    hub.processor = _read_processor(hub, hub.folder)
    if hub.takes_images:
        return
    hub.padding_side = hub.processor.padding_side if target_kind == "text" else None
    if chat_template is not None:
        hub.padding_side, hub.stop_tokens = "left", chat.install_template(hub.processor, chat_template)
    vocabulary.fit_tokenizer(hub.processor, hub.config, target_kind not in _GENERATED)


def _read_sentence_settings(hub: Pretrained) -> None:
    """The config takes them, since the run keeps that and not sentence-transformers' files."""
    if pooling := published_pooling(hub.origin, hub.folder):
        hub.config.pooling_mode = pooling
        hub.config.max_seq_length = published_length(hub.origin, hub.folder, hub.processor)
    if hub.processor and (length := getattr(hub.config, "max_seq_length", None)):
        hub.processor.usual_length = length


def _read_config(origin: Origin, folder: Path) -> Any:
    import transformers

    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=origin.allows_code)


def _change(node: Any, changes: dict[str, Any], prefix: str) -> None:
    """Set the keys that `changes` names in a config, and leave the other keys of a nested one as they are."""
    for key, value in changes.items():
        is_dict = isinstance(node, dict)
        if not is_dict and not hasattr(node, key):
            raise UserError(f"the model's config has no {key} ({prefix}.{key}). {suggest(key, node.to_dict())}")
        old = node.get(key) if is_dict else getattr(node, key)
        if isinstance(value, dict) and key not in _REPLACED and (isinstance(old, dict) or hasattr(old, "to_dict")):
            _change(old, value, f"{prefix}.{key}")
        elif is_dict:
            node[key] = value
        else:
            setattr(node, key, value)


def _outline(hub: Pretrained, dtype: torch.dtype) -> Any:
    is_eager = hub.options.get("attn_implementation") == "eager"  # any other kernel keeps as little as SDPA does
    options = {"dtype": dtype, "trust_remote_code": hub.origin.allows_code, **(hub.options if is_eager else {})}
    with torch.device("meta"):
        return hub.auto_class.from_config(hub.config, **options)


def _make(hub: Pretrained, weights: Path | None, dtype: torch.dtype, defers: bool) -> tuple[Any, set[str]]:
    """Return the model, and the names of the parameters that were not loaded from `weights`."""
    import transformers

    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": hub.origin.allows_code, **hub.options}
    new = set()
    if weights:
        # By default, the model's first eval() on a GPU would download kernels from the hub and run them.
        options.update(config=hub.config, ignore_mismatched_sizes=True, output_loading_info=True, use_kernels=False)
        size, published = (
            getattr(each.get_text_config(), "vocab_size", None)
            for each in (hub.config, _read_config(hub.origin, weights))
        )
        if is_resized := bool(size and published and size != published):
            options["config"] = vocabulary.with_size(hub.config, published)
        generator_state = torch.get_rng_state()
        # In the dtype of its file, a model is only mapped into memory.
        model, report = hub.auto_class.from_pretrained(weights, **options | ({"dtype": "auto"} if defers else {}))
        new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        if defers:
            defer_weights(model, new, dtype, generator_state)
        if is_resized:
            hub.new_tokens = vocabulary.resize_embeddings(model, hub.config)
    elif defers:
        model = without_weights(hub.auto_class, hub.config, **options)
    else:
        model = hub.auto_class.from_config(hub.config, **options)
    if model.can_generate() and (hub.folder / "generation_config.json").exists():
        model.generation_config = hub.generation_config = transformers.GenerationConfig.from_pretrained(hub.folder)
    if (
        model.can_generate()
        and not hub.takes_images
        and vocabulary.stop_at_end_of_text(model.generation_config, hub.processor, hub.stop_tokens)
    ):
        hub.generation_config = model.generation_config
    return model, new


def _freeze_towers(model: Any) -> list[str]:
    """Freeze the parts of a multimodal model that text never reaches, and return their names."""
    towers = [name for name, _ in model.named_modules() if _TOWER.fullmatch(name)]
    towers = [name for name in towers if name.rpartition(".")[0] not in towers]
    for name in towers:
        model.get_submodule(name).requires_grad_(False)
    if towers:
        log.info("%s is frozen, since text does not reach it. To train it, set model.auto_class.", some(towers))
    return towers


def _refuse_fetched_attention(name: str, use_kernels: bool) -> None:
    """Without its package, transformers would download flash attention from the hub, and run it."""
    import transformers.utils

    is_installed = getattr(transformers.utils, f"is_flash_attn_{name.rpartition('_')[2]}_available", None)
    if name.startswith("flash_attention_") and is_installed and not is_installed() and not use_kernels:
        raise UserError(
            f"model.attention={name} needs its package and a GPU. Leave it out, and a GPU takes torch's own flash "
            "kernel. Or set model.use_kernels=true, which downloads one from the hub."
        )


def _use_hub_kernels(model: Any, origin: Origin) -> None:
    """transformers downloads the kernels at the model's next `train()` or `eval()` on a GPU."""
    try:
        model.set_use_kernels(True)
    except (ValueError, ImportError) as error:
        raise UserError(f"model.use_kernels=true cannot work for {origin.name}: {first_line(error)[:300]}") from None


def _prepare_for_training(model: Any, gradient_checkpointing: bool) -> None:
    for name, parameter in model.named_parameters():
        if name.endswith("mask_token"):  # only pretraining uses it
            parameter.requires_grad_(False)
    if gradient_checkpointing:
        require(model.supports_gradient_checkpointing, "model.gradient_checkpointing", "true", "false for this model")
        # transformers 5 has renamed it.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})

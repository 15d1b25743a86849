"""Builds a transformers model that fits the data, with its tokenizer or image processor."""

import copy
import importlib.util
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer import deferred
from trainer.compat.transformers import attention_of, quietly
from trainer.config.schema import UNSTATED, require, require_int
from trainer.errors import UserError, first_line, some
from trainer.models.hub import chat, heads, learned, quantization, vocabulary
from trainer.models.hub.adapters import Adapters, SavedAdapters, with_adapters
from trainer.models.hub.configuring import change, context_of, turn_off_layer_drop
from trainer.models.hub.files import Origin
from trainer.models.hub.languages import Languages, begin_with_tag, set_languages
from trainer.models.hub.loading import Loader, keep_positions
from trainer.models.hub.pictures import preprocessing_of
from trainer.models.hub.quantization import check_quantize
from trainer.models.hub.side_files import module_folders
from trainer.tasks import sentence_head

log = logging.getLogger(__name__)

_GENERATED = ("text", "sequence")  # the kinds of target that need no new head
_TOWER = re.compile(r"(\w+\.)?(vision_\w+|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)")
_POSITIONS = re.compile(r"position|\bwpe\b")
_OFTEN_UNPUBLISHED = re.compile(r"pooler|mask_token|masked_spec_embed")


@dataclass
class Pretrained:
    """Where a transformers model came from and what belongs to it. The model holds this as `model.hub`."""

    origin: Origin
    folder: Path  # where its config, its processor and its side files were read from
    config: Any
    auto_class: Any
    processor: Any  # its tokenizer or image processor
    takes_images: bool
    target_kind: str = "class"
    generation_config: Any = None
    padding_side: str | None = None  # as published, for a model that generates
    new_tokens: list[int] = field(default_factory=list)  # those that the published embeddings have no rows for
    has_new_template: bool = False  # whether its chat template is another than the one that it came with
    stop_tokens: list[int] = field(default_factory=list)  # those that end a turn

    def keep(self, run_dir: Path) -> None:
        parts = [part for part in (self.config, self.processor_to_save(), self.generation_config) if part is not None]
        self.origin.keep(run_dir, self.folder, parts, self.target_kind)

    def processor_to_save(self) -> Any:
        """Training pads on the right, but generating in a batch needs the side that the model was published with."""
        if self.padding_side in (None, getattr(self.processor, "padding_side", None)):
            return self.processor
        processor = copy.deepcopy(self.processor)
        processor.padding_side = self.padding_side
        processor.init_kwargs["padding_side"] = self.padding_side  # transformers saves only the settings named there
        return processor


@dataclass
class Request:
    """What the trainer asks of a model, beside the user's model.* keys."""

    # whole; deferred, where the matrices are placeholders that know their values; outline, which has no values; or
    # tokenizer, which is an outline with its tokenizer.
    loading: str = "whole"
    is_reopened: bool = False  # the run's own config and tokenizer apply, even if published weights are fetched
    chat_template: str | None = None  # if the data has conversations: the user's own, or empty for the model's
    trains: bool = True
    has_built_in_data: bool = False
    languages: Languages = (None, None)
    fresh: Sequence[str] = ()  # train.fresh
    adapters: SavedAdapters | None = None  # those that are to be loaded into it
    ranks: deferred.Ranks | None = None  # they all make the call, and share its work

    @property
    def is_outline(self) -> bool:
        return self.loading in ("outline", "tokenizer")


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
    attention: str | None = None,
    request: Request | None = None,
) -> nn.Module:
    """Without `fetch_weights`, the model is one that a checkpoint's weights are loaded into."""
    request = request or Request()
    dtype = "float32" if dtype == "auto" else dtype  # a run settles it, by its precision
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

    # 1. The files: the run's own copies, and the published ones if weights are needed or there is no run yet.
    origin = Origin(str(name), revision and str(revision), trust_remote_code, run_dir)
    is_new_run = fetch_weights and not request.is_reopened
    kept = None if is_new_run else origin.kept_in(run_dir)
    loads_weights = not request.is_outline and pretrained and (fetch_weights or lora_rank is not None)
    published = kept if kept and not loads_weights else origin.fetch(loads_weights, is_known=kept is not None)
    labels = class_names or (heads.unnamed(num_classes) if num_classes else None)

    with _loading(origin):
        # 2. The config and the processor.
        settings = _read_config(origin, kept or published)
        vars(settings).pop("quantization_config", None)  # such a base is unpacked
        published_context = context_of(settings)
        if is_new_run:
            turn_off_layer_drop(settings)
        change(settings, config or {})
        kind = "text" if target_kind == "preference" else target_kind
        if kind == UNSTATED:  # a task of the user's own, which gets the model as it was published
            kind = "text" if heads.is_language_model(settings) and not (labels or auto_class) else "class"
        maker, takes_images = heads.choose_class(settings, auto_class, kind, bool(input_shape))
        hub = Pretrained(origin, kept or published, settings, maker, None, takes_images, kind)
        if request.loading != "outline":
            _open_processor(hub, request, is_new_run, is_longer=context_of(settings) > published_context)
        own_labels = heads.labels_of(settings)
        if labels and kind not in _GENERATED:
            heads.name_outputs(settings, labels, kind)

        # 3. The model.
        loader = Loader(maker, settings, getattr(torch, dtype), {"trust_remote_code": trust_remote_code})
        _refuse_fetched_attention(str(attention or attention_of(settings)), use_kernels)
        if attention:
            loader.options["attn_implementation"] = str(attention)
        earlier = learned.read_learned(origin.merged) if quantize or dtype != "float32" else {}
        # A model that is built from nothing draws all its weights in one order, and so is built whole.
        defers = bool(request.loading == "deferred" or quantize or earlier) and (pretrained or not fetch_weights)
        new: set[str] = set()
        if request.is_outline:
            model = loader.outline()
        elif loads_weights:
            model, new, hub.new_tokens = loader.pretrained(published, _read_config(origin, published), defers)
        else:
            model = loader.fresh(defers)
        if request.loading != "outline":
            _settle_generation(model, hub)

        # 4. What the published weights lack.
        has_head = kind not in (*_GENERATED, "vector") and (not auto_class or heads.has_own_head(model))
        head = heads.parameter_names(model) if has_head else set()
        for key in head if loads_weights else ():
            deferred.fill(model.get_parameter(key))
        if loads_weights and is_new_run:
            shares_labels = bool(labels and heads.rows_for(own_labels, labels).keys())
            resized = {key for key in new if (key in head and shares_labels) or _POSITIONS.search(key)}
            found = loader.as_published(published, _read_config(origin, published), resized) if resized else {}
            tables = keep_positions(model, {key: value for key, value in found.items() if key not in head})
            _refuse_random_body(model, origin, new - tables, request.fresh)
            if head and (class_names or not auto_class):
                heads.settle(model, origin.name, own_labels, labels, new & head, found)

    # 5. What is trained.
    _limit_to_positions(model, hub.processor)
    _prepare_for_training(model, gradient_checkpointing)
    if use_kernels and not request.is_outline:
        _use_hub_kernels(model, origin)
    unreached = [] if takes_images or auto_class else _freeze_towers(model)
    if kind == "vector" and getattr(model, "pooler", None) is not None:  # the vectors do not pass through it
        model.pooler.requires_grad_(False)
        unreached.append("pooler")
        new = {key for key in new if not key.startswith("pooler.")}
    if lora_rank is not None:
        rows = _tokens_to_learn(model, hub, request)
        adapters = Adapters(lora_rank, lora_alpha, lora_dropout, lora_modules, unreached, rows, request.adapters)
        model = with_adapters(model, origin, new | head, kind, adapters, request.is_outline, request.ranks)
    if quantize:
        model.base_weights["quantize"] = quantize
        quantization.mark(model)
    if not request.is_outline:
        learned.hold_apart(model, earlier)
    if defers and request.loading == "whole":
        quantization.quantize(model)
        for parameter in model.parameters():
            deferred.fill(parameter)

    # 6. What the data and the task read from it.
    model.hub = hub
    if request.loading == "outline":
        return model
    if takes_images:
        is_used_as_published = is_new_run and bool(head) and not labels and not auto_class
        model.preprocessing = preprocessing_of(
            hub.processor, must_match=is_used_as_published and request.has_built_in_data
        )
    else:
        model.tokenizer = hub.processor
    if kind == "vector":
        _add_sentence_head(model, hub, pretrained)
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


def _read_config(origin: Origin, folder: Path) -> Any:
    import transformers

    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=origin.allows_code)


def _open_processor(hub: Pretrained, request: Request, is_new_run: bool, is_longer: bool) -> None:
    """`is_longer` says that model.config has raised the number of positions."""
    import transformers

    maker = transformers.AutoImageProcessor if hub.takes_images else transformers.AutoTokenizer
    folder = hub.origin.with_tokenizer(hub.folder)
    hub.processor = tokenizer = maker.from_pretrained(folder, trust_remote_code=hub.origin.allows_code)
    if hub.takes_images:
        return
    if is_longer:
        tokenizer.model_max_length = context_of(hub.config)
    hub.padding_side = tokenizer.padding_side if hub.target_kind == "text" else None
    if request.chat_template is not None:
        published = tokenizer.chat_template
        hub.stop_tokens = chat.install_template(tokenizer, request.chat_template, is_new_run and request.trains)
        hub.has_new_template = tokenizer.chat_template != published
        hub.padding_side = "left"
    if hub.target_kind == "sequence":
        set_languages(tokenizer, request.languages, is_new_run)
    vocabulary.fit_tokenizer(tokenizer, hub.config, hub.target_kind not in _GENERATED)


def _settle_generation(model: Any, hub: Pretrained) -> None:
    import transformers

    if not model.can_generate():
        return
    if (hub.folder / "generation_config.json").exists():
        model.generation_config = hub.generation_config = transformers.GenerationConfig.from_pretrained(hub.folder)
    if hub.takes_images:
        return
    has_tag = begin_with_tag(model.generation_config, hub.processor)
    if vocabulary.stop_at_end_of_text(model.generation_config, hub.processor, hub.stop_tokens) or has_tag:
        hub.generation_config = model.generation_config


def _refuse_random_body(model: Any, origin: Origin, new: set[str], fresh: Sequence[str]) -> None:
    body = dict(model.named_parameters()).keys() - heads.parameter_names(model)
    lacking = [key for key in sorted(new & body) if not _OFTEN_UNPUBLISHED.search(key)]
    if strays := [key for key in lacking if not any(fnmatchcase(key, pattern) for pattern in fresh)]:
        raise UserError(
            f"{origin.name} has no weights that fit {some(strays, 3)}, and only a head may begin at random. Check "
            f"model.config and model.auto_class, or allow it with patterns, as in 'train.fresh=[{strays[0]}]'."
        )


def _limit_to_positions(model: Any, tokenizer: Any) -> None:
    """Models like RoBERTa count their positions from the number of the pad token."""
    table: Any = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if tokenizer is not None and getattr(table, "padding_idx", None) is not None:
        tokenizer.model_max_length = min(tokenizer.model_max_length, table.num_embeddings - table.padding_idx - 1)


def _tokens_to_learn(model: Any, hub: Pretrained, request: Request) -> list[int]:
    """Return the tokens whose rows are trained beside the adapters."""
    saved = request.adapters
    if saved and saved.tokens is not None:
        return saved.tokens
    if hub.takes_images or request.loading == "outline":
        return []
    of_template = chat.template_tokens(hub.processor) if request.chat_template is not None else []
    if saved:  # its record has no list, but its weights have a row for each
        return sorted({*hub.new_tokens, *(of_template if saved.token_count > len(hub.new_tokens) else ())})
    tokens = {*hub.new_tokens, *(of_template if hub.has_new_template else ())}
    if hub.target_kind in _GENERATED and not request.is_outline:
        tokens.update(vocabulary.untrained_tokens(model, hub.processor, of_template))
    return sorted(tokens)


def _add_sentence_head(model: Any, hub: Pretrained, pretrained: bool) -> None:
    with _loading(hub.origin):
        model.sentence_head = sentence_head.SentenceHead.read(
            hub.folder, module_folders(hub.folder), hub.config, hub.origin.name
        )
    sentence_head.fit_tokenizer(hub.processor, model.sentence_head, hub.folder, hub.config)
    for layer in model.sentence_head.modules():
        if not pretrained and hasattr(layer, "reset_parameters"):
            layer.reset_parameters()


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

    if "/" in name and not use_kernels:
        raise UserError(f"the attention {name} is code from the hub. If you trust it, set model.use_kernels=true.")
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

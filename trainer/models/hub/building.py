"""Builds a transformers model that fits the data, with its tokenizer or image processor."""

import importlib.util
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer import deferred
from trainer.compat.transformers import attention_of, quietly
from trainer.config.schema import LANGUAGE_KINDS, UNSTATED, require, require_int
from trainer.errors import UserError, first_line, some
from trainer.interfaces.model import BaseWeights, ModelInfo, ModelRequest, attach_info
from trainer.models.hub import heads, learned, other_tokenizer, processor, quantization, sentence_head, vision
from trainer.models.hub.adapters import Adapters, with_adapters
from trainer.models.hub.configuring import change, check_own_file, context_of, turn_off_layer_drop
from trainer.models.hub.loading import ModelLoader, keep_positions
from trainer.models.hub.origin import Origin
from trainer.models.hub.pictures import preprocessing_of
from trainer.models.hub.pretrained import GENERATED_KINDS, Pretrained
from trainer.storage.files import read_json
from trainer.storage.model_files import module_folders

log = logging.getLogger(__name__)

_POSITIONS = re.compile(r"position|\bwpe\b")
_OFTEN_UNPUBLISHED = re.compile(r"pooler|mask_token|masked_spec_embed")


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
    tokenizer: str | None = None,
    processor: dict[str, Any] | None = None,
    train_vision: bool = False,
    request: ModelRequest | None = None,
) -> nn.Module:
    """The target of model=transformers. The arguments up to `run_dir` come from the trainer, and the rest are keys.

    Without `fetch_weights`, the model is one that a checkpoint's weights are loaded into.
    """
    request = request or ModelRequest()
    dtype = "float32" if dtype == "auto" else dtype  # a run settles it, by its precision
    quantization.check_quantize(quantize, lora_rank)
    _check_settings(
        dtype,
        lora_rank,
        pretrained=pretrained,
        gradient_checkpointing=gradient_checkpointing,
        trust_remote_code=trust_remote_code,
        use_kernels=use_kernels,
        train_vision=train_vision,
    )
    if train_vision and not request.has_images and request.trains:
        raise UserError("model.train_vision has no effect, since the data has no chats with images. Leave it out.")
    if vocabulary_size:
        raise UserError("data=text has a vocabulary of its own, and this model has a tokenizer. Use data=table.")
    adapters = None
    if lora_rank is not None:
        adapters = Adapters(
            rank=lora_rank, alpha=lora_alpha, dropout=lora_dropout, modules=lora_modules, saved=request.adapters
        )
    builder = _Builder(
        origin=Origin(str(name), revision and str(revision), trust_remote_code, run_dir),
        request=request,
        fetch_weights=fetch_weights,
        target_kind=target_kind,
        labels=class_names or (heads.unnamed(num_classes) if num_classes else None),
        are_labels_named=bool(class_names),
        has_images=bool(input_shape),
        pretrained=pretrained,
        auto_class=auto_class,
        config_changes=config or {},
        dtype=getattr(torch, dtype),
        attention=attention,
        use_kernels=use_kernels,
        gradient_checkpointing=gradient_checkpointing,
        quantize=quantize,
        adapters=adapters,
        tokenizer=tokenizer and str(tokenizer),
        processor_changes=processor or {},
        train_vision=train_vision,
    )
    return builder.build()


@dataclass
class _Builder:
    """What the steps of `build` share: what the trainer and the data ask for, and the user's model.* keys."""

    origin: Origin
    request: ModelRequest
    fetch_weights: bool
    target_kind: str
    labels: list[str] | None
    are_labels_named: bool  # otherwise the data gives only their number
    has_images: bool
    pretrained: bool
    auto_class: str | None
    config_changes: dict[str, Any]
    dtype: torch.dtype
    attention: str | None
    use_kernels: bool
    gradient_checkpointing: bool
    quantize: str | None
    adapters: Adapters | None
    tokenizer: str | None
    processor_changes: dict[str, Any]
    train_vision: bool

    @property
    def is_new_run(self) -> bool:
        return self.fetch_weights and not self.request.is_reopened

    @property
    def loads_weights(self) -> bool:
        """Whether the published weights are read. A checkpoint of adapters does not hold their base."""
        are_needed = self.fetch_weights or self.adapters is not None
        return self.pretrained and are_needed and not self.request.is_outline

    def build(self) -> nn.Module:
        folder, published = self._find_files()
        with _loading(self.origin):
            hub = self._read_config_and_processor(folder)
            published_labels = heads.labels_of(hub.config)
            if self.labels and hub.target_kind not in GENERATED_KINDS:
                heads.name_outputs(hub.config, self.labels, hub.target_kind)
            loader = self._loader(hub)
            is_rounded = self.quantize or self.dtype != torch.float32
            earlier = learned.read_learned(self.origin.merged) if is_rounded else {}
            defers = self._defers(has_earlier_terms=bool(earlier))
            model, new = self._make_model(loader, hub, published, defers)
            head = self._head_of(model, hub)
            if self.loads_weights and self.is_new_run:
                self._fit_published_weights(
                    model, loader=loader, published=published, published_labels=published_labels, new=new, head=head
                )
        processor.limit_to_positions(model, hub.processor)
        _prepare_for_training(model, self.gradient_checkpointing)
        if self.use_kernels and not self.request.is_outline:
            _use_hub_kernels(model, self.origin)
        model, base = self._choose_what_is_trained(model, hub, new, head)
        if self.request.has_images:
            vision.reach_in_every_pass(model)
        if not self.request.is_outline:
            learned.hold_apart(model, earlier)
        if defers and self.request.loading == "whole":
            quantization.quantize(model)
            for parameter in model.parameters():
                deferred.fill(parameter)
        info = ModelInfo(hub=hub, base_weights=base)
        if not self.request.wants_processor:
            attach_info(model, info)
            return model
        attach_info(model, self._with_inputs_and_classes(info, hub, bool(head), published_labels))
        if hub.target_kind == "vector":
            _add_sentence_head(model, hub, self.pretrained)
        return model.train()

    def _find_files(self) -> tuple[Path, Path]:
        """Return the folder of the config and the processor, which is the run's own if it has one, and the base's."""
        kept = None if self.is_new_run else self.origin.kept_in(self.origin.run_dir)
        if kept and not self.loads_weights:
            return kept, kept
        published = self.origin.fetch(self.loads_weights, is_known=kept is not None)
        return kept or published, published

    def _read_config_and_processor(self, folder: Path) -> Pretrained:
        config = _read_config(self.origin, folder)
        vars(config).pop("quantization_config", None)  # such a base is unpacked
        published_context = context_of(config)
        if self.is_new_run:
            turn_off_layer_drop(config)
        change(config, self.config_changes)
        kind = "text" if self.target_kind in LANGUAGE_KINDS else self.target_kind
        if kind == "ranking":  # a reward model gives one number
            kind = "number"
        if kind == UNSTATED:  # a task of the user's own, which gets the model as it was published
            kind = "text" if heads.is_language_model(config) and not (self.labels or self.auto_class) else "class"
        is_asked_as_published = self.request.predicts and self.is_new_run and heads.can_see(config)
        must_see = self.request.has_images or is_asked_as_published
        maker, takes_images = heads.choose_class(config, self.auto_class, kind, self.has_images, must_see)
        hub = Pretrained(
            self.origin, folder, config, maker, processor=None, takes_images=takes_images, target_kind=kind
        )
        hub.sees_images = must_see or (self.request.predicts and heads.is_built_to_see(maker, config))
        # A run's own folder has the tokenizer that it began with.
        hub.has_other_tokenizer = self.tokenizer is not None and folder != self.origin.kept_in(self.origin.run_dir)
        if hub.has_other_tokenizer:
            self._open_other_tokenizer(hub)
        elif self.request.wants_processor:
            processor.open_processor(hub, self.request, self.processor_changes)
        if self.request.wants_processor:
            processor.fit_processor(hub, self.request, self.is_new_run, context_of(config) > published_context)
        return hub

    def _open_other_tokenizer(self, hub: Pretrained) -> None:
        if hub.takes_images or hub.sees_images or hub.target_kind == "speech" or self.processor_changes:
            raise UserError("model.tokenizer is for models of text alone. This one's processor has its own.")
        hub.processor = other_tokenizer.open_tokenizer(str(self.tokenizer), self.origin.allows_code)
        if self.pretrained:
            other_tokenizer.refuse_other_numbers(hub.processor, hub)
            return
        typed = dict(self.config_changes)
        if hub.folder.is_file():
            check_own_file(hub.config, hub.folder)
            typed |= read_json(hub.folder)
        other_tokenizer.fit_config(hub.config, hub.processor, keeps_size="vocab_size" in typed)
        if positions := context_of(hub.config):  # the tokenizer's own limit is that of another model
            hub.processor.model_max_length = positions

    def _loader(self, hub: Pretrained) -> ModelLoader:
        _refuse_fetched_attention(str(self.attention or attention_of(hub.config)), self.use_kernels)
        options: dict[str, Any] = {"trust_remote_code": self.origin.allows_code}
        if self.attention:
            options["attn_implementation"] = str(self.attention)
        return ModelLoader(hub.auto_class, hub.config, self.dtype, options)

    def _defers(self, has_earlier_terms: bool) -> bool:
        """Whether the model's matrices begin as placeholders."""
        if self.fetch_weights and not self.pretrained:  # a model from nothing draws all its weights in one order
            return False
        return self.request.loading == "deferred" or bool(self.quantize) or has_earlier_terms

    def _make_model(self, loader: ModelLoader, hub: Pretrained, published: Path, defers: bool) -> tuple[Any, set[str]]:
        """Return the model, and the names of the parameters that the published weights lack."""
        new: set[str] = set()
        if self.request.is_outline:
            model = loader.outline()
        elif self.loads_weights:
            model, new, hub.new_tokens = loader.pretrained(published, _read_config(self.origin, published), defers)
        elif self.fetch_weights:
            model = loader.fresh()
        else:
            model = loader.empty(defers)
        if self.request.wants_processor:
            processor.settle_generation(model, hub, self.request, is_from_nothing=not self.pretrained)
        return model, new

    def _head_of(self, model: Any, hub: Pretrained) -> set[str]:
        """Return the names of the parameters of the head for the task's labels, and give them their values."""
        if hub.target_kind in (*GENERATED_KINDS, "vector") or (self.auto_class and not heads.has_own_head(model)):
            return set()
        head = heads.parameter_names(model)
        if self.loads_weights:
            for name in head:
                deferred.fill(model.get_parameter(name))
        return head

    def _fit_published_weights(
        self,
        model: Any,
        *,
        loader: ModelLoader,
        published: Path,
        published_labels: list[str],
        new: set[str],
        head: set[str],
    ) -> None:
        """Keep what still fits of a head or a table of positions that has another size now."""
        shares_labels = bool(self.labels and heads.rows_for(published_labels, self.labels))
        resized = {name for name in new if (name in head and shares_labels) or _POSITIONS.search(name)}
        found = loader.as_published(published, _read_config(self.origin, published), resized) if resized else {}
        tables = keep_positions(model, {name: value for name, value in found.items() if name not in head})
        _refuse_random_body(model, self.origin, new - tables, self.request.fresh)
        if not head and not self.auto_class:
            _refuse_random_output_layer(model, self.origin, new, self.request.fresh)
        if head and (self.are_labels_named or not self.auto_class):
            heads.settle(
                model, self.origin.name, own=published_labels, wanted=self.labels, new=new & head, resized=found
            )

    def _choose_what_is_trained(
        self, model: Any, hub: Pretrained, new: set[str], head: set[str]
    ) -> tuple[Any, BaseWeights | None]:
        """Freeze what the task never reaches, and add the adapters. Return the model, and the record of their base."""
        unreached = []
        if self.request.has_images or not (hub.takes_images or self.auto_class):
            unreached = vision.freeze_towers(model, self.request.has_images, self.train_vision, not self.request.trains)
        if hub.target_kind == "vector" and getattr(model, "pooler", None) is not None:
            model.pooler.requires_grad_(False)  # the vectors do not pass through it
            unreached.append("pooler")
            new = {name for name in new if not name.startswith("pooler.")}
        if self.adapters is None:
            return model, None
        new_tokens = processor.tokens_to_learn(model, hub, self.request)
        adapters = replace(self.adapters, unreached=unreached, new_tokens=new_tokens)
        model, base = with_adapters(model, hub, adapters, trained=new | head, request=self.request)
        if self.quantize:
            base["quantize"] = self.quantize
            quantization.mark(model)
        return model, base

    def _with_inputs_and_classes(
        self, info: ModelInfo, hub: Pretrained, has_head: bool, published_labels: list[str]
    ) -> ModelInfo:
        if has_head and not self.are_labels_named:
            info = replace(info, classes=self.labels or published_labels)
        if not hub.takes_images:
            return replace(info, tokenizer=hub.processor, processor=hub.multimodal)
        is_used_as_published = self.is_new_run and has_head and not self.labels and not self.auto_class
        must_match = is_used_as_published and self.request.has_built_in_data
        return replace(info, preprocessing=preprocessing_of(hub.processor, must_match))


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


def _refuse_random_body(model: Any, origin: Origin, new: set[str], fresh: Sequence[str]) -> None:
    body = dict(model.named_parameters()).keys() - heads.parameter_names(model)
    lacking = [key for key in sorted(new & body) if not _OFTEN_UNPUBLISHED.search(key)]
    if strays := [key for key in lacking if not any(fnmatchcase(key, pattern) for pattern in fresh)]:
        raise UserError(
            f"{origin.name} has no weights that fit {some(strays, 3)}, and only a head may begin at random. Check "
            f"model.config and model.auto_class, or allow it with patterns, as in 'train.fresh=[{strays[0]}]'."
        )


def _refuse_random_output_layer(model: Any, origin: Origin, new: set[str], fresh: Sequence[str]) -> None:
    """A classifier's files have the body of a language model, and lack the layer that predicts its tokens."""
    output = model.get_output_embeddings()
    for name, parameter in model.named_parameters():
        is_lacking = name in new and output is not None and parameter is output.weight
        if is_lacking and not any(fnmatchcase(name, pattern) for pattern in fresh):
            raise UserError(
                f"{origin.name} has no weights for {name}, so it is no language model and would predict at random. "
                f"Check model.name, or allow it with 'train.fresh=[{name}]'."
            )


def _add_sentence_head(model: Any, hub: Pretrained, pretrained: bool) -> None:
    with _loading(hub.origin):
        model.sentence_head = sentence_head.SentenceHead.read(
            hub.folder, module_folders(hub.folder), hub.config, hub.origin.name
        )
    sentence_head.fit_tokenizer(hub.processor, model.sentence_head, hub.folder, hub.config)
    for layer in model.sentence_head.modules():
        if not pretrained and hasattr(layer, "reset_parameters"):
            layer.reset_parameters()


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

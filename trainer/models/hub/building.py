"""A transformers model with a head for the data, and with its tokenizer or image processor."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.config import require, require_int
from trainer.errors import UserError, first_line, some, suggest
from trainer.models.hub.adapters import with_adapters
from trainer.models.hub.files import Origin, quietly
from trainer.models.hub.pictures import preprocessing_of

log = logging.getLogger(__name__)

_PROBLEMS = {"class": "single_label_classification", "labels": "multi_label_classification", "number": "regression"}


@dataclass
class Pretrained:
    """What a model of the hub carries as `hub`."""

    origin: Origin
    auto_class: Any
    processor: Any  # its tokenizer or image processor
    settings: list[Any]  # its configs
    code: list[Path]
    is_kept: bool

    def keep(self, run_dir: Path) -> None:
        if not self.is_kept:
            self.origin.keep(run_dir, [*self.settings, self.processor], self.code)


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
    dtype: str = "float32",
    gradient_checkpointing: bool = False,
    trust_remote_code: bool = False,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_modules: Any = None,
    config: dict[str, Any] | None = None,
) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise UserError(
            "model=transformers needs the transformers extra. Install it: pip install transformers peft."
        ) from None
    switches = {
        "pretrained": pretrained,
        "gradient_checkpointing": gradient_checkpointing,
        "trust_remote_code": trust_remote_code,
    }
    for key, value in switches.items():
        require(isinstance(value, bool), f"model.{key}", value, "true or false")
    require(
        dtype == "float32" or (dtype == "bfloat16" and bool(lora_rank)),
        "model.dtype",
        dtype,
        "float32, or with model.lora_rank bfloat16",
    )
    if lora_rank is not None:
        require_int("model.lora_rank", lora_rank, 1)
        require(pretrained, "model.lora_rank", lora_rank, "null with model.pretrained=false")
    if vocabulary_size:
        raise UserError("data=text has a vocabulary of its own, and this model has a tokenizer. Use data=table.")

    origin = Origin(str(name), revision and str(revision), trust_remote_code)
    kept = None if fetch_weights else origin.kept_in(run_dir)
    loads_weights = pretrained and (fetch_weights or lora_rank is not None)
    published = origin.fetch(loads_weights, is_known=kept is not None) if loads_weights or not kept else kept
    folder, trust = kept or published, {"trust_remote_code": trust_remote_code}
    try:
        with quietly():
            settings = transformers.AutoConfig.from_pretrained(folder, **trust)
            _override(settings, config or {})
            maker, takes_images = _choose_class(settings, auto_class, target_kind, bool(input_shape))
            processor = (
                transformers.AutoImageProcessor if takes_images else transformers.AutoTokenizer
            ).from_pretrained(folder, **trust)
            if not takes_images:
                _fit_tokenizer(processor, settings, is_classifier=target_kind != "text")
            own_labels = [str(label) for _, label in sorted(settings.id2label.items())]
            labels = class_names or ([f"LABEL_{number}" for number in range(num_classes)] if num_classes else None)
            if labels and target_kind != "text":
                settings.id2label, settings.label2id = (
                    dict(enumerate(labels)),
                    {label: n for n, label in enumerate(labels)},
                )
                settings.problem_type = _PROBLEMS[target_kind]
            options = {"dtype": getattr(torch, dtype), **trust}
            if loads_weights:
                model, report = maker.from_pretrained(
                    published, config=settings, ignore_mismatched_sizes=True, output_loading_info=True, **options
                )
                new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
            else:
                model, new = maker.from_config(settings, **options), set()
            if model.can_generate() and (folder / "generation_config.json").exists():
                model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # its loaders raise many kinds
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} brings code of its own. If you trust it, set model.trust_remote_code=true."
            ) from None
        raise UserError(f"cannot load model.name={name}: {first_line(error)[:300]}") from None

    head = _head_of(model) if target_kind != "text" and not auto_class else set()
    if strays := sorted(key for key in new - head if "pooler" not in key):
        log.warning("%s has no weights that fit %s, which start at random", name, some(strays))
    if head and loads_weights and fetch_weights:
        _settle_head(model, str(name), own_labels, labels, is_new=bool(new & head))
    for path, parameter in model.named_parameters():
        if path.endswith("mask_token"):  # only pretraining uses it
            parameter.requires_grad_(False)
    if gradient_checkpointing:
        require(model.supports_gradient_checkpointing, "model.gradient_checkpointing", "true", "false for this model")
        model.gradient_checkpointing_enable({"use_reentrant": False})
    configs = [model.config, *([model.generation_config] if model.can_generate() else [])]
    if lora_rank is not None:
        model = with_adapters(model, origin, new | head, target_kind, lora_rank, lora_alpha, lora_dropout, lora_modules)
    model.hub = Pretrained(
        origin, maker, processor, configs, sorted(folder.glob("*.py")) * trust_remote_code, kept is not None
    )
    if takes_images:
        model.preprocessing = preprocessing_of(processor)
    else:
        model.tokenizer = processor
    if head and not class_names:
        model.classes = labels or own_labels
        unnamed = model.classes == [f"LABEL_{number}" for number in range(len(model.classes))]
        model.class_ids = [str(number) for number in range(len(model.classes))] if unnamed else None
    return model.train()


def _override(settings: Any, values: dict[str, Any]) -> None:
    for key, value in values.items():
        if not hasattr(settings, key):
            raise UserError(f"the model's config has no {key} (model.config.{key}). {suggest(key, settings.to_dict())}")
        setattr(settings, key, value)


def _choose_class(settings: Any, named: str | None, target_kind: str, has_images: bool) -> tuple[Any, bool]:
    """The Auto class, and whether it takes images."""
    import transformers

    def fits(maker: str, known: Any) -> bool:
        return type(settings) in known or maker in getattr(settings, "auto_map", {})

    for_text = fits("AutoModelForSequenceClassification", transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING)
    for_images = fits("AutoModelForImageClassification", transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING)
    takes_images = has_images or (for_images and not for_text)
    if named:
        names = [name for name in dir(transformers) if name.startswith("AutoModel")]
        if named not in names:
            raise UserError(f"model.auto_class={named} is not known. {suggest(str(named), names)}")
        return getattr(transformers, named), takes_images
    if target_kind == "text":
        can, maker, what = (
            fits("AutoModelForCausalLM", transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
            "CausalLM",
            "continue text",
        )
        # Such as BERT, which would see the token that it is to predict.
        can = can and getattr(settings, "is_decoder", True) | (
            type(settings) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        )
    elif takes_images:
        can, maker, what = (
            for_images,
            "ImageClassification",
            "classify images (data.root says that the inputs are images)",
        )
    else:
        can, maker, what = for_text, "SequenceClassification", "classify text"
    if not can:
        raise UserError(
            f"a {settings.model_type} model cannot {what}. Choose another model.name, or set model.auto_class."
        )
    return getattr(transformers, f"AutoModelFor{maker}"), takes_images


def _fit_tokenizer(tokenizer: Any, settings: Any, is_classifier: bool) -> None:
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # without its files, a tokenizer is made empty
        raise UserError(
            f"{os.fspath(tokenizer.name_or_path)} has no tokenizer. Save one there: tokenizer.save_pretrained."
        )
    if (positions := getattr(settings, "max_position_embeddings", None) or 0) > 0:
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
    # On the left, padding would shift the positions, and a sample's result would depend on its neighbours.
    if getattr(settings, "summary_type", None) != "last":
        tokenizer.padding_side = "right"
    if is_classifier:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        settings.pad_token_id = tokenizer.pad_token_id


def _head_of(model: Any) -> set[str]:
    body = set(model.base_model.parameters())
    return {name for name, parameter in model.named_parameters() if parameter not in body}


@torch.no_grad()
def _settle_head(model: Any, name: str, own: list[str], wanted: list[str] | None, is_new: bool) -> None:
    """A published head is kept if it has the data's labels, in whatever order."""
    if wanted is None and is_new:
        raise UserError(
            f"{name} has no trained head. Evaluate a run that trained one; to train on a dataset that has no "
            "`classes`, add +model.num_classes=N."
        )
    if wanted is None or is_new:
        return
    last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    rows = {label.casefold(): row for row, label in enumerate(own)}
    matches = len(wanted) == 1 or (rows.keys() == {label.casefold() for label in wanted} and len(rows) == len(wanted))
    for parameter in last.parameters():
        if not matches:
            parameter.normal_(std=0.02 * (parameter.ndim > 1))
        elif len(wanted) > 1:
            parameter.copy_(parameter[[rows[label.casefold()] for label in wanted]])
    log.info("the head of %s %s", name, "is kept" if matches else "has other labels than the data, and starts anew")

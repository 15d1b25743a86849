"""Which head a transformers model gets, and what its outputs are called."""

import logging
from typing import Any

import torch
from torch import nn

from trainer.errors import UserError, suggest

log = logging.getLogger(__name__)

_PROBLEMS = {"class": "single_label_classification", "labels": "multi_label_classification", "number": "regression"}


def choose_class(config: Any, named: str | None, target_kind: str, has_images: bool) -> tuple[Any, bool]:
    """Return the Auto class to build, and whether the model takes images."""
    import transformers

    def fits(maker: str, known: Any) -> bool:
        return type(config) in known or f"AutoModelFor{maker}" in (getattr(config, "auto_map", None) or {})

    for_text = fits("SequenceClassification", transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING)
    for_images = fits("ImageClassification", transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING)
    takes_images = has_images or (for_images and not for_text)
    if named:
        names = [name for name in dir(transformers) if name.startswith("AutoModel")]
        if named not in names:
            raise UserError(f"model.auto_class={named} is not known. {suggest(str(named), names)}")
        return getattr(transformers, named), takes_images
    if target_kind == "text":
        # A masked language model such as BERT would see the token that it is to predict.
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        sees_ahead = config.is_encoder_decoder or (is_masked and not getattr(config, "is_decoder", False))
        can = fits("CausalLM", transformers.MODEL_FOR_CAUSAL_LM_MAPPING) and not sees_ahead
        maker, what = "CausalLM", "continue text"
    elif target_kind == "sequence":
        maker, what = "Seq2SeqLM", "turn one text into another (for a model with no encoder, use experiment=sft)"
        can = fits(maker, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
    elif target_kind == "vector":
        can, maker, what = not config.is_encoder_decoder, "", "embed text"
    elif target_kind == "tags":
        maker, what = "TokenClassification", "tag words"
        can = fits(maker, transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING)
    elif takes_images:
        can, maker, what = for_images, "ImageClassification", "classify images (in a table, data.root means images)"
    else:
        can, maker, what = for_text, "SequenceClassification", "classify text"
    if not can:
        raise UserError(
            f"a {config.model_type} model cannot {what}. Choose another model.name, or set model.auto_class."
        )
    return getattr(transformers, f"AutoModelFor{maker}".removesuffix("For")), takes_images


def is_language_model(config: Any) -> bool:
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or ())


def has_own_head(model: Any) -> bool:
    """Whether the model has a head for a task, as opposed to one that predicts tokens."""
    return not model.can_generate() and model.get_output_embeddings() is None


def unnamed(count: int) -> list[str]:
    """Return the names that transformers gives to outputs by default."""
    return [f"LABEL_{number}" for number in range(count)]


def labels_of(config: Any) -> list[str]:
    return [str(label) for _, label in sorted(config.id2label.items())]


def name_outputs(config: Any, labels: list[str], target_kind: str) -> None:
    """A pipeline reads these fields to name the outputs, and to decide whether to apply a softmax."""
    config.id2label, config.label2id = dict(enumerate(labels)), {label: number for number, label in enumerate(labels)}
    config.problem_type = _PROBLEMS.get(target_kind)


def parameter_names(model: Any) -> set[str]:
    body = set(model.base_model.parameters())
    return {name for name, parameter in model.named_parameters() if parameter not in body}


@torch.no_grad()
def settle(model: Any, name: str, own: list[str], wanted: list[str] | None, is_new: bool) -> None:
    """Keep a published head if it has the data's labels, in any order. Otherwise initialise it again."""
    if wanted is None and is_new:
        raise UserError(
            f"{name} has no trained head. Evaluate a run that trained one; to train on a dataset that has no "
            "`classes`, add +model.num_classes=N."
        )
    if wanted is None or is_new:
        return
    rows = {label.casefold(): row for row, label in enumerate(own)}
    if own == unnamed(len(own)):
        rows.update({str(row): row for row in range(len(own))})
    order = [rows.get(label.casefold(), -1) for label in wanted] if len(wanted) > 1 else [0]
    matches = sorted(order) == list(range(len(own)))
    body = set(model.base_model.modules())
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in body]
    if not (layers := [layer for layer in layers if len(layer.weight) == len(own)]):
        if order != list(range(len(own))):
            log.warning(
                "the head of %s is kept as it is, though the data's labels are not its own in their order", name
            )
        return
    # A distilled model has two classifiers, and a segmentation model may have an auxiliary one.
    names = {layer: path for path, layer in model.named_modules()}
    chosen = [layer for layer in layers[:-1] if names[layer].endswith("classifier") and "pre_" not in names[layer]]
    for parameter in nn.ModuleList([*chosen, layers[-1]]).parameters():
        if matches:
            parameter.copy_(parameter[order])
        else:
            parameter.normal_(std=0.02 * (parameter.ndim > 1))
    log.info("the head of %s %s", name, "is kept" if matches else "does not have the data's labels, so it is reset")

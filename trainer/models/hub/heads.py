"""Which head a transformers model gets, and what its outputs are called."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import UserError, suggest

log = logging.getLogger(__name__)

_PROBLEMS = {"class": "single_label_classification", "labels": "multi_label_classification", "number": "regression"}


def choose_class(
    config: Any, named: str | None, target_kind: str, has_images: bool, must_see: bool
) -> tuple[Any, bool]:
    """Return the Auto class to build, and whether the model takes images alone. `must_see` is for chats with images."""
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
        maker = "CausalLM"
        what = "continue text"
        if must_see or (can_see(config) and not can):
            can = can_see(config)
            maker = "ImageTextToText"
            what = "see the images in these chats"
    elif target_kind == "speech":
        maker = "SpeechSeq2Seq"
        what = "write down speech with a decoder, as Whisper does"
        can = fits(maker, transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING) and config.is_encoder_decoder
    elif target_kind == "sequence":
        maker = "Seq2SeqLM"
        what = "turn one text into another (for a model with no encoder, use experiment=sft)"
        can = fits(maker, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
    elif target_kind == "vector":
        is_t5 = config.model_type in ("t5", "mt5", "umt5")  # sentence-transformers takes their encoder alone
        can = is_t5 or not config.is_encoder_decoder
        maker = "TextEncoding" if is_t5 else ""
        what = "embed text"
    elif target_kind == "tags":
        maker = "TokenClassification"
        what = "tag words"
        can = fits(maker, transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING)
    elif takes_images:
        can = for_images
        maker = "ImageClassification"
        what = "classify images (in a table, data.root means images)"
    else:
        can = for_text
        maker = "SequenceClassification"
        what = "classify text"
    if not can:
        raise UserError(
            f"a {config.model_type} model cannot {what}. Choose another model.name, or set model.auto_class."
        )
    return getattr(transformers, f"AutoModelFor{maker}".removesuffix("For")), takes_images


def can_see(config: Any) -> bool:
    """Whether it is a language model that also takes images."""
    import transformers

    is_listed = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_own_code = "AutoModelForImageTextToText" in (getattr(config, "auto_map", None) or {})
    return (is_listed or is_own_code) and not config.is_encoder_decoder and config.get_text_config() is not config


def is_built_to_see(auto_class: Any, config: Any) -> bool:
    """For some models, the class for text alone has the image encoder too."""
    import transformers

    if auto_class is transformers.AutoModelForImageTextToText:
        return True
    if auto_class is not transformers.AutoModelForCausalLM or not can_see(config):
        return False
    mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return len({mapping.get(type(config), None) for mapping in mappings}) == 1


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
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: number for number, label in enumerate(labels)}
    config.problem_type = _PROBLEMS.get(target_kind)


def parameter_names(model: Any) -> set[str]:
    body = set(model.base_model.parameters())
    return {name for name, parameter in model.named_parameters() if parameter not in body}


def rows_for(own: list[str], wanted: list[str]) -> dict[int, int]:
    """For each wanted label that the published head has too, return its row there."""
    if len(wanted) == 1 == len(own):
        return {0: 0}
    rows = {label.casefold(): row for row, label in enumerate(own)}
    if own == unnamed(len(own)):  # mere numbers mean the same only if there are as many
        rows = {**rows, **{str(row): row for row in range(len(own))}} if len(own) == len(wanted) else {}
    return {place: rows[label.casefold()] for place, label in enumerate(wanted) if label.casefold() in rows}


@torch.no_grad()
def settle(
    model: Any, name: str, own: list[str], wanted: list[str] | None, new: set[str], resized: dict[str, Tensor]
) -> None:
    """Keep the published head's row for each label that the data has too. The other rows begin at random.

    `new` are the head's parameters that were not loaded, and `resized` those that are published in another size.
    """
    if wanted is None and new:
        raise UserError(
            f"{name} has no trained head. Evaluate a run that trained one; to train on a dataset that has no "
            "`classes`, add +model.num_classes=N."
        )
    if wanted is None or new - resized.keys():
        return
    rows = rows_for(own, wanted)
    layers = _last_layers(model, len(wanted))
    if not layers and rows != {row: row for row in range(len(own))}:
        raise UserError(
            f"the head of {name} cannot be fitted to the data's labels, which are not its own in their order. Name "
            "what its outputs are to mean, in model.config.id2label."
        )
    for path, layer in layers.items():
        for key, parameter in layer.named_parameters(path):
            published = resized.get(key, parameter).to(parameter.dtype, copy=True)
            if len(rows) < len(wanted):
                parameter[: len(wanted)].normal_(std=0.02 * (parameter.ndim > 1))
            parameter[list(rows)] = published[list(rows.values())]
            parameter[len(wanted) :] = published[len(own) :]
    log.info("the head of %s has %d of the data's %d labels, and keeps their weights", name, len(rows), len(wanted))


def _last_layers(model: Any, count: int) -> dict[str, nn.Module]:
    """Return the layers that have an output for each label. A detector's has one more, for no object."""
    body = set(model.base_model.modules())
    names = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in body and "box" not in name
        if len(layer.weight) == count or (len(layer.weight) == count + 1 and "class_" in name)
    ]
    # A distilled model has two classifiers, and a segmentation model may have an auxiliary one.
    others = [name for name in names[:-1] if name.endswith("classifier") and "pre_" not in name]
    return {name: model.get_submodule(name) for name in (*others, *names[-1:])}

"""torchvision's and timm's classifiers by name, with a head that is sized for the data.

A pretrained model's ModelInfo has its preprocessing, and its classes if it keeps its own head.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.compat import with_versions_of
from trainer.config.schema import require
from trainer.errors import UserError, first_line, suggest
from trainer.interfaces.model import ModelInfo, attach_info
from trainer.storage.downloads import exclusively

_INCEPTION_SIZE = {"size": 299, "resize": 342}


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"cannot get the pretrained weights of {name} ({first_line(error)[:200]}). Fetch them on a machine with "
            "a network, and pass the file as weights=FILE with model.pretrained=false."
        ) from None


def torchvision_model(
    name: str,
    num_classes: int | None,
    input_shape: list[int] | None,
    fetch_weights: bool,
    pretrained: bool | str = False,
    **options: Any,
) -> nn.Module:
    """`pretrained` may name the weights, such as IMAGENET1K_V1."""
    from torchvision import models

    names = models.list_models(models)
    if name not in names:
        raise UserError(f"model.name={name} is not a torchvision classifier. {suggest(str(name), names)}")
    offered = models.get_model_weights(name).__members__
    known = isinstance(pretrained, bool) or pretrained in offered
    require(known, "model.pretrained", pretrained, f"true, false or one of {', '.join(offered)}")
    weights: Any = None
    if pretrained:
        weights = offered["DEFAULT" if pretrained is True else pretrained]
    preprocessing: dict[str, Any] = dict(_INCEPTION_SIZE) if name == "inception_v3" else {}
    if weights:
        steps = weights.transforms()
        preprocessing = {"size": steps.crop_size[0], "resize": steps.resize_size[0], "mean": list(steps.mean)}
        preprocessing.update(std=list(steps.std), interpolation=steps.interpolation.value)
    if name in ("googlenet", "inception_v3"):
        # GoogLeNet's published auxiliary heads are untrained.
        has_aux = not (weights and name == "googlenet")
        options = {"init_weights": not weights, "transform_input": bool(weights), "aux_logits": has_aux, **options}
    if name.startswith("vit") and (weights or input_shape):
        options.setdefault("image_size", preprocessing.get("size") or (input_shape or [224])[-1])
    try:
        model = models.get_model(name, **({"num_classes": num_classes} if num_classes else {}), **options)
    except (TypeError, AssertionError) as error:
        raise UserError(f"cannot build {name}: {first_line(error)}. Check the model.* keys and data.size.") from None
    if weights and fetch_weights:
        with _fetching(name), exclusively(Path(torch.hub.get_dir(), "checkpoints", os.path.basename(weights.url))):
            published = models.get_model(name, weights=weights).state_dict()
        own = model.state_dict()
        # This leaves out the heads if the number of classes differs.
        body = {name: value for name, value in published.items() if name in own and own[name].shape == value.shape}
        model.load_state_dict(with_versions_of(own, body), strict=False)
    info = ModelInfo(preprocessing=preprocessing)
    if weights and num_classes is None:
        classes = weights.meta["categories"]
        info = replace(info, classes=classes, class_ids=_imagenet_ids(len(classes)))
    attach_info(model, info)
    return model


def _imagenet_ids(count: int) -> list[str] | None:
    try:
        from timm.data import ImageNetInfo
    except ImportError:
        return None
    return ImageNetInfo().label_names() if count == 1000 else None


def timm_model(
    name: str,
    num_classes: int | None,
    input_shape: list[int] | None,
    fetch_weights: bool,
    pretrained: bool = False,
    **options: Any,
) -> nn.Module:
    try:
        import timm
        from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
    except ImportError:
        raise UserError("model=timm needs the timm extra. Install it: pip install timm.") from None

    require(isinstance(pretrained, bool), "model.pretrained", pretrained, "true or false")
    name = str(name)
    if ":" not in name and (not timm.is_model(name) or ("." in name and name not in timm.list_pretrained())):
        names = timm.list_pretrained() if "." in name else timm.list_models()
        raise UserError(f"model.name={name} is not a timm model. {suggest(name, names)}")
    if input_shape and input_shape[0] != 3 and not pretrained:
        options.setdefault("in_chans", input_shape[0])
    try:
        with _fetching(name):
            model: Any = timm.create_model(name, pretrained and fetch_weights, num_classes=num_classes, **options)
    except TypeError as error:
        raise UserError(f"cannot build {name}: {first_line(error)}. Check the model.* keys.") from None
    info = ModelInfo()
    if pretrained or model.pretrained_cfg.get("fixed_input_size"):
        info = ModelInfo(preprocessing=_timm_preprocessing(resolve_model_data_config(model), options.get("img_size")))
    subset = infer_imagenet_subset(model) if pretrained and num_classes is None else None
    if subset:
        labels = ImageNetInfo(subset)
        ids = labels.label_names()
        classes = [labels.label_name_to_description(label).split(",")[0] for label in ids]
        info = replace(info, classes=classes, class_ids=ids)
    attach_info(model, info)
    return model


def _timm_preprocessing(steps: dict[str, Any], own_size: Any) -> dict[str, Any]:
    """Translate timm's data config. `own_size` is model.img_size, if that is set."""
    size = own_size or steps["input_size"][1:]
    height, width = (size, size) if isinstance(size, int) else size
    resized = [math.floor(side / steps["crop_pct"]) for side in (height, width)]
    return {
        "size": height if height == width else [height, width],
        "resize": resized[0] if height == width else resized,
        **({"border": True} if steps["crop_mode"] == "border" else {}),
        "squash": steps["crop_mode"] == "squash",
        "interpolation": steps["interpolation"],
        "mean": list(steps["mean"]),
        "std": list(steps["std"]),
    }

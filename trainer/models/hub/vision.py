"""The parts of a multimodal chat model that only images or sound pass through."""

import functools
import logging
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trainer.compat.peft import bare_model
from trainer.errors import some

log = logging.getLogger(__name__)

_ENCODER = r"vision_\w+|visual"
_PROJECTOR = r"multi_modal_projector|connector|embed_vision"
_FOR_SOUND = r"audio_tower|embed_audio"


def freeze_towers(model: Any, has_images: bool, trains_encoder: bool, is_quiet: bool) -> list[str]:
    """Freeze the parts that the data never reaches, and unless asked the image encoder. Return their names."""
    kinds = [_FOR_SOUND]
    if not (has_images and trains_encoder):
        kinds.append(_ENCODER)
    if not has_images:
        kinds.append(_PROJECTOR)
    pattern = re.compile(rf"(\w+\.)?({'|'.join(kinds)})")
    towers = [name for name, _ in model.named_modules() if pattern.fullmatch(name)]
    towers = [name for name in towers if name.rpartition(".")[0] not in towers]
    for name in towers:
        model.get_submodule(name).requires_grad_(False)
    if is_quiet or not towers:
        return towers
    if not has_images:
        log.info("%s is frozen, since text does not reach it. To train it, set model.auto_class.", some(towers))
    elif not trains_encoder:
        log.info("%s is frozen. To train the image encoder too, set model.train_vision=true.", some(towers))
    return towers


def reach_in_every_pass(model: Any) -> RemovableHandle:
    """Give the parts outside the language model a gradient of zero in each pass.

    A pass with no image skips them, as some models skip their encoder's last layer, and the other ranks would wait for
    those gradients. A blank image in such passes would do the same at far more cost.
    """
    bare = bare_model(model)
    of_text = {module for part in (bare.get_decoder(), bare.get_output_embeddings()) for module in part.modules()}
    others = [module for module in bare.modules() if module not in of_text]
    owners = [module for module in others if next(module.parameters(recurse=False), None) is not None]
    return bare.get_input_embeddings().register_forward_hook(functools.partial(_with_zero_from, owners))


def _with_zero_from(owners: list[nn.Module], _module: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
    # They are looked up in each pass, since a sharded model has other parameters then.
    trained = [each for owner in owners for each in owner.parameters(recurse=False) if each.requires_grad]
    if not (trained and torch.is_grad_enabled()):
        return embeddings
    zero = torch.stack([parameter.sum(dtype=torch.float32) for parameter in trained]).sum() * 0
    return embeddings + zero.to(embeddings.dtype)

"""Exports a transformers model as a folder for from_pretrained, and checks it before putting it in place."""

import logging
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.weights import base_of
from trainer.config.schema import Config
from trainer.data.tokens.tokenizer import Tokenizing
from trainer.engine.parts import Parts
from trainer.errors import UserError, first_line
from trainer.export.formats import TOLERANCE
from trainer.models.hub.files import quietly
from trainer.models.hub.pictures import warn_if_different
from trainer.storage.files import replacing_folder, write_json

log = logging.getLogger(__name__)

DESCRIPTION = "ddp_trainer.json"
_TEXTS = ["Is this the same model, in 2 places?", "Naïve CHECKS fail"]


def export_folder(config: Config, parts: Parts, output: Path) -> None:
    model: Any = parts.model
    if not hasattr(model, "hub"):
        raise UserError(
            f"output={output}/ is a folder, which needs model=transformers. Name a .pt2, .onnx or .safetensors file."
        )
    hub, has_adapters = model.hub, base_of(model) is not None
    if (alone := config.export.adapters == "alone") and not has_adapters:
        raise UserError("export.adapters=alone needs a run with model.lora_rank. Leave it out.")
    if parts.info.tokenizer is None:
        warn_if_different(hub.processor, parts.info.preprocessing)
    elif not model.can_generate():  # so that truncation=True cuts where training did
        hub.processor.model_max_length = Tokenizing.of(parts.info, config.data.get("max_length")).max_length
    expected = _outputs(model, hub.processor, parts)
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing_folder(output) as aside, quietly(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if alone:
            model.save_pretrained(aside, save_embedding_layers=False)  # or peft would ask the hub about them
        else:
            (model.merge_and_unload() if has_adapters else model).save_pretrained(aside)
        hub.processor.save_pretrained(aside)
        write_json(aside / DESCRIPTION, {**parts.info.as_plain_values(), "files": sorted(os.listdir(aside))})
        for file in aside.glob("*.safetensors"):  # safetensors makes them unreadable for other users, such as a server
            shutil.copymode(aside / DESCRIPTION, file)
        try:
            found = _outputs(*_reopened(aside, model, alone), parts)
        except (ValueError, RuntimeError, KeyError) as error:
            raise UserError(f"the export cannot be loaded, so it was not kept: {first_line(error)[:300]}") from None
        difference = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-12))
        # Merging into bfloat16 weights rounds the adapters' part.
        if not difference <= max(TOLERANCE, 8 * torch.finfo(model.dtype).eps):
            problem = f"the export differs from the model by {difference:.2g} of its output, so it was not kept."
            hint = " Adapters on tied weights cannot be merged: try export.adapters=alone."
            raise UserError(problem + hint if has_adapters and not alone else problem)
    log.info("exported %s/; loaded again, it differs from the model by %.2g", output, difference)


def _reopened(folder: Path, model: Any, alone: bool) -> tuple[Any, Any]:
    hub = model.hub
    trust = {"trust_remote_code": hub.origin.allows_code}
    processor = type(hub.processor).from_pretrained(folder, **trust)
    if not alone:
        return hub.auto_class.from_pretrained(folder, use_kernels=False, **trust), processor
    from peft import PeftModel

    options = {"config": model.config, "ignore_mismatched_sizes": True, "dtype": model.dtype, **trust}
    base = hub.auto_class.from_pretrained(
        hub.origin.fetch(with_weights=True, is_known=True), use_kernels=False, **options
    )
    return PeftModel.from_pretrained(base, folder, torch_device="cpu"), processor


@torch.no_grad()
def _outputs(model: Any, processor: Any, parts: Parts) -> torch.Tensor:
    model.eval()
    if parts.info.tokenizer is None:
        pixels = torch.randn(2, *parts.info.input_shape or (3, 224, 224), generator=torch.Generator().manual_seed(0))
        batches = [{"pixel_values": pixels}]
    else:
        batches = [dict(processor(text, return_tensors="pt", truncation=True)) for text in _TEXTS]
    if model.config.is_encoder_decoder and model.can_generate():
        batches = [{**batch, "decoder_input_ids": batch["input_ids"]} for batch in batches]
    with torch.autocast("cpu", model.dtype, enabled=model.dtype != torch.float32):
        return torch.cat([model(**batch)[0].float().flatten() for batch in batches])

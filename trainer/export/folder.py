"""Exports a transformers model as a folder for from_pretrained, and checks it before putting it in place."""

import itertools
import logging
import math
import mmap
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from trainer import deferred
from trainer.checkpoint.weights import base_of
from trainer.config.schema import Config
from trainer.data.tokens.tokenizer import Tokenizing
from trainer.engine.data_parts import target_kind
from trainer.engine.parts import Parts
from trainer.errors import UserError, first_line
from trainer.export.formats import TOLERANCE
from trainer.models.hub.deferring import defer_weights
from trainer.models.hub.files import quietly
from trainer.models.hub.pictures import warn_if_different
from trainer.models.hub.pooling import write_pooling
from trainer.models.hub.quantization import as_quantized
from trainer.models.hub.vocabulary import resize_embeddings, with_size
from trainer.protocols import report_progress
from trainer.storage.files import replacing_folder, write_json
from trainer.tasks.embeddings import pooling_of

log = logging.getLogger(__name__)

DESCRIPTION = "ddp_trainer.json"
# Adapters may change the output by less than the usual tolerance, so the check goes by their change too.
_SHARE_OF_LEARNED, _ROUNDING = 0.02, 2e-5
_SHARD_SIZE = "2GB"  # safetensors holds a whole file in memory as it writes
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
    dtype = model.dtype
    output.parent.mkdir(parents=True, exist_ok=True)
    _put_on_disk(model, output.parent, as_quantized(model) if not alone else iter(()))
    model.float()  # merged into bfloat16 weights, most of a short fine-tune would be rounded away
    expected, learned = _outputs(model, hub.processor, parts), math.inf
    if has_adapters:
        with model.disable_adapter():
            learned = _difference(_outputs(model, hub.processor, parts), expected)
    with replacing_folder(output) as aside, quietly(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if alone:
            model.save_pretrained(aside, save_embedding_layers=False)  # or peft would ask the hub about them
        else:
            (merged(model) if has_adapters else model).save_pretrained(aside, max_shard_size=_SHARD_SIZE)
        hub.processor_to_save().save_pretrained(aside)
        if target_kind(config) == "vector":
            pooling, width = pooling_of(model, config.task.get("pooling")), model.config.get_text_config().hidden_size
            write_pooling(aside, pooling, width, hub.processor.model_max_length)
        write_json(aside / DESCRIPTION, {**parts.info.as_plain_values(), "files": sorted(os.listdir(aside))})
        for file in aside.glob("*.safetensors"):  # safetensors makes them unreadable for other users, such as a server
            shutil.copymode(aside / DESCRIPTION, file)
        try:
            found = _outputs(*_reopened(aside, model, alone, dtype), parts)
        except (ValueError, RuntimeError, KeyError) as error:
            raise UserError(f"the export cannot be loaded, so it was not kept: {first_line(error)[:300]}") from None
        difference = _difference(found, expected)
        if not difference <= min(TOLERANCE, max(_SHARE_OF_LEARNED * learned, _ROUNDING)):
            problem = f"the export differs from the model by {difference:.2g} of its output, so it was not kept."
            raise UserError(problem + " Try export.adapters=alone." * (has_adapters and not alone))
    if dtype != torch.float32 and not alone:
        log.info("the export is in float32, since rounding it to bfloat16 would lose much of what the adapters learned")
    log.info("exported %s/; loaded again, it differs from the model by %.2g", output, difference)


def _put_on_disk(model: Any, folder: Path, changed: Iterator[tuple[Any, torch.Tensor]]) -> None:
    """Give the placeholders their values in float32, in a temporary file, whose pages the kernel can drop."""
    if not (hollow := [parameter for parameter in model.parameters() if deferred.is_placeholder(parameter)]):
        return
    sizes = [parameter.numel() for parameter in hollow]
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, 4 * sum(sizes))  # or a full disk would end the process with SIGBUS
        content = mmap.mmap(file.fileno(), 0)
    rooms = {}
    for parameter, end in zip(hollow, itertools.accumulate(sizes), strict=True):
        # Views of one tensor would pass for tied weights.
        start, count = 4 * (end - parameter.numel()), parameter.numel()
        rooms[parameter] = torch.frombuffer(content, dtype=torch.float32, count=count, offset=start).view(
            parameter.shape
        )
    for parameter, values in changed:
        deferred.defer(parameter, values)
        deferred.fill(parameter, rooms[parameter])
    for parameter in hollow:
        deferred.fill(parameter, rooms[parameter])
        report_progress()


def _difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-12))


def merged(model: Any) -> Any:
    """Merge the adapters. If one is on a tied embedding, the two uses of that weight need a copy each."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if layers[1] is not None and any(hasattr(layer, "lora_A") for layer in layers):
        first, second = (getattr(layer, "base_layer", layer) for layer in layers)
        if first.weight is second.weight:
            second.weight = torch.nn.Parameter(first.weight.detach().clone(), requires_grad=False)
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def _reopened(folder: Path, model: Any, alone: bool, dtype: torch.dtype) -> tuple[Any, Any]:
    hub = model.hub
    trust = {"trust_remote_code": hub.origin.allows_code}
    processor = type(hub.processor).from_pretrained(folder, **trust)
    if not alone:
        return hub.auto_class.from_pretrained(folder, use_kernels=False, **trust), processor
    from peft import PeftModel

    published = hub.origin.fetch(with_weights=True, is_known=True)
    config = with_size(model.config, hub.new_tokens[0]) if hub.new_tokens else model.config
    options = {"config": config, "ignore_mismatched_sizes": True, "dtype": "auto", **trust}
    base = hub.auto_class.from_pretrained(published, use_kernels=False, **options)
    defer_weights(base, set(), dtype, torch.get_rng_state())
    if hub.new_tokens:
        resize_embeddings(base, model.config)
    _put_on_disk(base, folder.parent, iter(()))
    return PeftModel.from_pretrained(base.float(), folder, torch_device="cpu"), processor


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
    return torch.cat([model(**batch)[0].float().flatten() for batch in batches])

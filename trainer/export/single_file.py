"""Exports the model as one file that loads without this package, and checks it before putting it in place."""

import itertools
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.assembly.data import build_source, open_split
from trainer.assembly.for_inference import load_trained
from trainer.assembly.parts import Parts
from trainer.checkpoint.weights import Weights
from trainer.compat import tree_flatten, tree_leaves, tree_unflatten
from trainer.config.job import Job
from trainer.config.options import is_hub_model
from trainer.errors import UserError, first_line
from trainer.export.formats import TOLERANCE, WRITERS, Exportable
from trainer.export.rounding import dtype_of, round_weights
from trainer.loader.base import load
from trainer.loader.sampler import MicroBatch
from trainer.storage.files import replacing, write_json

log = logging.getLogger(__name__)


def export(job: Job, weights: Weights | None, output: Path) -> None:
    parts = load_trained(job, weights)
    extension = output.suffix.lower()
    if is_hub_model(job.config.model) and (extension != ".safetensors" or job.config.model.get("lora_rank")):
        raise UserError("this transformers model is exported as a folder. Write output=FOLDER/.")
    metadata = parts.info.as_plain_values()
    item = Exportable(
        parts.model, metadata, traced=parts.model, inputs=lambda _: (), input_names=[], output_names=["output"]
    )
    if extension != ".safetensors":
        if dtype_of(job) != torch.float32:
            raise UserError(
                f"a {extension} file is exported in float32. Leave out export.dtype, or name a .safetensors file."
            )
        _describe_inputs(item, job, parts)
    elif dtype_of(job) != torch.float32:
        weights_to_round = [parameter for parameter in parts.model.parameters() if parameter.is_floating_point()]
        round_weights(job, parts, parts.model, weights_to_round)
        for parameter in weights_to_round:
            parameter.data = parameter.data.to(dtype_of(job))
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output, durable=True) as aside, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporters warn about their own internals
        try:
            difference = WRITERS[extension](item, aside)
        except OSError:
            raise
        except Exception as error:
            raise UserError(
                f"the model cannot be exported as {extension}: {first_line(error.__cause__ or error)[:300]}. "
                "Python branches on tensor values are the usual cause; .safetensors takes any model."
            ) from None
        if not difference <= TOLERANCE:
            raise UserError(
                f"the {extension} export differs from the model by {difference:.2g} of its output, so it was not "
                "kept. Look for randomness or Python state in forward; .safetensors takes any model."
            )
    write_json(output.with_name(f"{output.name}.json"), item.metadata)
    log.info("exported %s; loaded again, it differs from the model by %.2g", output, difference)
    log.info("its labels and preprocessing are inside it, and in %s.json", output.name)


def _describe_inputs(item: Exportable, job: Job, parts: Parts) -> None:
    info = parts.info
    if info.vocabulary:
        step = item.traced = _OneToken(parts.model)
        words = len(info.vocabulary)
        item.inputs = lambda size: (torch.randint(words, (size, 1)), torch.randn(size, step.state_size) / 4)
        item.input_names = ["tokens", "state"]
        item.output_names = ["logits", "next_state"]
    elif shape := info.input_shape:
        item.inputs = lambda size: (torch.randn(size, *shape),)
        item.input_names = ["input"]
    else:
        arguments, keywords = _real_inputs(job, parts)
        example = (*arguments, *keywords.values())
        item.traced = _ByPosition(parts.model, list(keywords)) if keywords else parts.model
        item.inputs = lambda size: tuple(tensor[torch.arange(size) % len(tensor)] for tensor in example)
        positional = ["input", *(f"input_{number}" for number in range(2, len(arguments) + 1))][: len(arguments)]
        item.input_names = [*positional, *keywords]
        item.metadata = {**item.metadata, "inputs": item.input_names} if len(example) > 1 else item.metadata


def _real_inputs(job: Job, parts: Parts) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    split = open_split(build_source(job), "train", parts.info)
    assert split
    if split.is_stream:
        batch = split.collate_samples(list(itertools.islice(split.dataset, 5)))
    else:
        batch = load(split, MicroBatch(0, 0, np.arange(min(5, len(split))), 0)).batch
    batch = split.finish_on_device(batch)
    return parts.task.model_inputs(batch, parts.model)


class _ByPosition(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self._names = names
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        first = len(inputs) - len(self._names)
        return self.model(*inputs[:first], **dict(zip(self._names, inputs[first:], strict=True)))


class _OneToken(nn.Module):
    """A language model's single step, with its state as one (batch, state_size) tensor that starts as zeros."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        with torch.no_grad():
            parts, self._structure = tree_flatten(model(torch.zeros(1, 1, dtype=torch.long), None)[1])
        if not all(isinstance(part, Tensor) for part in parts):
            raise UserError("this language model's state is not made of tensors. Export it as .safetensors.")
        self._shapes = [part.shape[1:] for part in parts]
        self.state_size = sum(shape.numel() for shape in self._shapes)
        self.eval()

    def forward(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        pieces = state.split([shape.numel() for shape in self._shapes], dim=1)
        parts = [piece.unflatten(1, shape).contiguous() for piece, shape in zip(pieces, self._shapes, strict=True)]
        logits, next_state = self.model(tokens, tree_unflatten(parts, self._structure))
        return logits, torch.cat([part.flatten(1) for part in tree_leaves(next_state)], dim=1)

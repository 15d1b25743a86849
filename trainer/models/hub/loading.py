"""Makes the transformers model itself, from its published weights or without them."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer import deferred
from trainer.compat.transformers import from_config
from trainer.errors import UserError, first_line
from trainer.models.hub import vocabulary
from trainer.models.hub.deferring import defer_weights


@dataclass
class ModelLoader:
    """An Auto class, or a model's own, with the arguments that every call of it gets."""

    auto_class: Any
    config: Any
    dtype: torch.dtype
    options: dict[str, Any] = field(default_factory=dict)

    def outline(self) -> Any:
        options = dict(self.options)
        if options.get("attn_implementation") != "eager":  # any other kernel keeps as little as SDPA does
            options.pop("attn_implementation", None)
        config = copy.deepcopy(self.config)  # building writes the dtype into it
        with torch.device("meta"):
            return from_config(self.auto_class, config, dtype=self.dtype, **options)

    def fresh(self) -> Any:
        return self.auto_class.from_config(self.config, dtype=self.dtype, **self.options)

    def empty(self, defers: bool) -> Any:
        """Return a model for a checkpoint to fill. Drawing its weights would take longer than reading them."""
        from transformers.initialization import no_init_weights

        with no_init_weights():  # memory that is never written takes no room
            model = self.fresh()
        model.tie_weights()
        for parameter in model.parameters():
            if defers and parameter.ndim > 1:
                deferred.defer(parameter, None)
        return model

    def pretrained(self, folder: Path, published: Any, defers: bool) -> tuple[Any, set[str], list[int]]:
        """Return the model, the names of the parameters that the folder lacks, and the tokens that have new rows."""
        size = getattr(self.config.get_text_config(), "vocab_size", None)
        published_size = getattr(published.get_text_config(), "vocab_size", None)
        is_resized = size and published_size and size != published_size
        config = vocabulary.with_size(self.config, published_size) if is_resized else copy.deepcopy(self.config)
        config.dtype = published.dtype  # `auto` goes by this, and would round a wider file
        if packing := getattr(published, "quantization_config", None):
            config.quantization_config = packing
        generator_state = torch.get_rng_state()
        model, report = self._read(folder, config, "auto" if defers and not packing else self.dtype)
        new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        if getattr(model, "hf_quantizer", None):
            model = _unpacked(model, self.dtype)
        # from_pretrained makes all weights trainable, even a table of sines that the model's own code has frozen.
        fixed = {name for name, parameter in self.outline().named_parameters() if not parameter.requires_grad}
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in fixed)
        if defers:
            defer_weights(model, new, self.dtype, generator_state)
        return model, new, vocabulary.resize_embeddings(model, self.config) if is_resized else []

    def as_published(self, folder: Path, published: Any, names: set[str]) -> dict[str, Tensor]:
        """Return those of these parameters that the folder has, in the shapes that they have there."""
        with torch.random.fork_rng([]):
            model, report = self._read(folder, published, "auto")
        found = names - set(report["missing_keys"]) - {key for key, *_ in report["mismatched_keys"]}
        return {name: value.detach() for name, value in model.named_parameters() if name in found}

    def _read(self, folder: Path, config: Any, dtype: Any) -> tuple[Any, dict[str, Any]]:
        """In the dtype of its file, which is `auto`, a model is only mapped into memory."""
        return self.auto_class.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # or the model's first eval() on a GPU would download kernels and run them
            **({"device_map": "cpu"} if getattr(config, "quantization_config", None) else {}),
            **self.options,
        )


def _unpacked(model: Any, dtype: torch.dtype) -> Any:
    """A base that was saved quantised can be neither trained, nor sharded, nor merged with adapters as it is."""
    if all(parameter.is_floating_point() and parameter.element_size() > 1 for parameter in model.parameters()):
        return model  # transformers has unpacked it, for want of its kernels
    try:
        model = model.dequantize()
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise UserError(
            f"model.name is a quantised model that transformers cannot unpack ({first_line(error)[:120]}). Name the "
            "model that it was made from; model.quantize=nf4 holds that in four bits."
        ) from None
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


@torch.no_grad()
def keep_positions(model: Any, published: dict[str, Tensor]) -> set[str]:
    """Give tables of positions that have grown or shrunk their published rows. Return their names."""
    kept = set()
    for name, rows in published.items():
        table = model.get_parameter(name)
        if table.ndim == 2 and table.shape[1:] == rows.shape[1:]:
            deferred.fill(table)
            table[: len(rows)] = rows[: len(table)]
            kept.add(name)
    return kept

"""Adapters in an export: merged into their base, or alone, with those of all earlier stages."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from trainer.compat.peft import PREFIX, bare_model
from trainer.errors import UserError
from trainer.export.memory import widen
from trainer.models.hub import quantization
from trainer.models.hub.adapters import rows_by_layer
from trainer.models.hub.learned import Lineage, layer_named, learned_by, lineage_of, read_learned
from trainer.models.hub.loading import ModelLoader
from trainer.models.hub.origin import Origin
from trainer.models.hub.pretrained import merged_base_of, pretrained_of

_WEIGHTS = "adapter_model.safetensors"
_CONFIG = "adapter_config.json"


def merged(model: Any) -> Any:
    """Merge the adapters. If one is on a tied embedding, the two uses of that weight need a copy each."""
    layers: Any = (
        [model.get_input_embeddings(), model.get_output_embeddings()] if model.can_generate() else [None, None]
    )
    if layers[1] is not None and any(hasattr(layer, "lora_A") for layer in layers):
        first, second = (getattr(layer, "base_layer", layer) for layer in layers)
        if first.weight is second.weight:
            second.weight = torch.nn.Parameter(first.weight.detach().clone(), requires_grad=False)
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def base_under(model: Any) -> Lineage:
    """Return the published model that the adapters are to be put on."""
    hub = pretrained_of(model)
    if hub is None:
        return Lineage(model.config.name_or_path, model.active_peft_config.revision)
    lineage = lineage_of(model)
    if lineage is None:
        raise UserError(
            "this run began from another run, and no published model is known that its adapters would fit. Leave out "
            "export.adapters=alone."
        )
    if not lineage.is_gone:
        return lineage
    # A next stage has its starting weights in its own folder, so its model.name is free to name the first base.
    # The export's check refuses a wrong one.
    named = hub.origin
    if named.is_local and not Path(named.name, "config.json").exists():
        raise UserError(
            f"these adapters are for the base {lineage.name}, which is no folder any more. Give its new place in "
            "model.name, or leave out export.adapters=alone."
        )
    return replace(lineage, name=named.name, revision=named.revision)


def public_name(name: str) -> str:
    """A folder is named without its path. The dot keeps it from being taken for a name on the hub."""
    return f"./{Path(name).name}" if os.path.isabs(name) or os.path.isdir(name) else name


def save_alone(model: Any, base: Lineage, folder: Path) -> None:
    model.save_pretrained(folder, save_embedding_layers=False)  # or peft would ask the hub about them
    (folder / "README.md").unlink(missing_ok=True)
    config = json.loads((folder / _CONFIG).read_text())
    config |= {"base_model_name_or_path": public_name(base.name), "revision": base.revision}
    if merged_base_of(model):
        config |= _join_earlier_stages(model, base, folder / _WEIGHTS)
    (folder / _CONFIG).write_text(json.dumps(config, indent=2))


def _join_earlier_stages(model: Any, base: Lineage, file: Path) -> dict[str, Any]:
    """Write one adapter whose rank is the sum of all stages' ranks. Return the changes to its config."""
    terms = learned_by(model, read_learned(merged_base_of(model)))
    terms = {name: term for name, term in terms.items() if layer_named(model, name) is not None}
    tensors = load_file(file)
    dtype = next(iter(tensors.values())).dtype
    rank = max(len(term.down) for term in terms.values())
    for name, term in terms.items():
        spare = rank - len(term.down)  # servers want one rank for all layers
        tensors[f"{PREFIX}{name}.lora_A.weight"] = functional.pad(term.down, (0, 0, 0, spare)).to(dtype)
        tensors[f"{PREFIX}{name}.lora_B.weight"] = functional.pad(term.up, (0, spare)).to(dtype)
    rows = rows_by_layer(bare_model(model), base.tokens)
    for name in rows or ():
        table = bare_model(model).get_submodule(name).weight.detach()
        tensors[f"{PREFIX}{name}.token_adapter.trainable_tokens_delta"] = table[base.tokens].to(dtype)
    save_file({name: values.clone() for name, values in tensors.items()}, file, {"format": "pt"})
    return {"r": rank, "lora_alpha": rank, "target_modules": sorted(terms), "trainable_token_indices": rows}


def published_files(base: Lineage, allows_code: bool) -> tuple[Path, Any]:
    """Return the folder of the published base, and its config."""
    import transformers

    source = Origin(base.name, base.revision, allows_code).fetch(with_weights=True, is_known=True)
    return source, transformers.AutoConfig.from_pretrained(source, trust_remote_code=allows_code)


def maker_of(model: Any) -> Any:
    """Return the class whose `from_pretrained` builds this model, without its adapters."""
    hub = pretrained_of(model)
    return hub.auto_class if hub else type(bare_model(model))


def opened_alone(model: Any, base: Lineage, folder: Path, allows_code: bool) -> Any:
    """Put the exported adapters on the published base, rounded as training had it."""
    import peft

    source, config = published_files(base, allows_code)
    hub = pretrained_of(model)
    options = {"trust_remote_code": allows_code} if hub else {}
    loader = ModelLoader(maker_of(model), model.config, torch.bfloat16 if base.is_narrow else torch.float32, options)
    published = loader.pretrained(source, config, defers=True)[0]
    if base.is_quantized:
        whole = tuple(f"{name}." for name in model.active_peft_config.modules_to_save or ())
        for name, parameter in published.named_parameters():
            parameter.requires_grad_(name.startswith(whole))
        quantization.mark(published)
    widen(published, folder.parent)
    published.generation_config = getattr(model, "generation_config", None)
    return peft.PeftModel.from_pretrained(published, folder, torch_device="cpu").eval()

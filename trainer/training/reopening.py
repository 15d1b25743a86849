"""Keeps what a transformers model needs beside its weights in the run's folder, and shows that it is enough."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.assembly.model import build_outline, with_base_dtype
from trainer.checkpoint.weights import Weights
from trainer.compat.transformers import LOADING_KEYS, commit_of, is_transformers_model, quietly
from trainer.config.job import Job
from trainer.config.options import is_hub_model
from trainer.config.schema import flatten
from trainer.errors import UserError, some
from trainer.interfaces.model import TRIAL_TEXTS, info_of
from trainer.loader.seeds import HostGenerators
from trainer.protocols import DataInfo
from trainer.storage.files import replacing_folder
from trainer.storage.model_files import KEPT, copy_side_files, folder_on_this_machine
from trainer.storage.run_folder import RunFolder


def keep_model(job: Job, folder: RunFolder, model: Any, info: dict[str, Any]) -> None:
    """Call this on rank 0, before the first step. `info` is the run's DataInfo, as plain values."""
    hub = info_of(model).hub
    if hub and is_hub_model(job.config.model):
        hub.keep(folder.path)
        _require_same_when_reopened(job, model, DataInfo(**info))
    elif is_transformers_model(model) and not (folder.path / KEPT).exists():
        _keep_files_of_own_model(model, folder.path / KEPT)


def _keep_files_of_own_model(model: Any, target: Path) -> None:
    """The user's code has built the model, so the run keeps what came with it, for the export."""
    name = model.config.name_or_path
    source = folder_on_this_machine(name, commit_of(model.config)) if name else None
    with replacing_folder(target) as aside, quietly():
        if tokenizer := info_of(model).tokenizer:
            tokenizer.save_pretrained(aside)
        if source:
            copy_side_files(source, aside, with_code=False)
    if not any(target.iterdir()):
        shutil.rmtree(target)


def _require_same_when_reopened(job: Job, model: Any, info: DataInfo) -> None:
    """Build the model as every later command will, though without its values, which the checkpoints have."""
    base = info_of(model).base_weights
    saved = Weights(source="", files=[], state=model.state_dict(), info=info, checkpoint={"base": base} if base else {})
    with HostGenerators().applied():  # building seeds them
        settled = with_base_dtype(job, saved, "fp32")
        reopened = build_outline(settled, info, is_known=True, with_tokenizer=True, weights=saved)
    if differences := list(_differences(model, reopened)):
        raise UserError(
            f"this run would open again as another model ({some(differences, 3)}), so it is not trained. Build the "
            "model in a function of your own, and name that in model._target_ with model=custom."
        )


def _differences(model: Any, reopened: Any) -> Iterator[str]:
    facts = _facts(model)
    reopened_facts = _facts(reopened)
    for name in {**facts, **reopened_facts}:
        if facts.get(name) != reopened_facts.get(name):
            yield f"{name} is {facts.get(name)} now and {reopened_facts.get(name)} then"[:150]
    # Loading unties what has other values, and ties nothing.
    tied_then = _ties(reopened)
    for names in _ties(model):
        if not any(names <= others for others in tied_then):
            yield f"{some(sorted(names))} are tied only now"


def _facts(model: Any) -> dict[str, Any]:
    config = flatten(json.loads(model.config.to_json_string(use_diff=False)))
    facts = {f"config.{key}": value for key, value in config.items() if key.rpartition(".")[2] not in LOADING_KEYS}
    facts |= {name: list(value.shape) for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    if tokenizer := info_of(model).tokenizer:
        facts["the tokens of a text"] = tokenizer(TRIAL_TEXTS)["input_ids"]
        facts["the number of tokens"] = len(tokenizer)
        for name in ("pad_token_id", "eos_token_id", "model_max_length", "chat_template", "tgt_lang", "prompts"):
            facts[f"tokenizer.{name}"] = getattr(tokenizer, name, None)
    return facts


def _ties(model: Any) -> list[set[str]]:
    names = defaultdict(set)
    for name, value in model.state_dict(keep_vars=True).items():
        names[id(value)].add(name)
    return [group for group in names.values() if len(group) > 1]

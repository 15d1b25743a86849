"""The published models that a built-in task works with, such as a teacher or a reward model."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer import deferred
from trainer.assembly.model import defers_weights
from trainer.assembly.parts import Parts
from trainer.assembly.task import BoundTask
from trainer.config.job import Job
from trainer.config.options import targets_of
from trainer.config.targets import build
from trainer.errors import UserError
from trainer.interfaces.model import ModelRequest, info_of
from trainer.interfaces.task import BuiltInTask, Companion
from trainer.parallel.world import World
from trainer.protocols import frozen
from trainer.storage.run_folder import RunFolder

Records = dict[str, dict[str, Any]]  # by each companion's role: its fingerprint, and its commit on the hub


def add_companions(parts: Parts, job: Job, checkpoint: dict[str, Any], precision: str, world: World) -> Records:
    """Give the task its companions, and refuse one that has changed under its name. All ranks must call it."""
    task = parts.task.built_in
    models = {}
    records: Records = {}
    for companion in task.companions():
        known = _record_of(companion, job, checkpoint)
        request = ModelRequest("deferred" if defers_weights(world) else "whole", trains=False, ranks=world)
        model = _build(companion, job, request, known.get("revision"))
        fingerprint = deferred.fingerprint(model.parameters(), world)
        if known.get("fingerprint", fingerprint) != fingerprint:
            raise UserError(
                f"{companion.name} ({companion.key}) has other weights than when the run began. Restore it, or name "
                "the new model by another path."
            )
        hub = info_of(model).hub
        records[companion.role] = {"fingerprint": fingerprint, "revision": hub.revision if hub else None}
        models[companion.role] = frozen(_narrowed(model, precision))
    if models:
        task.companion_models = models
        parts.task = BoundTask.of(task)  # it looks for the task's modules only once
    return records


def companion_outlines(task: BuiltInTask, job: Job, precision: str) -> list[nn.Module]:
    """Return the task's companions with only their shapes, for an estimate."""
    request = ModelRequest("outline", trains=False)
    return [_narrowed(_build(companion, job, request, None), precision) for companion in task.companions()]


def _record_of(companion: Companion, job: Job, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return what the run knows of the companion, unless the job names another."""
    setting = companion.key.removeprefix("task.")
    before = checkpoint.get("config", {}).get("task", {}).get(setting)
    return checkpoint.get("companions", {}).get(companion.role, {}) if before == job.config.task.get(setting) else {}


def _build(companion: Companion, job: Job, request: ModelRequest, revision: str | None) -> nn.Module:
    name = companion.name
    if RunFolder(name).holds_run():
        raise UserError(
            f"{name} ({companion.key}) is a run, and must be a whole model. Export it with command=export "
            f"run.dir={name} output=FOLDER/, and name that folder."
        )
    if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
        raise UserError(f"{name} ({companion.key}) has only adapters. Name the model with its adapters merged.")
    node = {
        "_target_": targets_of("model")["transformers"],
        "name": name,
        "revision": revision,
        "trust_remote_code": bool(job.config.model.get("trust_remote_code")),
        "request": request,
        "target_kind": companion.target,
        "fetch_weights": True,
        **dict.fromkeys(("class_names", "num_classes", "input_shape", "vocabulary_size", "run_dir")),
    }
    try:
        return build("model", node)
    except UserError as error:
        cause = str(error).replace("model.name", companion.key)
        if "no trained head" in cause:
            cause = f"{name} ({companion.key}) gives no scores. Name a reward model, as experiment=reward trains it."
        raise UserError(cause.partition(", or allow it with")[0]) from None


def _narrowed(model: nn.Module, precision: str) -> nn.Module:
    """Autocast would round these matrices in each pass, so holding them rounded changes no result."""
    if precision != "bf16":
        return model
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    head = model.get_output_embeddings()  # type: ignore[operator]
    for name, layer in model.named_modules():
        is_projection = layer is head or name.endswith("_proj")  # a router's own code may need its float32
        if not (is_projection and type(layer) is nn.Linear) or layer.weight in tables:
            continue
        if deferred.is_placeholder(layer.weight):
            deferred.defer(layer.weight, deferred.take_values(layer.weight), torch.bfloat16)
        else:
            layer.weight.data = layer.weight.data.bfloat16()
    return model

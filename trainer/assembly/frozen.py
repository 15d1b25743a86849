"""Frozen modules: the reference that a built-in task asks for, and the fingerprints by which a run knows them all."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer import deferred
from trainer.assembly.model import build_model, defers_weights
from trainer.assembly.parts import Parts
from trainer.assembly.task import BoundTask, configured_needs, needs_of
from trainer.checkpoint.weights import load_weights, read_on_all_ranks, read_weights
from trainer.compat.peft import has_adapters
from trainer.config.job import Job
from trainer.config.options import is_hub_model
from trainer.errors import UserError, first_line, some
from trainer.interfaces.model import info_of
from trainer.parallel.world import World
from trainer.protocols import frozen
from trainer.storage.files import open_large, replacing

_REFERENCE = "reference.pt"
_SAMPLED = 256  # values of each tensor


def needs_reference(job: Job) -> bool:
    given = job.given.objects.get("task")
    needs = configured_needs(job.config) if given is None else needs_of(given)
    return needs is not None and needs.reference and job.config.command != "predict"


def copy_given_model(job: Job) -> nn.Module | None:
    """Copy the model of a Python call for a reference. Call this before a checkpoint is loaded into it."""
    model = job.given.objects.get("model")
    is_needed = model is not None and not has_adapters(model) and needs_reference(job)
    return copy.deepcopy(model) if is_needed else None


def add_reference(parts: Parts, job: Job, world: World, copied: nn.Module | None) -> None:
    """Give the task the model as it was at the run's start. With adapters, it turns those off instead."""
    if not needs_reference(job):
        return
    if has_adapters(parts.model):
        if _starting_weights(job):
            raise UserError(
                "with adapters, the reference would be the base without what weights= has learned. "
                "Name that run's folder in model.name instead."
            )
        return
    parts.task.built_in.reference = frozen(_build_reference(parts, job, world, copied))
    parts.task = BoundTask.of(parts.task.source)  # it looks for the task's modules only once


def _starting_weights(job: Job) -> str | None:
    """Return the weights= that the run began with. In any other command, that key names what is evaluated."""
    return job.config.weights if job.config.command == "train" else (job.saved or {}).get("weights")


def _build_reference(parts: Parts, job: Job, world: World, copied: nn.Module | None) -> nn.Module:
    """A new run builds it as it has built the model, and keeps a copy, which later commands read."""
    folder = job.folder
    start = _starting_weights(job)
    is_reopened = world.on_first(lambda: bool(folder and folder.step_files()))
    kept = folder.base / _REFERENCE if folder else None
    # A base that is named anew is read, so that its fingerprint can tell whether it is the same.
    is_renamed = job.saved is not None and job.saved["model"].get("name") != job.config.model.get("name")
    is_kept = is_reopened and not is_renamed and world.on_first(lambda: bool(kept and kept.exists()))
    source = kept if is_kept else start
    weights = read_on_all_ranks(lambda verify: read_weights(str(source), None, verify), world) if source else None
    hub = info_of(parts.model).hub if is_hub_model(job.config.model) else None
    if copied is None:
        revision = {"revision": hub.revision} if hub else {}
        pinned = replace(job, config=replace(job.config, model={**job.config.model, **revision}))
        deferring = hub is not None and defers_weights(world)
        reference = build_model(pinned, parts.info, weights, is_kept, deferring=deferring, is_reopened=is_reopened)
    else:
        reference = copied
        if weights:
            load_weights(reference, weights, is_kept, job.config.train.fresh)
    has_own_base = hub is not None and hub.has_merged_base and not start
    if kept and job.config.command == "train" and not is_reopened and not has_own_base:
        world.on_first(lambda: _keep_reference(reference, kept))
    return reference


def _keep_reference(reference: nn.Module, path: Path) -> None:
    """With a copy of its own, the run goes on whatever becomes of its base and of its starting weights."""
    state = {name: _to_save(value) for name, value in reference.state_dict(keep_vars=True).items()}
    try:
        path.parent.mkdir(exist_ok=True)
        with replacing(path, durable=True) as aside, open_large(aside) as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:
        raise UserError(f"cannot write {path}: {first_line(error)}. Free some space.") from None


def _to_save(value: Any) -> Any:
    if deferred.is_placeholder(value) and type(value.deferred_values) is Tensor:
        return value.deferred_values  # this is written as it is in its file, and takes no memory
    return deferred.values_of(value) if isinstance(value, Tensor) else value


def review_frozen(parts: Parts, checkpoint: dict[str, Any], world: World) -> dict[str, str]:
    """Return the fingerprints of the task's frozen modules, and refuse others than the checkpoint's."""
    companions = set(parts.task.built_in.companion_models.values())  # they have records of their own
    modules = {name: module for name, module in parts.task.frozen.items() if module not in companions}
    # Another loss of a built-in task may do without the reference.
    if not modules and not (checkpoint.get("frozen") and parts.task.is_users):
        return {}
    now = world.on_first(
        lambda: {name: deferred.fingerprint([*m.parameters(), *_saved_buffers(m)]) for name, m in modules.items()}
    )
    if "frozen" in checkpoint and sorted(checkpoint["frozen"].values()) != sorted(now.values()):
        names = [name for name, known in checkpoint["frozen"].items() if known not in now.values()] or list(now)
        raise UserError(
            f"the task's frozen {some(names)} has other weights than when the run began, and checkpoints do not hold "
            "them. Give it the weights that it had."
        )
    return now


class FrozenGuard:
    """Notices a change to a frozen module, which no checkpoint would hold. A write to `.data` shows only in values."""

    def __init__(self, modules: dict[str, nn.Module], world: World) -> None:
        self._tensors = {name: [*module.parameters(), *_saved_buffers(module)] for name, module in modules.items()}
        self._world = world
        self._at_start = self._samples()

    @torch.no_grad()
    def _samples(self) -> dict[str, list[Tensor]]:
        def sample(tensor: Any) -> Tensor:
            values = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).data.flatten()
            return values[:: len(values) // _SAMPLED + 1].double().nan_to_num()

        return {name: list(map(sample, tensors)) for name, tensors in self._tensors.items()}

    def refuse_changes(self) -> None:
        """All ranks must call it."""
        if not self._tensors:
            return
        own = [name for name, now in self._samples().items() if not all(map(torch.equal, now, self._at_start[name]))]
        if changed := sorted(set().union(*self._world.all_gather_object(own))):
            raise UserError(
                f"the task's frozen {some(changed)} has changed in training, and checkpoints do not hold it. Make a "
                "teacher that changes a part of the model, with requires_grad_(False) in place of frozen."
            )


def _saved_buffers(module: nn.Module) -> list[Any]:
    saved = module.state_dict().keys()
    return [buffer for name, buffer in module.named_buffers() if name in saved]

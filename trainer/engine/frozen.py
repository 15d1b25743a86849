"""Frozen modules: the reference that a built-in task asks for, and the fingerprints by which a run knows them all."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer import deferred
from trainer.checkpoint.weights import load_weights, read_on_all_ranks, read_weights
from trainer.config.job import Job
from trainer.config.schema import is_hub_model
from trainer.config.targets import locate
from trainer.engine.model_parts import build_model, defers_weights
from trainer.engine.parts import Parts
from trainer.engine.task import BoundTask
from trainer.errors import UserError, some
from trainer.parallel.world import World
from trainer.protocols import frozen

_SAMPLED = 256  # values of each tensor


def needs_reference(job: Job) -> bool:
    task = job.given.objects.get("task") or locate("task", job.config.task["_target_"])
    return (
        getattr(task, "built_in", False) and getattr(task, "needs_reference", False) and job.config.command != "predict"
    )


def copy_given_model(job: Job) -> nn.Module | None:
    """Copy the model of a Python call for a reference. Call this before a checkpoint is loaded into it."""
    model = job.given.objects.get("model")
    is_needed = model is not None and not hasattr(model, "peft_config") and needs_reference(job)
    return copy.deepcopy(model) if is_needed else None


def add_reference(parts: Parts, job: Job, world: World, copied: nn.Module | None) -> None:
    """Give the task the model as it was at the run's start. With adapters, it turns those off instead."""
    if not needs_reference(job):
        return
    start = job.config.weights if job.config.command == "train" else (job.saved or {}).get("weights")
    if hasattr(parts.model, "peft_config"):
        if start:
            raise UserError(
                "with adapters, the reference would be the base without what weights= has learned. "
                "Name that run's folder in model.name instead."
            )
        return
    weights = read_on_all_ranks(lambda verify: read_weights(str(start), None, verify), world) if start else None
    if copied is None:
        model: Any = parts.model
        revision = {"revision": model.hub.origin.revision} if is_hub_model(job.config.model) else {}
        pinned = replace(job, config=replace(job.config, model={**job.config.model, **revision}))
        copied = build_model(
            pinned, parts.info, None, deferring=is_hub_model(job.config.model) and defers_weights(world)
        )
    if weights:
        load_weights(copied, weights, whole=False)
    parts.task.source.reference = frozen(copied)
    parts.task = BoundTask.of(parts.task.source)  # it looks for the task's modules only once


def review_frozen(parts: Parts, checkpoint: dict[str, Any], world: World) -> dict[str, str]:
    """Return the fingerprints of the task's frozen modules, and refuse others than the checkpoint's."""
    if not (modules := parts.task.frozen) and not checkpoint.get("frozen"):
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
        self._world, self._at_start = world, self._samples()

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

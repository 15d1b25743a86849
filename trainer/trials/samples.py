"""Rebuilds a step's samples from the seed, and scores each alone."""

import math
from dataclasses import replace
from typing import Any

import torch

from trainer.assembly.for_inference import find_weights
from trainer.assembly.task import BoundTask
from trainer.config.job import Job
from trainer.device.choice import autocast
from trainer.errors import UserError
from trainer.interfaces.phases import Phases
from trainer.interfaces.split import built_in_members
from trainer.loader.base import Loaded, seed_micro_batch
from trainer.loader.sampler import MicroBatch, training_sampler
from trainer.parallel.world import World
from trainer.protocols import WholeBatch
from trainer.runtime.session import Session
from trainer.state.attributes import Attributes
from trainer.state.identity import Identity
from trainer.training.resume import Resumption
from trainer.training.setup import TrainingParts, assemble
from trainer.trials.calm import calm, without_functional_dropout


def ranked_samples(job: Job, session: Session, step: int) -> tuple[list[dict[str, Any]], str]:
    """Return the samples, the worst first, and words for how they were scored. `step` is counted from 1."""
    world = session.world
    parts, scoring = _assemble(job, session)
    micro_batches = _one_by_one(parts, step)
    # A sharded model needs all ranks in every pass, so then each rank scores all samples.
    own = micro_batches if parts.equal_passes else micro_batches[world.rank :: world.size]
    obstacle = _why_no_loss(parts)
    calm(parts.modules)
    with without_functional_dropout():
        rows = [_row_of(parts, loaded, world, obstacle is None) for loaded in parts.loaders["train"].read(own)]
    if not parts.equal_passes:
        rows = [row for part in world.all_gather_object(rows) for row in part]
    rows.sort(key=lambda row: ("problem" not in row, -(row["loss"] or 0), row["index"]))
    return rows, f"with no loss, since {obstacle}" if obstacle else scoring


def _assemble(job: Job, session: Session) -> tuple[TrainingParts, str]:
    """Build the job as training does, but with the weights that it names, and with no optimizer."""
    folder = job.folder
    if folder and job.saved is None:
        raise UserError(f"there is no run in run.dir={folder.path}. Name a folder that training wrote.")
    weights = None
    if session.world.on_first(lambda: bool(job.config.weights or (folder and folder.step_files()))):
        weights = find_weights(job, session)
    elif job.saved:  # the run has failed before its first checkpoint
        job = replace(job, config=replace(job.config, weights=job.saved.get("weights")))
    checkpoint = weights.checkpoint if weights else {}
    is_the_runs = bool(job.saved and checkpoint)
    if weights and not is_the_runs:  # the job starts from them, as a new run would
        checkpoint = {}
    resumption = Resumption(
        weights=weights if is_the_runs else None,
        checkpoint={**checkpoint, "step": 0} if checkpoint else {},
        settled=dict(checkpoint.get("settled", {})),
        precision=session.precision(job.config),
        identity=Identity({}),
        changed_keys=[],
    )
    parts = assemble(job, session, resumption)
    parts.task.built_in.set_modes(parts.model)
    Attributes(parts.model, parts.task.source, warns=False).load_state_dict(checkpoint.get("attributes") or {})
    at_step = f" (step {checkpoint['step']})" if checkpoint.get("step") else ""
    return parts, f"by their loss under {f'{weights.source}{at_step}' if weights else 'the initial weights'}"


def _one_by_one(parts: TrainingParts, step: int) -> list[MicroBatch]:
    """Each sample keeps its place in the step, and so gets the augmentation that it had."""
    config = parts.config
    split = parts.loaders["train"].split
    if split.is_stream:
        raise UserError("data.train is a stream, whose samples have no index by which a step could be rebuilt.")
    sampler = training_sampler(split, replace(config.train, micro_batch_size=1), config.seed, 1)
    last_step = config.train.total_steps(sampler.steps_per_epoch)
    if step > last_step:
        raise UserError(f"inspect.step={step} lies beyond the run, which has {last_step} steps.")
    return sampler.micro_batches(step - 1)


def _why_no_loss(parts: TrainingParts) -> str | None:
    if parts.task.built_in.on_policy:
        return "it depends on the answers that the model gave"
    if isinstance(parts.task.source, WholeBatch):
        return "a WholeBatch has none for a single sample"
    return None


def _row_of(parts: TrainingParts, loaded: Loaded, world: World, is_scored: bool) -> dict[str, Any]:
    split = parts.loaders["train"].split
    index = int(loaded.micro_batch.samples[0])
    row: dict[str, Any] = {"index": index, "loss": None, "name": split.sample_name(index)}
    row |= built_in_members(split.dataset).origin(index)
    if loaded.batch is None:
        return {**row, "problem": loaded.unreadable[0]}
    if is_scored:
        row["loss"] = _loss_of(parts, loaded, world)
    if not math.isfinite(row["loss"] or 0):
        return {**row, "loss": None, "problem": f"its loss is {row['loss']}"}
    return row


@torch.no_grad()
def _loss_of(parts: TrainingParts, loaded: Loaded, world: World) -> float | None:
    """Return the mean over what the task counts, such as tokens. That of several phases is their sum."""
    world.heartbeat.enter("forward")
    source = parts.task.source
    tasks = [BoundTask.of(phase.loss) for phase in source.phases] if isinstance(source, Phases) else [parts.task]
    total = 0.0
    for task in tasks:
        seed_micro_batch(loaded.micro_batch, world)
        batch = parts.loaders["train"].finish(world.upload(parts.arranger()(loaded.batch)))
        with world.slow_start(), autocast(parts.precision, world.device):
            outcome = task(parts.model, batch, None)
        if not outcome.weight:
            return None
        total += float(outcome.loss) / float(outcome.weight)
    return total

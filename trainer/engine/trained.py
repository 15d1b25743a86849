"""What evaluate, predict and export share: finding the trained model."""

import dataclasses
import logging
from typing import Any

from trainer.checkpoint.weights import Weights, load_weights, read_weights
from trainer.config.job import Job
from trainer.config.schema import PREPROCESSING_KEYS
from trainer.data.image.decoder import sides
from trainer.engine.parts import Parts, build_model, build_source, build_task, tokenizer_of
from trainer.engine.task import BoundTask
from trainer.errors import UserError
from trainer.protocols import DataInfo
from trainer.runtime.session import Session

log = logging.getLogger(__name__)


def find_weights(job: Job, session: Session) -> Weights | None:
    return session.world.on_first(lambda: read_run_weights(job))


def read_run_weights(job: Job) -> Weights | None:
    """None stands for the model's own pretrained weights."""
    config, folder = job.config, job.folder
    if folder and job.saved is None:
        raise UserError(f"there is no run in run.dir={folder.path}. Name a folder that training wrote.")
    name = config.weights or (folder and "best")
    if not name and not config.model.get("pretrained"):
        raise UserError(f"command={config.command} needs weights. Give run.dir, weights=FILE or model.pretrained=true.")
    weights = read_weights(str(name), folder) if name else None
    if weights and weights.info is None and folder:
        return dataclasses.replace(read_weights("last", folder), source=weights.source, state=weights.state, step=None)
    return weights


def load_trained(job: Job, weights: Weights | None, with_task: bool = True) -> Parts:
    config = job.config
    if config.train.micro_batch_size == "auto":
        config.train.micro_batch_size = weights.settled.get("micro_batch_size") if weights else None
    info = weights.info if weights else DataInfo()
    if info is None and config.data.get("root") == "???":
        raise UserError(
            f"{config.weights} does not say what its classes are. Name the data that it was trained on: data.root=..."
        )
    described = info is None
    info = info or build_source(config).describe({})
    model: Any = build_model(config, info, has_weights=weights is not None)
    if weights is None:
        steps = getattr(model, "preprocessing", {})
        shape = [len(steps["mean"]), *sides(steps["size"])] if "mean" in steps else None
        info = DataInfo(getattr(model, "classes", None), getattr(model, "class_ids", None), None, shape, steps)
    else:
        load_weights(model, weights, whole=True)
        log.info("weights: %s%s", weights.source, "" if weights.step is None else f" (step {weights.step})")
    if described or any(key in PREPROCESSING_KEYS for key in job.overrides):
        fresh = build_source(config).describe(getattr(model, "preprocessing", {}) if described else info.preprocessing)
        info.preprocessing, info.input_shape = fresh.preprocessing, fresh.input_shape
    info.tokenizer = tokenizer_of(model)
    task = build_task(config, info) if with_task else BoundTask.of(None)
    if task.saved and weights and weights.task_state:
        task.saved.load_state_dict(weights.task_state)
    return Parts(info, model.eval(), task)

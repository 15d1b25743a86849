"""What evaluate, predict and export share: finding the trained model, and a safe place for the output."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainer.cli.jobs import Job
from trainer.commands.context import Context
from trainer.commands.parts import Parts, build_model, build_source, build_task
from trainer.config import PREPROCESSING_KEYS
from trainer.errors import UserError, suggest
from trainer.protocols import DataInfo
from trainer.storage.weights import Weights, load_weights, read_weights

log = logging.getLogger(__name__)


def find_weights(job: Job, context: Context) -> Weights | None:
    """None stands for the model's own pretrained weights."""
    config, folder = job.config, job.folder
    if folder and job.saved is None:
        raise UserError(f"there is no run in run.dir={folder.path}. Name a folder that training wrote.")
    name = config.weights or (folder and "best")
    if not name and not config.model.get("pretrained"):
        raise UserError(f"command={config.command} needs weights. Give run.dir, weights=FILE or model.pretrained=true.")

    def read() -> Weights:
        weights = read_weights(str(name), folder)
        if weights.info is None and folder:
            weights.info = read_weights("last", folder).info
        return weights

    return context.world.on_first(read) if name else None


def load_trained(job: Job, weights: Weights | None) -> Parts:
    config = job.config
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
        shape = [len(steps["mean"]), steps["size"], steps["size"]] if "mean" in steps else None
        info = DataInfo(getattr(model, "classes", None), getattr(model, "class_ids", None), None, shape, steps)
    else:
        load_weights(model, weights, whole=True)
        log.info("weights: %s%s", weights.source, "" if weights.step is None else f" (step {weights.step})")
    if described or any(setting.key in PREPROCESSING_KEYS for setting in job.settings):
        fresh = build_source(config).describe(getattr(model, "preprocessing", {}) if described else info.preprocessing)
        info.preprocessing, info.input_shape = fresh.preprocessing, fresh.input_shape
    return Parts(info, model.eval(), build_task(config, info))


def check_output(job: Job, default_name: str | None, extensions: tuple[str, ...]) -> Path:
    """Refuses, before any long work, an output that cannot be written or would overwrite what matters."""
    config, folder = job.config, job.folder
    if not config.output and not default_name:
        raise UserError(f"command={config.command} needs output=FILE, ending in {', '.join(extensions)}.")
    base = folder.path if folder and job.saved else Path.cwd()
    path = Path(os.path.abspath(os.path.expanduser(config.output))) if config.output else base / str(default_name)
    if path.suffix.lower() not in extensions:
        raise UserError(f"output={path} has no known extension. {suggest(path.suffix, extensions)}")
    precious = [
        config.weights,
        config.input,
        *((folder.summary, folder.metrics, folder.failure) if folder else ()),
    ]
    if any(other and os.path.realpath(other) == os.path.realpath(path) for other in precious):
        raise UserError(f"output={path} would overwrite an input or the run's record. Name another file.")
    with writing(path):
        if path.is_dir():
            raise UserError(f"output={path} is a folder. Name a file.")
        tempfile.TemporaryFile(dir=next(parent for parent in path.parents if parent.exists())).close()
    return path


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write output={path}: {error.strerror}. Name a place that you can write to.") from None

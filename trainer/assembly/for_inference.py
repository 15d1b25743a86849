"""What evaluate, predict and export share: finding the trained model."""

import dataclasses
import functools
import logging
from typing import Any

from torch import nn

from trainer.assembly.data import build_source
from trainer.assembly.frozen import needs_reference
from trainer.assembly.memory.needs import Need
from trainer.assembly.memory.workload import frozen_companions
from trainer.assembly.model import build_model, with_base_dtype
from trainer.assembly.parts import Parts, build_task
from trainer.assembly.strategy import build_to_fit, choose
from trainer.assembly.task import BoundTask
from trainer.checkpoint.weights import Weights, read_on_all_ranks, read_weights
from trainer.config.job import Job
from trainer.config.options import is_hub_model
from trainer.config.schema import PREPROCESSING_KEYS, Config
from trainer.errors import UserError
from trainer.interfaces.data_info import image_shape
from trainer.interfaces.model import give_tokenizer, info_of
from trainer.interfaces.source import source_traits
from trainer.parallel.world import World
from trainer.protocols import DataInfo
from trainer.runtime.session import Session
from trainer.state.attributes import Attributes
from trainer.storage.torch_files import SHARDED_FORMAT

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Trained(Parts):
    """The parts of a job that does not train."""

    config: Config  # the job's, with the sizes that the run had found
    checkpoint: dict[str, Any]  # all that was saved with the weights


def find_weights(job: Job, session: Session) -> Weights | None:
    return read_on_all_ranks(functools.partial(read_run_weights, job), session.world, job.folder)


def read_run_weights(job: Job, verify: bool = True) -> Weights | None:
    """Read the weights that the job names. Return None if it uses the model's own pretrained weights."""
    config = job.config
    folder = job.folder
    if folder and job.saved is None:
        raise UserError(f"there is no run in run.dir={folder.path}. Name a folder that training wrote.")
    name = config.weights or (folder and "best")
    if not name and not config.model.get("pretrained"):
        raise UserError(f"command={config.command} needs weights. Give run.dir, weights=FILE or model.pretrained=true.")
    weights = read_weights(str(name), folder, verify) if name else None
    if weights and weights.info is None and folder:
        last = read_weights("last", folder, verify)
        return Weights(
            weights.source, weights.files + last.files, weights.state, last.info, {**last.checkpoint, "step": None}
        )
    return weights


def load_trained(job: Job, weights: Weights | None, with_task: bool = True, world: World | None = None) -> Trained:
    """With a `world`, the model is sharded over it if need be. An export's weights may stay in their files."""
    saved = weights.checkpoint if weights else {}
    config = job.config.for_inference(saved.get("settled", {}))
    info = weights.info if weights else DataInfo()
    if not weights and source_traits(config.data).gives_chats:
        info = build_source(job).describe({})
    if info is None and config.data.get("root") == "???":
        raise UserError(
            f"{config.weights} does not say what its classes are. Name the data that it was trained on: data.root=..."
        )
    is_described_anew = info is None  # a plain file of weights says nothing of its data
    info = info or build_source(job).describe({})
    model, need = _build_model(job, info, weights, with_task, world)
    of_model = info_of(model)
    if weights is None:
        steps = info.preprocessing if of_model.preprocessing is None else of_model.preprocessing
        shape = image_shape(steps) if "mean" in steps else None
        info = DataInfo(classes=of_model.classes, class_ids=of_model.class_ids, input_shape=shape, preprocessing=steps)
    else:
        log.info("weights: %s%s", weights.source, f" (step {saved['step']})" if saved.get("step") else "")
    if is_described_anew or any(key in PREPROCESSING_KEYS for key in job.overrides):
        preferred = (of_model.preprocessing or {}) if is_described_anew else info.preprocessing
        fresh = build_source(job).describe(preferred)
        info.preprocessing = fresh.preprocessing
        info.input_shape = fresh.input_shape
    give_tokenizer(info, model)
    task = build_task(job, info) if with_task else BoundTask.of(None)
    task.load(saved)
    Attributes(model, task.source, warns=False).load_state_dict(saved.get("attributes") or {})
    parts = Trained(info, model.eval(), task, config, saved)
    if need:
        parts.shard_ranks = need.shard_ranks
        parts.gathers_once = need.gathers_once
    return parts


def _build_model(
    job: Job, info: DataInfo, weights: Weights | None, with_task: bool, world: World | None
) -> tuple[nn.Module, Need | None]:
    """Return the model, and with a `world` how it is to be sharded."""
    if world:
        model, workload = build_to_fit(job, info, weights, True, "fp32", world)
        workload.frozen = frozen_companions(workload.model, with_task and needs_reference(job), [])
        return model, choose(job, workload, world)
    is_sharded = weights is not None and weights.checkpoint.get("format") == SHARDED_FORMAT
    is_large = is_sharded or bool(job.config.model.get("quantize"))
    deferring = is_large and job.config.command == "export" and is_hub_model(job.config.model)
    return build_model(with_base_dtype(job, weights, "fp32"), info, weights, deferring=deferring), None

"""The model of a config. Every command builds it here."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch
from torch import nn

from trainer.assembly.data import target_kind
from trainer.checkpoint.weights import Weights, load_weights
from trainer.compat.transformers import kernel_fetchers, set_fetching
from trainer.config.job import Job
from trainer.config.options import is_built_in, is_hub_model
from trainer.config.schema import UNSTATED
from trainer.config.targets import build
from trainer.deferred import Ranks
from trainer.errors import UserError
from trainer.interfaces.model import HubModel, ModelInfo, ModelRequest, SavedAdapters, attach_info
from trainer.loader.seeds import derive, seed_host
from trainer.parallel.world import World
from trainer.protocols import DataInfo

log = logging.getLogger(__name__)


def with_base_dtype(job: Job, weights: Weights | None, precision: str) -> Job:
    """Settle model.dtype=auto. Adapters that are loaded again get the base that they were trained on."""
    model = job.config.model
    saved = weights.checkpoint if weights else {}
    if not (is_hub_model(model) and model.get("lora_rank") and model.get("dtype") == "auto"):
        return job
    dtype = "bfloat16" if precision == "bf16" else "float32"
    if "base" in saved:
        dtype = saved["base"].get("dtype") or saved["config"]["model"]["dtype"]
    return replace(job, config=replace(job.config, model={**model, "dtype": dtype}))


def defers_weights(world: World) -> bool:
    """Whether a hub model's weights go from their file straight to their place, with no whole copy on the way."""
    return world.on_gpu or world.size > 1


def build_model(
    job: Job,
    info: DataInfo,
    weights: Weights | None,
    whole: bool = True,
    *,
    deferring: bool = False,
    ranks: Ranks | None = None,
    is_reopened: bool = False,
) -> nn.Module:
    """Build the model and load the weights. With `whole` they must all fit, so no pretrained ones are fetched.

    With `deferring`, the matrices of a hub model are placeholders that know where their values are. `ranks` all make
    this call, and share its work. With `is_reopened`, published weights get the run's own config and tokenizer.
    """
    request = ModelRequest("deferred" if deferring else "whole", is_reopened, ranks=ranks)
    model = _construct(job, info, request, weights, fetch_weights=not (weights and whole))
    if weights:
        load_weights(model, weights, whole, job.config.train.fresh)
    return model


def build_outline(
    job: Job, info: DataInfo, is_known: bool, with_tokenizer: bool = False, weights: Weights | None = None
) -> nn.Module:
    """Build a model that has only shapes, without a word. `is_known` says that the run's folder has its config.

    It gets the adapters that `weights` have.
    """
    logger = logging.getLogger("trainer")
    request = ModelRequest("tokenizer" if with_tokenizer else "outline")
    with ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        if is_hub_model(job.config.model):
            return _construct(job, info, request, weights, fetch_weights=not is_known)
        with suppress(RuntimeError, NotImplementedError), torch.device("meta"):
            return _construct(job, info, request, weights=None, fetch_weights=False)
        return _construct(job, info, request, weights=None, fetch_weights=False)  # its constructor looks at values


def _construct(
    job: Job, info: DataInfo, request: ModelRequest, weights: Weights | None, *, fetch_weights: bool
) -> nn.Module:
    config = job.config
    seed_host(derive(config.seed, "model"))
    node = dict(config.model)
    if is_hub_model(config.model):
        base = weights.checkpoint.get("base") if weights else None
        node["request"] = replace(
            request,
            chat_template=info.preprocessing.get("chat_template"),
            trains=config.command not in ("evaluate", "predict", "export"),
            has_images=bool(info.preprocessing.get("images")),
            predicts=config.command == "predict",
            has_built_in_data=is_built_in(config.data),
            languages=(config.data.get("source_language"), config.data.get("target_language")),
            fresh=config.train.fresh,
            adapters=SavedAdapters.of(weights.state, base) if weights and base else None,
        )
    model = build(
        "model",
        node,
        job.given,
        num_classes=info.classes and len(info.classes),
        class_names=info.classes,
        target_kind=target_kind(config, UNSTATED),
        input_shape=info.input_shape,
        vocabulary_size=info.vocabulary and len(info.vocabulary),
        fetch_weights=fetch_weights,
        run_dir=config.run.dir,
    )
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_={config.model['_target_']} gave a {type(model).__name__}, not an nn.Module.")
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise UserError("the model holds an nn.DataParallel. Give the bare module: torchrun spreads it over the GPUs.")
    _migrate_pickled_info(model)
    fetchers = [] if is_hub_model(config.model) else kernel_fetchers(model)
    if fetchers:
        set_fetching(fetchers, False)
        log.info("transformers downloads no kernels in this job. To let it, give from_pretrained a kernel_config.")
    return model


def _migrate_pickled_info(model: nn.Module) -> None:
    """A model.pickle of an earlier release has the parts of a hub model's info as attributes."""
    attributes = vars(model)
    if isinstance(attributes.get("hub"), HubModel):
        attach_info(model, ModelInfo(hub=attributes.pop("hub"), base_weights=attributes.pop("base_weights", None)))

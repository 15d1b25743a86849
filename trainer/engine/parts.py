"""The data source, model and task of a config, built to fit each other."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from trainer import compat
from trainer.checkpoint.weights import Weights, load_weights
from trainer.config.job import Job
from trainer.config.schema import (
    DATA_OF_KINDS,
    RULES,
    SPLITS,
    TARGET_KINDS,
    UNSTATED,
    Config,
    is_built_in,
    is_hub_model,
    named_sets,
)
from trainer.config.targets import build, locate
from trainer.data.custom import Datasets
from trainer.data.sets import Sets
from trainer.deferred import Ranks
from trainer.engine.task import BoundTask
from trainer.errors import UserError, headline
from trainer.given import TARGET
from trainer.loader.seeds import derive, seed_host
from trainer.loader.split import OpenSplit, has_single_samples, unchanged
from trainer.optim.groups import named_parameters
from trainer.parallel.sharding import Sharding
from trainer.parallel.world import World
from trainer.protocols import DataInfo, DataSource
from trainer.tasks.phases import as_task

log = logging.getLogger(__name__)


@dataclass
class Parts:
    info: DataInfo
    model: nn.Module
    task: BoundTask
    # How many ranks share one copy of the model. It is sharded when it is placed on its device.
    shard_ranks: int = field(default=1, kw_only=True)
    sharding: Sharding | None = field(default=None, kw_only=True)

    def parameters(self) -> dict[str, nn.Parameter]:
        fixed = {parameter for module in self.task.frozen.values() for parameter in module.parameters()}
        return {name: p for name, p in named_parameters(self.model, self.task.trainable).items() if p not in fixed}

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.parameters().items() if value.requires_grad}

    def held(self) -> dict[str, nn.Parameter]:
        """Return the parameters that a plain task refers to and has not frozen. They are saved, and never trained."""
        own = set(self.parameters().values())
        return {name: p for name, p in self.task.module.named_parameters() if p.requires_grad and p not in own}

    @property
    def modules(self) -> nn.Module:
        """The model, and the task if it has parameters or buffers."""
        return nn.ModuleList([self.model, *([self.task.module] if self.task.saved else [])])

    def arranger(self) -> Callable[[Any], Any]:
        """Return what turns a batch on the host into the form that the task wants. A subclass gets it as it is."""
        arrange = None if self.task.is_users else self.task.built_in_member("arrange")
        return functools.partial(arrange, model=self.model) if arrange else unchanged

    @property
    def calls_collectives(self) -> bool:
        """Whether the task or a module says that it does."""
        return any(getattr(member, "equal_passes", False) for member in (self.task.source, *self.model.modules()))

    @property
    def equal_passes(self) -> bool:
        return self.shard_ranks > 1 or self.calls_collectives


def target_kind(config: Config, if_unstated: str = "class") -> str:
    """Return the kind of a table's target column, which also decides the head of a Hugging Face model."""
    named = config.data.get("target_kind") if is_built_in(config.data) else None
    task = locate("task", config.task["_target_"])
    if kind := named or (
        task.target_kind if getattr(task, "target_kind", None) in (*TARGET_KINDS, *DATA_OF_KINDS) else None
    ):
        return kind
    if config.run.rules == 1 or getattr(task, "built_in", False) or not is_hub_model(config.model):
        return "class"
    is_text_alone = config.choices.get("data") == "table" and not (config.data.get("target") or config.data.get("root"))
    if own := {**{data: kind for kind, data in DATA_OF_KINDS.items()}, "chats": "text"}.get(
        config.choices.get("data", "")
    ):
        return own
    return "text" if config.choices.get("experiment") == "causal_lm" or is_text_alone else if_unstated


def tokenizer_of(model: nn.Module) -> Any:
    tokenizer = getattr(model, "tokenizer", None)
    return tokenizer if hasattr(tokenizer, "pad_token_type_id") else None


def _with_rules(group: str, config: Config) -> dict[str, Any]:
    """Return the group's settings. A built-in part that has changed its ways is told the rules of a stored run."""
    node = getattr(config, group)
    is_ours = config.run.rules != RULES and str(node["_target_"]).startswith("trainer.")
    takes_rules = is_ours and "rules" in inspect.signature(locate(group, node["_target_"])).parameters
    return {**node, "rules": config.run.rules} if takes_rules else node


def build_source(job: Job, with_splits: bool = True) -> DataSource:
    config = job.config
    seed_host(derive(config.seed, "data"))  # a dataset that draws its content draws the same on every rank
    is_ours = str(config.data["_target_"]).startswith("trainer.data.")
    node = {key: value for key, value in _with_rules("data", config).items() if key != "workers"}
    node |= {} if with_splits else dict.fromkeys(SPLITS)
    mix, make = node.pop("mix", None) if is_ours else None, functools.partial(_one_source, job)
    if mix is not None and with_splits and not named_sets(node, "train"):
        raise UserError("data.mix needs several training sets, as in 'data.train={web:a.jsonl,code:b.jsonl}'.")
    return Sets(node, mix, make) if any(named_sets(node, split) for split in SPLITS) else make(node)


def split_names(source: DataSource) -> Sequence[str]:
    return source.split_names if isinstance(source, Sets) else SPLITS


def names_of(kind: str, names: Iterable[str]) -> list[str]:
    """Return `val` or `test` if it is among the names, or the names of its sets, such as val/news."""
    return [name for name in names if name.partition("/")[0] == kind]


def _one_source(job: Job, node: dict[str, Any]) -> DataSource:
    config = job.config
    batch_size = config.for_inference({}).train.batch_size
    source = build("data", node, job.given, batch_size=batch_size, target_kind=target_kind(config))
    if not (hasattr(source, "describe") and hasattr(source, "open")):
        raise UserError(
            f"data._target_={node['_target_']} is not a data source. "
            f"For a Dataset, write data=custom data.train._target_={node['_target_']}."
        )
    return source


def source_says(config: Config, name: str) -> bool:
    """Whether the data source is a built-in one that has this member."""
    return is_built_in(config.data) and hasattr(locate("data", config.data["_target_"]), name)


def call_optional(source: DataSource, method: str, *arguments: Any) -> Any:
    """Call one of a data source's optional methods. Return None if it has none of that name."""
    return getattr(source, method)(*arguments) if hasattr(source, method) else None


def open_split(source: DataSource, name: str, info: DataInfo) -> OpenSplit | None:
    split = source.open(name, info)
    if split is None:
        return None
    if isinstance(split, IterableDataset):
        return OpenSplit.of(split)
    kind = type(split).__name__
    try:
        indexed = has_single_samples(split) or hasattr(split, "__getitems__")
        size = len(split) if indexed else None
    except (TypeError, NotImplementedError):
        size = None
    if size is None:
        raise UserError(
            f"data.{name} ({kind}) has no length or cannot be indexed. Give it __len__ and __getitem__, or make it "
            "an IterableDataset."
        )
    if size == 0:
        raise UserError(f"data.{name} ({kind}) is empty. Check its path and arguments.")
    return OpenSplit.of(split)


def open_given(job: Job, dataset: Any, collate: Any, info: DataInfo) -> OpenSplit:
    """Open a dataset of the caller's. Without a `collate`, its samples are collated as the run's were."""
    if collate is None and source_says(job.config, "takes_datasets"):
        source: Any = build_source(job, with_splits=False)
        source.val = dataset
        return OpenSplit.of(source.open("val", info))
    node = job.config.data.get("collate")
    if collate is None and isinstance(node, dict) and node.get("_target_"):
        collate = RunsCollate(build("data.collate", node, job.given, run_dir=job.config.run.dir))
    split = open_split(Datasets(None, dataset, collate=collate), "val", info)
    assert split
    return split


@dataclass
class RunsCollate:
    collate: Any

    def __call__(self, samples: list[Any]) -> Any:
        try:
            return self.collate(samples)
        except Exception as error:
            raise UserError(
                f"the run's collate function cannot take these samples ({headline(error)}). Give them the form of the "
                "training samples, or pass collate=."
            ) from None


def with_base_dtype(job: Job, weights: Weights | None, precision: str) -> Job:
    """Settle model.dtype=auto. Adapters that are loaded again get the base that they were trained on."""
    model, saved = job.config.model, weights.checkpoint if weights else {}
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
    deferring: bool = False,
    ranks: Ranks | None = None,
) -> nn.Module:
    """Build the model and load the weights. With `whole` they must all fit, so no pretrained ones are fetched.

    With `deferring`, the matrices of a hub model are placeholders that know where their values are. `ranks` all make
    this call, and share its work.
    """
    model = _construct(job, info, not (weights and whole), "deferred" if deferring else None, ranks)
    if weights:
        load_weights(model, weights, whole)
    return model


def build_outline(job: Job, info: DataInfo, is_known: bool, with_tokenizer: bool = False) -> nn.Module:
    """Build a model that has only shapes, without a word. `is_known` says that the run's folder has its config."""
    logger = logging.getLogger("trainer")
    with ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        if is_hub_model(job.config.model):
            return _construct(job, info, not is_known, "tokenizer" if with_tokenizer else "outline")
        with suppress(RuntimeError, NotImplementedError), torch.device("meta"):
            return _construct(job, info, False, None)
        return _construct(job, info, False, None)  # its constructor looks at values


def _construct(
    job: Job, info: DataInfo, fetch_weights: bool, loading: str | None, ranks: Ranks | None = None
) -> nn.Module:
    config = job.config
    seed_host(derive(config.seed, "model"))
    node = {**_with_rules("model", config), **({"loading": loading} if loading else {})}
    if ranks:
        node["ranks"] = ranks
    if is_hub_model(config.model) and "chat_template" in info.preprocessing:
        node["chat_template"] = info.preprocessing["chat_template"]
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
    if not is_hub_model(config.model) and (fetchers := compat.kernel_fetchers(model)):
        compat.set_fetching(fetchers, False)
        log.info("transformers downloads no kernels in this job. To let it, give from_pretrained a kernel_config.")
    return model


def build_task(job: Job, info: DataInfo) -> BoundTask:
    task = build("task", _with_rules("task", job.config), job.given, info=info, run_dir=job.config.run.dir)
    if not callable(task := as_task(task)):
        raise UserError(f"task._target_={job.config.task['_target_']} cannot be called as task(model, batch, state).")
    return BoundTask.of(task)


def build_named(job: Job, section: str) -> dict[str, Any]:
    """Build the hooks or the metrics."""
    built = {}
    for name, node in getattr(job.config, section).items():
        if node["_target_"] == TARGET and node["name"] not in job.given.objects:
            log.warning("%s was given to an earlier Python call and not to this one, so it is left out", node["name"])
        else:
            built[name] = build(f"{section}.{name}", node, job.given)
    return built

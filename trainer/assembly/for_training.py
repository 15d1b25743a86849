"""The data, the model and the task of a training run, checked against each other and against its checkpoint."""

import logging
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.data import Subset

from trainer.assembly.companions import Records, add_companions
from trainer.assembly.data import build_source, names_of
from trainer.assembly.frozen import add_reference, copy_given_model, needs_reference
from trainer.assembly.memory.workload import Workload, frozen_companions, longest_sample
from trainer.assembly.modes import enter_training_mode
from trainer.assembly.parts import Parts, build_task, open_splits
from trainer.assembly.same_data import review_classes, review_size
from trainer.assembly.strategy import build_to_fit, choose
from trainer.checkpoint.weights import RUN_WEIGHTS, Weights, read_on_all_ranks, read_weights
from trainer.config.job import Job
from trainer.config.options import is_hub_model
from trainer.config.schema import Config
from trainer.errors import UserError, some
from trainer.interfaces.model import give_tokenizer, info_of
from trainer.loader.order import OwnOrder
from trainer.loader.sampler import batch_size_for
from trainer.loader.split import OpenSplit
from trainer.optim.default_rate import suited_rates
from trainer.parallel.world import World
from trainer.protocols import DataInfo
from trainer.state.progress import direction
from trainer.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass
class Opened:
    """The parts of a training run while they are still on the host."""

    parts: Parts
    splits: dict[str, OpenSplit]  # by name, such as train or val/news
    data_record: Any  # what the source has held out, for the checkpoints
    workload: Workload  # all that the job's memory depends on
    companions: Records


def open_parts(job: Job, resumed: Weights | None, precision: str, world: World) -> Opened:
    config = job.config
    checkpoint = resumed.checkpoint if resumed else {}
    weights = resumed or _starting_weights(config, world)
    _check_monitor(config, checkpoint)

    # The model depends on the data's classes, and the data on the model's tokenizer and preprocessing.
    source = build_source(job)
    # What the starting weights were trained on must stay out of validation.
    record = weights.checkpoint.get("data") if weights else world.on_first(lambda: _record_of_earlier_stage(config))
    if record:
        source.recall(record, "continue" if resumed else "start")
    known = weights.info if weights and weights.info else DataInfo()
    info = source.describe(known.preprocessing)
    if checkpoint:
        review_classes(info, checkpoint)
    copied = copy_given_model(job)
    model, workload = build_to_fit(job, info, weights, resumed is not None, precision, world)
    of_model = info_of(model)
    if of_model.preprocessing and not known.preprocessing:
        info = source.describe(of_model.preprocessing)
    if weights and known.vocabulary and known.vocabulary != info.vocabulary:
        raise UserError(
            f"{weights.source} was trained with another vocabulary, so its embeddings would mean other words here. "
            "Use the vocabulary that it had, or leave weights= out."
        )
    give_tokenizer(info, model)
    splits = open_splits(source, source.split_names, info)
    _check_splits(config, splits)
    if checkpoint:
        review_size(len(splits["train"]), checkpoint)
    _enter_training_mode(model)
    _check_same_everywhere(world, splits, config.seed)

    parts = Parts(info, model, build_task(job, info))
    _refuse_unused_training_step(job, parts)
    if parts.task.built_in.needs.validation and len(splits) == 1:
        raise UserError("task.rewards scores validations, and this run has none. Give data.val or data.val_fraction.")
    if job.config.choices.get("lr") == "default":
        _suit_default_rate(job, parts)
    companions = add_companions(parts, job, checkpoint, precision, world)
    _describe_passes(workload, job, parts, splits["train"], checkpoint)
    need = choose(job, workload, world)
    parts.shard_ranks = need.shard_ranks
    parts.gathers_once = need.gathers_once
    add_reference(parts, job, world, copied)
    return Opened(parts, splits, source.remember(), workload, companions)


def _starting_weights(config: Config, world: World) -> Weights | None:
    if not config.weights:
        return None
    if config.weights in RUN_WEIGHTS:
        raise UserError(f"weights={config.weights} names no file. To start from a run, name its checkpoints/best.pt.")
    return read_on_all_ranks(lambda verify: read_weights(str(config.weights), None, verify), world)


def _record_of_earlier_stage(config: Config) -> dict[str, Any] | None:
    """If model.name is a run, return its record of what it has held out."""
    folder = RunFolder(str(config.model.get("name")))
    if not (is_hub_model(config.model) and folder.holds_run()):
        return None
    return read_weights("last", folder, verify=False).checkpoint.get("data")


def _check_monitor(config: Config, checkpoint: dict[str, Any]) -> None:
    """Report a missing train.monitor_mode now, and not after an epoch."""
    name = config.train.monitor
    if name.rpartition("/")[2] == "reward" and "rewards" in config.task and not config.task["rewards"]:
        raise UserError(f"train.monitor={name} needs task.rewards. Name one, as in 'task.rewards=[exact_match]'.")
    if name != "auto":
        so_far = checkpoint["progress"]["monitored"] if checkpoint else None
        direction(config, name if "/" in name else f"val/{name}", so_far)


def _describe_passes(workload: Workload, job: Job, parts: Parts, train: OpenSplit, checkpoint: dict[str, Any]) -> None:
    """Add to the workload what only the data and the task can tell."""
    config = job.config
    settled = {"batch_size": batch_size_for(len(train)), **checkpoint.get("settled", {})}
    settled.pop("micro_batch_tokens", None)  # it is kept only if it still fits, which is found out later
    workload.config = config.with_settled(settled)
    workload.frozen = frozen_companions(workload.model, needs_reference(job), parts.task.frozen.values())
    workload.longest = longest_sample(config, parts.model, train)
    workload.input_shape = parts.info.input_shape
    workload.has_lengths = train.sample_lengths is not None
    tokens = config.train.micro_batch_tokens
    if type(tokens) is int and not workload.longest:
        raise UserError(
            f"train.micro_batch_tokens={tokens} has no effect, since these samples have no lengths in tokens. "
            "Set train.micro_batch_size instead."
        )


def _refuse_unused_training_step(job: Job, parts: Parts) -> None:
    is_task_chosen = "task" in job.overrides or parts.task.is_users
    if callable(getattr(parts.model, "training_step", None)) and not is_task_chosen:
        raise UserError(
            "the model has a training_step, which the trainer would not call. Give its loss as a task, as in "
            "task=lambda model, batch, state: Outcome.of_mean(model.training_step(batch, 0), len(batch[0])), "
            f"or name task={job.config.choices.get('task')} to train with that."
        )


def _suit_default_rate(job: Job, parts: Parts) -> None:
    if rate := parts.task.built_in.needs.learning_rate:
        job.set_rates({"lr": rate})
    rates, kind = suited_rates(parts.model, job.config)
    if rates:
        job.set_rates(rates)
        chosen = " ".join(f"optimizer.{key}={value}" for key, value in rates.items())
        log.info("no rate was given, so this run takes the default for %s: %s", kind, chosen)


def _enter_training_mode(model: nn.Module) -> None:
    arrived_in_eval_mode = not any(module.training for module in model.modules())
    kept = enter_training_mode(model)
    names = [
        name for name, module in model.named_modules() if module in kept and any(map(_has_modes, module.modules()))
    ]
    if arrived_in_eval_mode and names:
        log.info("%s is frozen and in eval mode, and stays so. To change that, call train() on it.", some(names, 3))


def _has_modes(module: nn.Module) -> bool:
    return "Drop" in type(module).__name__ or getattr(module, "track_running_stats", False)


def _check_splits(config: Config, splits: dict[str, OpenSplit]) -> None:
    if "train" not in splits:
        raise UserError("the data has no training split. Check data.root or data.train.")
    if not names_of("val", splits) and (config.train.patience or config.schedule.name == "plateau"):
        raise UserError("train.patience and schedule=plateau need a validation split. Add one, or do without them.")


def _check_same_everywhere(world: World, splits: dict[str, OpenSplit], seed: int) -> None:
    def differs(value: object) -> bool:
        return len(set(world.all_gather_object(value))) > 1

    order = splits["train"].order(seed)
    if isinstance(order, OwnOrder) and differs(hash(tuple(order.table.tolist()))):
        raise UserError("the dataset's epoch_order differs between the ranks. Let it depend on the epoch alone.")
    subsets = [split.dataset for split in splits.values() if isinstance(split.dataset, Subset)]
    if differs(tuple(hash(tuple(map(int, subset.indices[:1000]))) for subset in subsets)):
        raise UserError("the ranks have drawn different subsets of the data. Seed the split, or use data.val_fraction.")
    sizes = world.all_gather_object({name: len(split) for name, split in splits.items()})
    if odd := [rank for rank, size in enumerate(sizes) if size != sizes[0]]:
        raise UserError(
            f"rank {odd[0]} sees {sizes[odd[0]]} samples and rank 0 sees {sizes[0]}. "
            "Give every rank the whole data: the trainer deals it out."
        )

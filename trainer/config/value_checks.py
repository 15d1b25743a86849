"""Checks that refuse values of the right type that make no sense."""

import math
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.config.options import is_built_in
from trainer.config.schema import COMMANDS, SPLITS, Config, RunConfig, require, require_local
from trainer.errors import UserError, suggest

_CHOICES = {
    "command": COMMANDS,
    "train.precision": ("fp32", "bf16", "fp16", "auto"),
    "train.compile_mode": ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    "train.monitor_mode": ("auto", "min", "max"),
    "optimizer.name": ("sgd", "adamw", "custom"),
    "schedule.per": ("step", "epoch"),
    "log.to": ("mlflow", "wandb"),
    "schedule.name": ("constant", "step", "piecewise", "cosine", "linear", "onecycle", "plateau", "custom"),
    "loader.start_method": ("fork", "forkserver", "spawn"),
    "loader.stream_split": ("auto", "none", "ranks", "workers", "both"),
    "export.adapters": ("merged", "alone"),
    "export.dtype": ("float32", "bfloat16", "float16"),
    "distributed.strategy": ("auto", "ddp", "fsdp", "hsdp"),
    "distributed.compress": ("none", "bf16", "fp16"),
    "evaluate.split": ("auto", *SPLITS),
}
# Every other number of the schema may be 0, and none may be negative.
_POSITIVE = {
    *("train.batch_size", "train.micro_batch_size", "train.eval_batch_size", "train.epochs"),
    *("train.max_steps", "train.max_minutes", "train.steps_per_epoch", "train.loss_multiplier"),
    *("train.clip_norm", "train.patience", "train.max_skipped_steps", "optimizer.eps"),
    *("schedule.gamma", "schedule.every_epochs", "schedule.from_epochs", "checkpoint.keep"),
    *("loader.prefetch", "distributed.bucket_mb", "log.every_steps", "log.profile_steps"),
    *("verify.steps", "inspect.step", "find_lr.steps", "find_lr.lowest", "find_lr.highest"),
    *("distributed.shard_ranks", "estimate.ranks", "estimate.gpu_gb"),
    *("predict.top_k", "predict.tokens", "train.steps", "train.validate_every_steps", "optimizer.layer_decay"),
}
_BELOW = {
    "seed": 2**32,
    "train.ema_decay": 1,
    "loader.resident_share": 1,
    "optimizer.momentum": 1,
    "optimizer.betas": 1,
    "schedule.warmup_fraction": 1,
}


def _check_unfreezing(config: Config) -> None:
    for rule in config.optimizer.unfreeze:
        times = [time for time in (rule.after_epochs, rule.after_steps) if time is not None]
        wanted = "given either after_epochs or after_steps, of at least 1"
        require(len(times) == 1 and times[0] >= 1, "optimizer.unfreeze", rule.match, wanted)


def check(config: Config) -> None:
    _check_unfreezing(config)
    for key, value in _leaves(config, ""):
        if key in _CHOICES and value not in _CHOICES[key]:
            raise UserError(f"{key}={value} is not known. {suggest(value, _CHOICES[key])}")
        if isinstance(value, int | float) and key != "devices":
            require(math.isfinite(value), key, value, "a finite number")
            require(value > 0 or key not in _POSITIVE, key, value, "greater than 0")
            require(value >= 0, key, value, "0 or more")
            require(value < _BELOW.get(key, math.inf), key, value, f"less than {_BELOW.get(key)}")
    for key, value, least, may_be_null in (
        ("data.workers", config.data.get("workers", 0), 0, False),
        ("train.batch_size", config.train.batch_size, 1, False),
        ("train.micro_batch_size", config.train.micro_batch_size, 1, True),
        ("train.micro_batch_tokens", config.train.micro_batch_tokens, 1, True),
    ):
        usable = value == "auto" or (value is None and may_be_null) or (type(value) is int and value >= least)
        words = "null, auto" if may_be_null else "auto"
        require(usable, key, value, f"{words}, or a whole number of at least {least}")
    decode = config.data.get("decode", "auto") if is_built_in(config.data) else "auto"
    require(decode in ("auto", "cpu", "gpu"), "data.decode", decode, "auto, cpu or gpu")
    for key in ("train.graph", "train.activation_checkpointing", "distributed.sync_batchnorm"):
        switch = operator.attrgetter(key)(config)
        require(switch == "auto" or type(switch) is bool, key, switch, "auto, true or false")
    require_local("output", config.output)
    check_mirror(config.run)
    _check_devices(config.devices)
    _check_combinations(config)


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if hasattr(value, "__dataclass_fields__"):
        for name, child in vars(value).items():
            yield from _leaves(child, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list) and key != "devices":
        for item in value:
            yield from _leaves(item, key)
    else:
        yield key, value


def check_mirror(run: RunConfig) -> None:
    if not run.mirror:
        return
    protocol, _, path = run.mirror.rpartition("://")
    require(bool(protocol), "run.mirror", run.mirror, "a URL, such as s3://BUCKET/NAME or file:///FOLDER")
    outlives_the_job = protocol not in ("memory", "http", "https")
    require(outlives_the_job, "run.mirror", run.mirror, "storage that can be written to, such as s3://BUCKET/NAME")
    if run.dir and protocol == "file":
        mirror, folder = Path(path).resolve(), Path(run.dir).resolve()
        are_apart = not (mirror.is_relative_to(folder) or folder.is_relative_to(mirror))
        require(are_apart, "run.mirror", run.mirror, "apart from run.dir")


def _check_devices(devices: Any) -> None:
    if devices in ("auto", "cpu"):
        return
    indices = isinstance(devices, list) and all(type(index) is int and index >= 0 for index in devices)
    require(indices and bool(devices), "devices", devices, "auto, cpu or a list of GPU indices such as [2,3]")
    if len(set(devices)) < len(devices):
        raise UserError(
            f"devices={devices} names a GPU twice. Name it once; distributed.share_gpus=true lets ranks share it."
        )


def _check_combinations(config: Config) -> None:
    optimizer = config.optimizer
    schedule = config.schedule
    profiled = config.log.profile_steps
    require(len(optimizer.betas) == 2, "optimizer.betas", optimizer.betas, "two numbers")
    has_momentum = optimizer.momentum > 0
    require(has_momentum or not optimizer.nesterov, "optimizer.nesterov", "true", "false with no momentum")
    paired = len(schedule.factors) == len(schedule.from_epochs)
    require(paired, "schedule.factors", schedule.factors, "one factor for each of schedule.from_epochs")
    rising = schedule.from_epochs == sorted(set(schedule.from_epochs))
    require(rising, "schedule.from_epochs", schedule.from_epochs, "in rising order")
    in_order = len(profiled) <= 2 and profiled == sorted(profiled)
    require(in_order, "log.profile_steps", profiled, "[step] or [first,last]")
    if optimizer.name == "custom" and config.distributed.zero:
        raise UserError("distributed.zero shards only optimizer=sgd and adamw. Turn it off, or choose one of those.")
    if config.train.invariant:
        distributed = config.distributed
        if distributed.sync_batchnorm is True or distributed.compress != "none":
            key = "sync_batchnorm" if distributed.sync_batchnorm is True else "compress"
            raise UserError(
                f"distributed.{key} makes results depend on the number of ranks. Turn off either it or train.invariant."
            )

"""The typed schema of the config, and the checks on its values. docs/configuration.md describes each key."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from trainer.errors import UserError, suggest

COMMANDS = ("train", "evaluate", "predict", "export", "doctor")
GROUPS = ("model", "data", "task", "optimizer", "schedule")
PREPROCESSING_KEYS = ("data.size", "data.resize", "data.interpolation", "data.mean", "data.std", "data.range")
SPLITS = ("train", "val", "test")
TARGET_KINDS = ("class", "labels", "number", "text")


@dataclass
class RunConfig:
    dir: str | None = None  # None: a new folder under runs/


@dataclass
class TrainConfig:
    batch_size: int = 64  # samples per optimizer step, over all ranks
    micro_batch_size: Any = None  # most samples per forward pass; auto: as many as fit
    even_shares: bool = True  # cut the batch finer where that spares ranks from waiting
    eval_batch_size: int | None = None  # samples per forward pass in evaluation
    epochs: int = 10
    steps: int | None = None  # the length that the schedule spans, in place of epochs
    validate_every_steps: int | None = None  # besides each epoch's end; patience then counts these
    max_steps: int | None = None  # stops early and leaves the schedule as it is
    max_minutes: float | None = None  # wall-clock budget of one launch
    steps_per_epoch: int | None = None  # None: one pass over the data
    drop_last: bool = False  # leave out an epoch's short last batch
    precision: str = "fp32"
    compile: bool = False
    compile_mode: str = "default"
    graph: Any = "auto"  # replay the step as a CUDA graph: auto, true or false
    fast_paths: bool = True  # false: no graph, no decoding or data on the GPU, no marks, no micro-batch search
    channels_last: bool = True  # for models with 2-D convolutions
    invariant: bool = False  # the same bits on any number of ranks
    deterministic: bool = False  # deterministic GPU kernels
    tf32: bool = True  # TensorFloat-32 for fp32 work on GPUs
    loss_multiplier: float = 1.0  # scales the gradient, not the logged loss
    clip_norm: float | None = None
    ema_decay: float | None = None  # keep an average of the weights
    monitor: str = "auto"  # the metric behind best.pt, plateaus and early stopping
    monitor_mode: str = "auto"
    patience: int | None = None  # stop after this many epochs with no improvement
    max_skipped_steps: int = 10  # non-finite steps in a row that end the job

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or self.epochs * steps_per_epoch

    @property
    def compiles_graphs(self) -> bool:
        return self.compile and self.compile_mode in ("reduce-overhead", "max-autotune")


@dataclass
class ParameterGroup:
    match: str = "???"  # a shell pattern over parameter names
    lr: float | None = None
    weight_decay: float | None = None


@dataclass
class OptimizerConfig:
    name: str = "sgd"
    lr: float = 0.01
    head_lr: float | None = None  # for the last layer
    layer_decay: float | None = None  # each layer's rate is this times that of the one above
    weight_decay: float = 0.0
    decay_norms_and_biases: bool = False
    decay_epochs: int | None = None  # weight decay is 0 after this many epochs
    groups: list[ParameterGroup] = field(default_factory=list)  # the first match wins
    freeze: list[str] = field(default_factory=list)  # shell patterns over parameter names
    momentum: float = 0.0
    nesterov: bool = False
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8


@dataclass
class ScheduleConfig:
    name: str = "constant"
    per: str = "step"  # when a scheduler of torch's is stepped
    warmup_steps: int = 0
    warmup_fraction: float = 0.0  # of all steps; the longer warm-up holds
    final_factor: float = 0.0  # the lowest rate, as a share of optimizer.lr
    gamma: float = 0.1  # what each drop multiplies by
    every_epochs: int = 30
    first_drop_after: int | None = None  # epochs; None: every_epochs
    from_epochs: list[int] = field(default_factory=list)  # counted from 1
    factors: list[float] = field(default_factory=list)  # one for each of from_epochs
    patience: int = 2  # epochs with no improvement that are tolerated before a drop


@dataclass
class CheckpointConfig:
    every_steps: int | None = None
    every_seconds: float | None = 600.0
    keep: int = 3  # step files, besides last.pt and best.pt


@dataclass
class WatchConfig:
    warn_after: float = 30.0  # seconds without progress until the diagnosis; 0: never
    timeout: float = 300.0  # seconds without progress until the job is ended; 0: never
    busy_timeout: float = 3600.0  # how long CPU or disk work alone counts as progress where it may
    gpu_marks: bool = True  # follow the GPU's own progress


@dataclass
class LoaderConfig:
    start_method: str = "fork"
    prefetch: int = 2  # micro-batches that each worker loads ahead
    max_unreadable: int = 100  # samples that may be skipped per epoch or evaluation
    resident_share: float = 0.1  # of a GPU's free memory that a split may take, to lie there whole
    stream_split: str = "auto"  # what an iterable dataset splits itself by


@dataclass
class DistributedConfig:
    share_gpus: bool = False  # let several ranks use one GPU
    pin_cores: bool = True
    probe_timeout: float = 60.0  # seconds for each try of the link probe; 0: no probe
    probe_fallback: bool = True  # go on with slower NCCL settings if they pass the probe
    find_unused_parameters: bool = False
    sync_batchnorm: bool = False
    bucket_mb: float = 25.0
    compress: str = "none"  # the gradients' type on the wire
    zero: bool = False  # shard the optimizer's state


@dataclass
class LogConfig:
    every_steps: int = 50
    histograms: bool = False  # of weights and gradients, at each epoch's end
    profile_steps: list[int] = field(default_factory=list)  # [first, last]
    to: list[str] = field(default_factory=list)  # trackers


@dataclass
class EvaluateConfig:
    split: str = "auto"  # auto: val and test


@dataclass
class PredictConfig:
    top_k: int = 5
    tokens: int = 50  # how far a language model continues its prompt
    temperature: float = 1.0  # 0: always the likeliest token


@dataclass
class ExportConfig:
    adapters: str = "merged"  # or alone


@dataclass
class Config:
    command: str = "train"
    seed: int = 0
    devices: Any = "auto"
    weights: str | None = None
    input: str | None = None
    output: str | None = None
    run: RunConfig = field(default_factory=RunConfig)
    model: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    watch: WatchConfig = field(default_factory=WatchConfig)
    loader: LoaderConfig = field(default_factory=LoaderConfig)
    distributed: DistributedConfig = field(default_factory=DistributedConfig)
    log: LogConfig = field(default_factory=LogConfig)
    evaluate: EvaluateConfig = field(default_factory=EvaluateConfig)
    predict: PredictConfig = field(default_factory=PredictConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    metrics: dict[str, Any] = field(default_factory=dict)  # targets, by name
    hooks: dict[str, Any] = field(default_factory=dict)
    targets: dict[str, Any] = field(default_factory=dict)  # of a custom optimizer and schedule; not a setting
    choices: dict[str, Any] = field(default_factory=dict)  # the option chosen for each group; not a setting

    def with_micro_batch_size(self, size: int | str | None) -> "Config":
        """A copy in which `size` stands for train.micro_batch_size=auto. A size that was given stays."""
        is_auto = self.train.micro_batch_size == "auto"
        return replace(self, train=replace(self.train, micro_batch_size=size)) if is_auto else self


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


def flatten(node: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat = {}
    for key, value in node.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def require(holds: bool, key: str, value: object, expected: str) -> None:
    if not holds:
        raise UserError(f"{key}={value} is not valid: it must be {expected}.")


def require_int(key: str, value: object, least: int) -> None:
    require(type(value) is int and value >= least, key, value, f"a whole number of at least {least}")


def require_fraction(key: str, value: object) -> None:
    require(isinstance(value, int | float) and 0 <= value <= 1, key, value, "a number from 0 to 1")


def is_built_in(data: dict[str, Any]) -> bool:
    return bool(re.match(r"trainer\.data\.(?!custom)", str(data.get("_target_"))))


def is_hub_model(model: dict[str, Any]) -> bool:
    return str(model.get("_target_")).startswith("trainer.models.hub.")


def is_url(value: object) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+.-]+://", str(value)))


def require_local(key: str, value: object) -> None:
    if is_url(value):
        raise UserError(f"{key}={value} is a URL, and must be a path on this machine. Mount or copy that storage.")


def check(config: Config) -> None:
    """Refuse values that have the right type and no meaning."""
    for key, value in _leaves(config, ""):
        if key in _CHOICES and value not in _CHOICES[key]:
            raise UserError(f"{key}={value} is not known. {suggest(value, _CHOICES[key])}")
        if isinstance(value, int | float) and key != "devices":
            require(math.isfinite(value), key, value, "a finite number")
            require(value > 0 or key not in _POSITIVE, key, value, "greater than 0")
            require(value >= 0, key, value, "0 or more")
            require(value < _BELOW.get(key, math.inf), key, value, f"less than {_BELOW.get(key)}")
    for key, value, least in (
        ("data.workers", config.data.get("workers", 0), 0),
        ("train.micro_batch_size", config.train.micro_batch_size, 1),
    ):
        usable = value == "auto" or (value is None and least) or (type(value) is int and value >= least)
        require(bool(usable), key, value, f"auto, or a whole number of at least {least}")
    decode = config.data.get("decode", "auto") if is_built_in(config.data) else "auto"
    require(decode in ("auto", "cpu", "gpu", "pillow"), "data.decode", decode, "auto, cpu, gpu or pillow")
    require(
        config.train.graph == "auto" or type(config.train.graph) is bool,
        "train.graph",
        config.train.graph,
        "auto, true or false",
    )
    for key in ("weights", "output"):
        require_local(key, getattr(config, key))
    if is_built_in(config.data):
        require_local("data.root", config.data.get("root"))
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
    optimizer, schedule, profiled = config.optimizer, config.schedule, config.log.profile_steps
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
        if distributed.sync_batchnorm or distributed.compress != "none":
            key = "sync_batchnorm" if distributed.sync_batchnorm else "compress"
            raise UserError(
                f"distributed.{key} makes results depend on the number of ranks. Turn off either it or train.invariant."
            )

"""The typed schema of the config. --help and docs/reference.md show the text that each key has here."""

# ruff: noqa: RUF009 (`key` returns a dataclasses.field)

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, cast

from trainer.config.options import is_option
from trainer.errors import UserError

COMMANDS = ("train", "evaluate", "predict", "export", "preview", "estimate", "doctor", "verify", "inspect", "find_lr")
GROUPS = ("model", "data", "task", "optimizer", "schedule")
PREPROCESSING_KEYS = ("data.size", "data.resize", "data.interpolation", "data.mean", "data.std", "data.range")
SPLITS = ("train", "val", "test")
# What a task wants to be given for each sample. A plain text, since runs store it.
TargetKind = Literal[
    "class", "labels", "number", "text", "preference", "ranking", "prompt", "sequence", "speech", "tags", "vector",
    "unstated",
]  # fmt: skip
PAIR_KINDS = ("preference", "ranking")  # a chosen and a rejected answer: for a language model, and for a reward model
LANGUAGE_KINDS = ("text", "preference", "prompt")  # those of a causal language model
TARGET_KINDS: tuple[TargetKind, ...] = ("class", "labels", "number", "text")  # those that any table can give
# Other kinds of target, each with the option of `data` that reads it.
DATA_OF_KINDS: dict[TargetKind, str] = {
    "preference": "chats",
    "ranking": "chats",
    "prompt": "chats",
    "sequence": "text_pairs",
    "speech": "speech",
    "tags": "tagged_words",
    "vector": "text_tuples",
}
UNSTATED: TargetKind = "unstated"  # that of a user's own task, unless the data says otherwise
LEAST_AUTO_BATCH = 16

T = TypeVar("T")


def key(default: T, text: str) -> T:
    """Declare a key by its default and the text that explains it."""
    if isinstance(default, list | dict):
        return cast(T, field(default_factory=default.copy, metadata={"help": text}))
    return field(default=default, metadata={"help": text})


@dataclass
class RunConfig:
    """Where the run is kept."""

    dir: str | None = key(None, "the run's folder; a run that is already there continues; null: a new folder in runs/")
    mirror: str | None = key(None, "a URL that the run is copied to as it goes; an empty run.dir continues from there")


@dataclass
class TrainConfig:
    """The batches, the run's length, the precision, and how a step is executed."""

    batch_size: Any = key(64, "samples in one optimizer step, over all ranks; auto: 16 to 128, by the size of the data")
    micro_batch_size: Any = key(
        None, "the most samples in one forward pass; auto: as many as fit; null: a rank's whole share"
    )
    micro_batch_tokens: Any = key("auto", "the most tokens in one forward pass; auto: as many as fit; null: no limit")
    even_shares: bool = key(True, "use smaller micro-batches where that evens out the ranks' work")
    eval_batch_size: int | None = key(None, "samples in one forward pass of evaluation; null: as in training, up to 64")
    epochs: int = key(10, "how many epochs the run has")
    steps: int | None = key(None, "the run's length in steps, in place of epochs; the schedule spans it")
    validate_every_steps: int | None = key(None, "validate this often, besides at each epoch's end")
    max_steps: int | None = key(None, "stop at this step, and leave the schedule as it is")
    max_minutes: float | None = key(None, "save and stop this long after the launch")
    steps_per_epoch: int | None = key(None, "a fixed length for an epoch; null: once through the data")
    drop_last: bool = key(False, "leave out an epoch's short last batch")
    precision: str = key("fp32", "fp32, bf16, fp16, or auto for the fastest that the device has")
    activation_checkpointing: Any = key(False, "recompute blocks in the backward pass; auto: where memory needs it")
    compile: bool = key(False, "compile the model with torch.compile, for training only")
    compile_mode: str = key("default", "torch.compile's mode; reduce-overhead makes CUDA graphs of its own")
    graph: Any = key("auto", "replay the step as a CUDA graph: auto, true or false")
    tuned_step: bool = key(True, "on a GPU, give a language model varlen attention, fused kernels and bf16 residuals")
    fast_paths: bool = key(True, "false turns off all fast paths of a GPU, whatever their own keys say")
    channels_last: bool = key(
        True, "use channels_last for 2-D convolutions, if a trial shows that the model can take it"
    )
    invariant: bool = key(False, "give the same bits on any number of ranks")
    deterministic: bool = key(False, "use deterministic GPU kernels, and no cuDNN autotuning")
    tf32: bool = key(True, "use TensorFloat-32 for fp32 products on GPUs")
    loss_multiplier: float = key(1.0, "scales the gradient, and not the logged loss")
    fresh: list[str] = key([], "name patterns of parameters, besides the head, that the starting weights may lack")
    clip_norm: float | None = key(None, "clip the norm of the whole gradient to this")
    ema_decay: float | None = key(None, "keep a moving average of the weights, with this decay")
    monitor: str = key("auto", "the metric that decides best.pt, plateaus and early stopping")
    monitor_mode: str = key("auto", "min or max: whether that metric is better low or high; auto goes by its name")
    patience: int | None = key(None, "stop after this many validations with no improvement")
    max_skipped_steps: int = key(10, "end the job after this many steps in a row with NaN or infinity")
    max_skipped_share: float = key(0.01, "end the job if more than this share of its steps have NaN or infinity")

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or self.epochs * steps_per_epoch

    @property
    def compiles_graphs(self) -> bool:
        return self.compile and self.compile_mode in ("reduce-overhead", "max-autotune")


@dataclass
class ParameterGroup:
    """An entry of `optimizer.groups`: other settings for the parameters whose names match."""

    match: str = "???"  # a shell pattern over parameter names
    lr: float | None = None
    weight_decay: float | None = None


@dataclass
class Unfreezing:
    """An entry of `optimizer.unfreeze`: parameters that are trained only from some epoch or step on."""

    match: str = "???"  # a shell pattern over parameter names
    after_epochs: int | None = None
    after_steps: int | None = None


@dataclass
class OptimizerConfig:
    """The keys of all optimizers. Each file in configs/optimizer/ has those that its optimizer reads."""

    name: str = key("sgd", "the option that optimizer=NAME chose")
    lr: float = key(0.01, "the learning rate; default(...) lets the trainer suit it to the model")
    head_lr: float | None = key(None, "a separate learning rate for the last layer of each head")
    layer_decay: float | None = key(None, "each layer's rate is this times that of the layer above")
    weight_decay: float = key(0.0, "the weight decay; by default norms and biases get none")
    decay_norms_and_biases: bool = key(False, "apply the weight decay to norms and biases too")
    decay_epochs: int | None = key(None, "the weight decay is 0 after this many epochs")
    groups: list[ParameterGroup] = key([], "a rate or a weight decay by name pattern, as in [{match:a.*,lr:0.1}]")
    freeze: list[str] = key([], "name patterns of parameters that are not trained")
    unfreeze: list[Unfreezing] = key([], "parameters that are frozen at first, as in [{match:a.*,after_epochs:2}]")
    momentum: float = key(0.0, "SGD's momentum")
    nesterov: bool = key(False, "use Nesterov's momentum")
    betas: list[float] = key([0.9, 0.999], "AdamW's decays of its two moments")
    eps: float = key(1e-8, "what AdamW adds to its denominator")

    @property
    def moments(self) -> int:
        """How many tensors of a parameter's size the optimizer keeps. A custom one is assumed to be like AdamW."""
        return int(bool(self.momentum)) if self.name == "sgd" else 2


@dataclass
class ScheduleConfig:
    """The keys of all schedules. Each file in configs/schedule/ has those that its schedule reads."""

    name: str = key("constant", "the option that schedule=NAME chose")
    per: str = key("step", "step or epoch: how often a scheduler of torch's is stepped")
    warmup_steps: int = key(0, "the length of the linear warm-up")
    warmup_fraction: float = key(0.0, "the warm-up as a share of all steps; the longer of the two is used")
    final_factor: float = key(0.0, "the lowest rate, as a share of optimizer.lr")
    gamma: float = key(0.1, "the factor by which each drop multiplies the rate")
    every_epochs: int = key(30, "the epochs between two drops")
    first_drop_after: int | None = key(None, "the epochs before the first drop; null: every_epochs")
    from_epochs: list[int] = key([], "the epochs, counted from 1, at which the factors begin")
    factors: list[float] = key([], "the rate's factor from each of from_epochs on")
    patience: int = key(2, "how many validations with no improvement are tolerated before a drop")


@dataclass
class CheckpointConfig:
    """How often the run is saved, and how many checkpoints are kept."""

    every_steps: int | None = key(None, "save every so many steps, besides at the end of each epoch and of the run")
    every_seconds: float | None = key(600.0, "save every so many seconds")
    keep: int = key(3, "how many step files are kept, besides last.pt and best.pt")


@dataclass
class WatchConfig:
    """How long the watchdog waits for progress."""

    warn_after: float = key(30.0, "seconds without progress until a diagnosis is printed; 0: never")
    timeout: float = key(300.0, "seconds without progress until the job is ended; 0: never")
    busy_timeout: float = key(3600.0, "for how many seconds CPU or disk work alone counts as progress")
    gpu_marks: bool = key(True, "put progress markers into the GPU's queue, so that a stuck kernel is located")


@dataclass
class LoaderConfig:
    """How samples get from any dataset to the device."""

    start_method: str = key("fork", "how workers are started: fork, forkserver or spawn")
    prefetch: int = key(2, "how many micro-batches each worker loads ahead")
    max_unreadable: int = key(100, "how many unreadable samples may be skipped in an epoch or an evaluation")
    max_unreadable_share: float = key(0.05, "the same limit as a share of the split; two samples are always allowed")
    inexact_resume: bool = key(False, "let a run on a stream continue although its position in the stream is lost")
    resident_share: float = key(
        0.1, "keep a split on the GPU if it takes at most this share of the free memory; 0: never"
    )
    stream_split: str = key("auto", "what a stream splits itself by: auto, none, ranks, workers or both")


@dataclass
class DistributedConfig:
    """How the ranks share the hardware, the model and the gradients."""

    strategy: str = key("auto", "ddp, fsdp (sharded), hsdp (sharded within a node), or auto: ddp wherever that fits")
    blocks: list[str] = key([], "the classes of the modules to shard by; empty: the model's own")
    shard_ranks: int | None = key(None, "how many ranks share one copy of the model under hsdp; null: those of a node")
    share_gpus: bool = key(False, "let several ranks use one GPU, to try a job; NCCL then uses sockets, which is slow")
    pin_cores: bool = key(True, "give CPU ranks cores of their own, and keep GPU ranks on their NUMA node")
    probe_timeout: float = key(60.0, "seconds for each try of the link probe; 0: no probe")
    probe_fallback: bool = key(True, "go on with slower NCCL settings if only those pass the probe")
    find_unused_parameters: bool = key(False, "allow a model that skips parameters in some forward passes")
    sync_batchnorm: Any = key("auto", "take BatchNorm's statistics over all ranks; auto: if each has under 16 samples")
    bucket_mb: float = key(25.0, "the size of DDP's buckets, in MB")
    compress: str = key("none", "none, or bf16 or fp16 to send the gradients in 16 bits, which loses precision")
    zero: bool = key(False, "shard the optimizer's state; checkpoints still open on any number of ranks")


@dataclass
class LogConfig:
    """What is logged, and where to."""

    every_steps: int = key(50, "log this often, besides steps 1 to 10, every tenth to 100, and each epoch's end")
    histograms: bool = key(False, "log histograms of the weights and gradients at each validation")
    profile_steps: list[int] = key(
        [], "[first,last]: write each rank's torch.profiler trace of these steps to profile/"
    )
    to: list[str] = key([], "the trackers to log to as well: mlflow, wandb")


@dataclass
class EvaluateConfig:
    """The settings of `command=evaluate`."""

    split: str = key("auto", "train, val or test; auto: val and test")


@dataclass
class PredictConfig:
    """The settings of `command=predict`, and of text that is generated in validation."""

    top_k: int = key(5, "how many of the likeliest classes are listed")
    tokens: int = key(50, "the most tokens that a model generates for one input")
    temperature: float = key(1.0, "the temperature of its sampling; 0: always the likeliest token")


@dataclass
class PreviewConfig:
    """The settings of `command=preview`."""

    samples: int = key(3, "how many training samples are shown")


@dataclass
class ExportConfig:
    """The settings of `command=export`."""

    adapters: str = key("merged", "merged: write the whole model; alone: write only the adapters")
    dtype: str = key("float32", "the type of the exported weights: float32, bfloat16 or float16")


@dataclass
class EstimateConfig:
    """The hardware that `command=estimate` assumes."""

    ranks: int | None = key(None, "the number of ranks to estimate for; null: this job's")
    gpu_gb: float | None = key(None, "the memory of each GPU, in GB; null: this device's")


@dataclass
class VerifyConfig:
    """The settings of `command=verify`."""

    steps: int = key(3, "how many steps are compared")


@dataclass
class InspectConfig:
    """The settings of `command=inspect`."""

    step: int | None = key(None, "the step whose samples are ranked, counted from 1 as in the log")


@dataclass
class FindLrConfig:
    """The settings of `command=find_lr`."""

    steps: int = key(100, "the most steps of the range test")
    lowest: float = key(1e-7, "the rate of its first step")
    highest: float = key(10.0, "the rate of its last step")


@dataclass
class Config:
    """A job's whole config. The keys of `model`, `data` and `task` depend on the option, and so have no types here."""

    command: str = key("train", f"{', '.join(COMMANDS[:-1])} or {COMMANDS[-1]}")
    seed: int = key(0, "decides the initial weights, the order of the data, augmentation and dropout")
    devices: Any = key("auto", "auto, cpu, or GPU indices such as [2,3], of which local rank i takes the i-th")
    weights: str | None = key(None, "a file or a URL to start from; after training also best, last or averaged")
    input: str | None = key(None, "for predict: an image, a clip, a folder, a pattern, a table or a prompt")
    output: str | None = key(None, "the file or folder that a command other than train writes")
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
    preview: PreviewConfig = field(default_factory=PreviewConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    estimate: EstimateConfig = field(default_factory=EstimateConfig)
    verify: VerifyConfig = field(default_factory=VerifyConfig)
    inspect: InspectConfig = field(default_factory=InspectConfig)
    find_lr: FindLrConfig = field(default_factory=FindLrConfig)
    metrics: dict[str, Any] = key({}, "torchmetrics metrics by name, each with a _target_")
    hooks: dict[str, Any] = key({}, "hooks by name, each with a _target_")
    targets: dict[str, Any] = field(default_factory=dict)  # a custom optimizer's and schedule's targets; not a setting
    choices: dict[str, Any] = field(default_factory=dict)  # the option chosen for each group; not a setting

    def with_settled(self, settled: Mapping[str, Any]) -> "Config":
        """Return a copy in which each of these values replaces an `auto` of `train`. An explicit value is kept."""
        found = {key: value for key, value in settled.items() if getattr(self.train, key, None) == "auto"}
        return replace(self, train=replace(self.train, **found))

    def for_inference(self, settled: Mapping[str, Any]) -> "Config":
        """Return a copy with no size left at `auto`: each is the run's, or else one that needs no search."""
        sizes = {key: value for key, value in settled.items() if key != "precision"}
        return self.with_settled(
            {"batch_size": LEAST_AUTO_BATCH, "micro_batch_size": None, "micro_batch_tokens": None, **sizes}
        )


def flatten(node: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into dotted keys."""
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


def require_positive(key: str, value: Any) -> None:
    require(type(value) in (int, float) and 0 < value < float("inf"), key, value, "a number above 0")


def require_fraction(key: str, value: object) -> None:
    require(isinstance(value, int | float) and 0 <= value <= 1, key, value, "a number from 0 to 1")


def named_sets(data: dict[str, Any], split: str) -> dict[str, Any]:
    """Return the split's sets by name, as in data.val={news:a.csv,mail:b.csv}, or nothing if it is a single one."""
    value = data.get(split)
    if not isinstance(value, dict) or not is_option("data", data):
        return {}
    sets = {str(name): each for name, each in value.items() if name != "_target_"}
    are_targets = all(isinstance(each, dict) and "_target_" in each for each in sets.values())
    return sets if "_target_" not in value or (value["_target_"] in (None, "???") and are_targets) else {}


def is_url(value: object) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+.-]+://", str(value)))


def require_local(key: str, value: object) -> None:
    if is_url(value):
        remedy = "To keep the run there, name it in run.mirror." if key == "run.dir" else "Mount or copy that storage."
        raise UserError(f"{key}={value} is a URL, and must be a path on this machine. {remedy}")

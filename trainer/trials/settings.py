"""The settings that change how a step is computed and must not change its result, each with its plain value."""

from dataclasses import dataclass, field
from typing import Any

import torch

from trainer.assembly.memory.needs import needs
from trainer.assembly.strategy import as_trained
from trainer.compat.transformers import has_extra_loss
from trainer.config.options import is_built_in
from trainer.config.schema import Config
from trainer.loader.resident import ResidentLoader
from trainer.training.trainer import Trainer

CUTS = "train.micro_batch_size"
RANKS = "the number of ranks"
_STAND_INS = "trainer.trials.stand_ins"
# Of a parameter's gradient. Products in TensorFloat-32 or in 16 bits round otherwise when a batch is cut otherwise.
TOLERANCES = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 2e-2, "bf16": 5e-2}
_SIXTEEN_BITS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_FP32_MEMORY = 2.2  # times that in 16 bits, at most
_ADVICE = {
    CUTS: "The model or the loss mixes the samples of a pass, or counts its calls. If that is meant, see WholeBatch.",
    RANKS: "Look for code that asks for the rank, or that keeps a count of its own on each.",
    "data.packing": "Samples may see each other. Set data.packing=false.",
}


@dataclass
class Setting:
    """One way in which the job differs from the plain one."""

    name: str
    plain: dict[str, Any] = field(default_factory=dict)  # the changes that take it out

    @property
    def advice(self) -> str:
        keys = " ".join(f"{key}={str(value).lower()}" for key, value in self.plain.items())
        return _ADVICE.get(self.name, f"Set {keys}.")


@dataclass
class Profile:
    """What the job has turned out to do, as it is configured."""

    settings: list[Setting]  # from the most basic to the most particular
    remarks: list[str]  # what the plain job must keep, and why
    rounding: str  # a key of TOLERANCES
    precision: str
    is_batchwise: bool  # its loss is taken over each micro-batch by design
    against_fp32: str | None  # why it cannot be tried in fp32

    @classmethod
    def of(cls, trainer: Trainer) -> "Profile":
        config = trainer.config
        parts = trainer.parts
        world = trainer.world
        loader = trainer.loaders["train"]
        with as_trained(parts.workload.model, config):
            fits_whole = not parts.sharding or needs(parts.workload)[0].fits(parts.workload.hardware.room)
        needs_ranks = {
            "the model only fits sharded": not fits_whole,
            "its code calls collectives": parts.calls_collectives,
            "its data is a stream": loader.split.is_stream,
        }
        reasons = [why for why, holds in needs_ranks.items() if holds and world.size > 1]
        keys = {
            "data.packing": (False, parts.task.built_in.packs and "packing" in config.data),
            "train.activation_checkpointing": ("auto", config.train.activation_checkpointing is True),
            "data.workers": (0, bool(trainer.session.worker_count) and not loader.split.is_stream),
            "loader.resident_share": (0.0, isinstance(loader, ResidentLoader)),
            "train.channels_last": (False, config.train.channels_last and not loader.split.plain_layout),
            "train.tuned_step": (False, parts.task.built_in.tuning is not None),
            "train.compile": (False, config.train.compile),
            "train.invariant": (False, config.train.invariant),
            RANKS: (None, world.size > 1 and not reasons),
            "distributed.strategy": ("ddp", bool(parts.sharding) and fits_whole),
            "distributed.compress": ("none", config.distributed.compress != "none"),
        }
        settings = [Setting(CUTS, {CUTS: 1})]
        settings += [Setting(key, {} if key == RANKS else {key: plain}) for key, (plain, used) in keys.items() if used]
        remarks = [f"on all {world.size} ranks, since {reasons[0]}"] if reasons else []
        if parts.task.built_in.on_policy:
            remarks.append("with made-up answers and rewards")
        rounding = _rounding(trainer)
        return cls(settings, remarks, rounding, parts.precision, has_extra_loss(parts.model), _against_fp32(trainer))


def _rounding(trainer: Trainer) -> str:
    config = trainer.config
    in_use = [trainer.parts.precision, config.distributed.compress]
    in_use += [_SIXTEEN_BITS.get(parameter.dtype, "fp32") for parameter in trainer.parts.modules.parameters()]
    if trainer.world.on_gpu and config.train.tf32:
        in_use.append("tf32")
    return max((kind for kind in in_use if kind in TOLERANCES), key=TOLERANCES.__getitem__)


def _against_fp32(trainer: Trainer) -> str | None:
    if "flash" in str(trainer.config.model.get("attention")):
        return "model.attention needs 16 bits"
    sizes_its_passes = bool(trainer.plan.limits.tokens)  # such a job refuses what cannot fit
    fits = sizes_its_passes or _FP32_MEMORY * trainer.world.peak_memory_bytes() < trainer.parts.workload.hardware.room
    fits |= trainer.parts.precision == "fp32"
    return None if trainer.world.all_agree(fits) else "it may not fit. Try a smaller train.micro_batch_size"


def comparable(config: Config) -> dict[str, Any]:
    """Return the changes without which two ways of computing a step could not agree, whatever their merits."""
    changes: dict[str, Any] = {"train.graph": False}  # it has a comparison of its own
    if is_built_in(config.data) and "decode" in config.data:
        changes["data.decode"] = "cpu"  # a GPU decodes JPEG a little otherwise, and proves that when a run starts
    task = config.task
    if task["_target_"].startswith("trainer.tasks.") and "sampler" in task and task.get("on_policy", True):
        changes["task.sampler"] = f"{_STAND_INS}.answers"
        if task.get("rewards"):
            changes |= {"task.rewards": [f"{_STAND_INS}.checksum"], "task.reward_weights": None}
    return changes

"""All that decides a job's memory: the model, its frozen companions, the longest sample and the hardware."""

import functools
import importlib.util
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from trainer.assembly.data import target_kind
from trainer.assembly.memory.activations import Activations, PassStyle, measure, outline_of, roughly
from trainer.assembly.task import configured_needs
from trainer.compat.peft import has_adapters
from trainer.compat.transformers import text_config
from trainer.config.options import is_hub_model, is_option
from trainer.config.schema import LANGUAGE_KINDS, PAIR_KINDS, Config
from trainer.interfaces.rollouts import RolloutSize
from trainer.interfaces.source import source_traits
from trainer.interfaces.task import wants_tuned_step
from trainer.loader.split import OpenSplit
from trainer.parallel.world import World

_KINDS_WITH_TWO_TEXTS = (*PAIR_KINDS, "sequence", "vector")


@dataclass(frozen=True)
class Hardware:
    """The ranks that a job has, or that an estimate assumes."""

    ranks: int
    node_ranks: int
    room: float  # the bytes that each may fill
    on_gpu: bool

    @classmethod
    def of(cls, world: World) -> "Hardware":
        """This is a collective. Call it before the model takes any memory."""
        return cls(world.size, world.local_size, world.memory_bytes(), world.on_gpu)


@dataclass
class Workload:
    """What a memory estimate is made from. The model may be an outline, and nothing here reads its values."""

    model: nn.Module
    config: Config
    style: PassStyle
    hardware: Hardware
    is_training: bool = True
    frozen: list[nn.Module] = field(default_factory=list)  # a reference, or teachers
    longest: int | None = None  # the tokens of the longest sample, if samples have lengths
    has_lengths: bool = False  # otherwise `longest` is only what the settings allow
    input_shape: list[int] | None = None  # of a sample that has none
    activations: Activations | None = None

    @functools.cached_property
    def rollouts(self) -> RolloutSize | None:
        """If the job trains on its own answers, `longest` counts a prompt with one of them."""
        return rollouts_of(self.config)

    @property
    def sequences_of_a_sample(self) -> int:
        return self.rollouts.answers if self.rollouts else 1

    def guess_activations(self) -> None:
        if self.longest:
            self.activations = roughly(self.model, self.longest, self.config.distributed.blocks, self.style)

    def measure_activations(self) -> None:
        """This takes seconds for a large model. The first call must come before the model is placed on its device."""
        shape = [self.longest] if self.longest and text_config(self.model) else self.input_shape
        self.guess_activations()
        if shape:
            found = measure(lambda: self._outline, shape, self.config.distributed.blocks, self.style)
            self.activations = found or self.activations

    def update_activations(self) -> None:
        """Follow a change of style, in the way that the activations were found before."""
        if self.activations and self.activations.is_measured:
            self.measure_activations()
        else:
            self.guess_activations()

    @functools.cached_property
    def _outline(self) -> nn.Module:
        return self.model if is_hub_model(self.config.model) else outline_of(self.model)


def expected_style(config: Config, precision: str, on_gpu: bool) -> PassStyle:
    """How a pass will run if the model passes its trials."""
    needs = configured_needs(config)
    if needs is None or needs.scoring is None or not is_option("task", config.task):
        return PassStyle(precision, on_gpu)
    has_kernels = config.train.compile or importlib.util.find_spec("liger_kernel") is not None
    is_tuned = has_kernels and wants_tuned_step(config, on_gpu)
    return PassStyle(precision, on_gpu, needs.scoring.imitate_tuning if is_tuned else None, needs.scoring.logit_width)


def longest_sample(config: Config, model: Any, split: OpenSplit) -> int | None:
    """Return the tokens of the longest training sample, or None if the samples have no lengths."""
    if split.sample_lengths is not None:
        return _with_answer(max(int(split.sample_lengths.max()), 1), config, model)
    return longest_allowed(config, model) if target_kind(config) in (*LANGUAGE_KINDS, *PAIR_KINDS) else None


def longest_allowed(config: Config, model: Any) -> int | None:
    """Return the most tokens that a sample can have, from the settings alone."""
    settings = text_config(model)
    if settings is None:
        return None
    limit = getattr(settings, "max_position_embeddings", None) or math.inf
    length = config.data.get("max_length") or min(limit, source_traits(config.data).usual_length)
    return _with_answer(int(length), config, model) * texts_in_a_sample(config)


def rollouts_of(config: Config) -> RolloutSize | None:
    needs = configured_needs(config)
    return needs.rollouts if needs else None


def _with_answer(tokens: int, config: Config, model: Any) -> int:
    if (rollouts := rollouts_of(config)) is None:
        return tokens
    limit = getattr(text_config(model), "max_position_embeddings", None) or math.inf
    return int(min(tokens + rollouts.new_tokens, max(limit, tokens)))


def texts_in_a_sample(config: Config) -> int:
    return 2 if target_kind(config) in _KINDS_WITH_TWO_TEXTS else 1


def frozen_companions(model: nn.Module, needs_reference: bool, teachers: Iterable[nn.Module]) -> list[nn.Module]:
    """A reference is of the model's size. With adapters, the model is its own."""
    has_reference = needs_reference and not has_adapters(model)
    return [*teachers, model] if has_reference else list(teachers)

"""What the core asks of a built-in model, and what it may know of any model beside its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol, TypedDict, runtime_checkable

import torch
from torch import nn

from trainer.compat.peft import PREFIX
from trainer.deferred import Ranks
from trainer.protocols import DataInfo

# A model that is opened again or exported must treat these as the run's own does.
TRIAL_TEXTS = ["Is this the same model, in 2 places?", "Naïve CHECKS fail"]

Languages = tuple[str | None, str | None]  # data.source_language and data.target_language


class BaseWeights(TypedDict, total=False):
    """Identifies the frozen base under adapters. A checkpoint holds this, as `base`, in place of those weights."""

    name: str
    revision: str | None
    fingerprint: str | None  # None in a model that has only shapes
    alpha: float
    dtype: str
    tokens: list[int]  # those whose rows of the embeddings are trained
    quantize: str


@runtime_checkable
class HubModel(Protocol):
    """Where a model of model=transformers came from, and the work on it that only its builder knows how to do."""

    takes_images: bool
    sees_images: bool  # it is a chat model, of whose passes some have images and some have none

    @property
    def revision(self) -> str | None:
        """The commit on the hub that its files are from."""

    @property
    def has_merged_base(self) -> bool:
        """Whether it began from another run or from adapters, so that the run's folder holds its starting weights."""

    def keep(self, run_dir: Path) -> None:
        """Save its config and its tokenizer in the run's folder."""

    def quantize(self, model: nn.Module, device: torch.device, ranks: Ranks) -> None:
        """Put the matrices that model.quantize covers on the device, in four bits. All ranks must call it."""


@dataclass(frozen=True)
class ModelInfo:
    """What belongs to a model beside its weights. A builder gives it by `attach_info`, and `info_of` reads it."""

    tokenizer: Any = None  # one of transformers'
    processor: Any = None  # one of transformers', which prepares images or sound with the text
    preprocessing: dict[str, Any] | None = None  # how it wants its images prepared
    classes: list[str] | None = None  # those of a published head that it has kept
    class_ids: list[str] | None = None  # other names for them, such as ImageNet's synset ids
    hub: HubModel | None = None
    base_weights: BaseWeights | None = None  # if its state dict holds only adapters


def attach_info(model: Any, info: ModelInfo) -> None:
    """Keep the info on the model, so that it goes along into copies and pickles."""
    model.trainer_info = info
    if info.tokenizer is not None:
        model.tokenizer = info.tokenizer  # users' tasks and hooks look for it where they would put their own


def info_of(model: nn.Module) -> ModelInfo:
    """Return the model's info. What a user has set on the model, as in `model.tokenizer = ...`, comes first."""
    attached = getattr(model, "trainer_info", ModelInfo())
    tokenizer = getattr(model, "tokenizer", None)
    return replace(
        attached,
        tokenizer=tokenizer if hasattr(tokenizer, "pad_token_type_id") else None,
        processor=attached.processor or _users_processor(model),
        preprocessing=getattr(model, "preprocessing", attached.preprocessing),
        classes=getattr(model, "classes", attached.classes),
        class_ids=getattr(model, "class_ids", attached.class_ids),
    )


def _users_processor(model: nn.Module) -> Any:
    processor = getattr(model, "processor", None)
    return processor if hasattr(processor, "tokenizer") else None


def give_tokenizer(info: DataInfo, model: nn.Module) -> None:
    """Let the data and the task use the model's tokenizer, and its processor."""
    of_model = info_of(model)
    info.processor = of_model.processor
    info.tokenizer = getattr(of_model.processor, "tokenizer", None) or of_model.tokenizer


class QuantizedMatrix(nn.Module):
    """A frozen matrix that is held in a few bits, and so is not among a model's parameters."""

    shape: torch.Size


def quantized_size(model: nn.Module) -> int:
    """Count the weights that the model holds in quantised matrices."""
    return sum(module.shape.numel() for module in model.modules() if isinstance(module, QuantizedMatrix))


def is_to_be_quantized(parameter: Any) -> bool:
    """Whether the parameter will become a quantised matrix when its model is placed on a device."""
    return getattr(parameter, "to_be_quantized", False)


@dataclass
class SavedAdapters:
    """What a checkpoint says about its adapters. That decides what is built, whatever has happened to the base."""

    layers: list[str]  # those that have one
    whole: list[str]  # the modules that are trained in full
    tokens: list[int] | None  # those whose rows are trained, if they are recorded
    token_count: int
    fingerprint: str | None

    @classmethod
    def of(cls, state: Mapping[str, Any], base: Mapping[str, Any]) -> "SavedAdapters":
        def owners(mark: str) -> list[str]:
            return sorted({name.partition(mark)[0].removeprefix(PREFIX) for name in state if mark in name})

        count = max((len(value) for name, value in state.items() if ".trainable_tokens_delta." in name), default=0)
        return cls(
            layers=owners(".lora_"),
            whole=owners(".modules_to_save."),
            tokens=base.get("tokens"),
            token_count=count,
            fingerprint=base["fingerprint"],
        )


@dataclass
class ModelRequest:
    """What the trainer asks of model=transformers, beside the user's model.* keys."""

    # A deferred model's matrices are placeholders that know where their values are. An outline has only shapes, and
    # `tokenizer` asks for an outline with its tokenizer.
    loading: Literal["whole", "deferred", "outline", "tokenizer"] = "whole"
    is_reopened: bool = False  # the run's own config and tokenizer apply, even if published weights are fetched
    chat_template: str | None = None  # if the data has conversations: the user's own, or empty for the model's
    has_images: bool = False  # whether those conversations have any
    trains: bool = True
    predicts: bool = False  # its inputs may then have images, whatever it was trained on
    has_built_in_data: bool = False
    languages: Languages = (None, None)
    fresh: Sequence[str] = ()  # train.fresh
    adapters: SavedAdapters | None = None  # those that are to be loaded into it
    ranks: Ranks | None = None  # they all make the call, and share its work

    @property
    def is_outline(self) -> bool:
        return self.loading in ("outline", "tokenizer")

    @property
    def wants_processor(self) -> bool:
        """Whether the model's tokenizer or image processor is opened too."""
        return self.loading != "outline"

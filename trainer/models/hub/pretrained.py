"""The record of where a transformers model came from, which goes along with the model."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.deferred import Ranks
from trainer.interfaces.model import info_of
from trainer.models.hub import quantization
from trainer.models.hub.origin import Origin

GENERATED_KINDS = ("text", "sequence", "speech")  # the kinds of target that need no new head


@dataclass
class Pretrained:
    """Where a transformers model came from and what belongs to it. It is the `hub` of its ModelInfo."""

    origin: Origin
    folder: Path  # where its config, its processor and its side files were read from
    config: Any
    auto_class: Any
    processor: Any  # its tokenizer or image processor
    takes_images: bool
    target_kind: str = "class"
    generation_config: Any = None
    padding_side: str | None = None  # as published, for a model that generates
    new_tokens: list[int] = field(default_factory=list)  # those that the published embeddings have no rows for
    has_new_template: bool = False  # whether its chat template is another than the one that it came with
    stop_tokens: list[int] = field(default_factory=list)  # those that end a turn
    sees_images: bool = False  # it is a chat model, of whose passes some have images and some have none
    multimodal: Any = None  # its processor of images or sound, which has the tokenizer as a part
    has_other_tokenizer: bool = False  # than the one in `folder`

    @property
    def revision(self) -> str | None:
        return self.origin.revision

    @property
    def has_merged_base(self) -> bool:
        return self.origin.merged is not None

    def quantize(self, model: nn.Module, device: torch.device, ranks: Ranks) -> None:
        quantization.quantize(model, device, ranks)

    def keep(self, run_dir: Path) -> None:
        parts = [part for part in (self.config, *self.processors_to_save(), self.generation_config) if part is not None]
        self.origin.keep(run_dir, self.folder, parts, self.target_kind, with_tokenizer=not self.has_other_tokenizer)

    def processors_to_save(self) -> list[Any]:
        """A processor's parts are also saved alone, as other tools look for their files."""
        if self.multimodal is None:
            return [self._as_published()]
        whole = copy.copy(self.multimodal)
        whole.tokenizer = self._as_published()
        parts = [getattr(whole, name, None) for name in ("image_processor", "feature_extractor")]
        return [*filter(None, parts), whole]

    def _as_published(self) -> Any:
        """Training pads on the right, but generating in a batch needs the side that the model was published with."""
        if self.padding_side in (None, getattr(self.processor, "padding_side", None)):
            return self.processor
        processor = copy.deepcopy(self.processor)
        processor.padding_side = self.padding_side
        processor.init_kwargs["padding_side"] = self.padding_side  # transformers saves only the settings named there
        return processor


def pretrained_of(model: nn.Module) -> Pretrained | None:
    """Return the record of a model of model=transformers, and None for one that a user's code has built."""
    hub = info_of(model).hub
    return hub if isinstance(hub, Pretrained) else None


def merged_base_of(model: nn.Module) -> Path | None:
    """If the model began from another run or from adapters, return the folder that has that base, merged."""
    hub = pretrained_of(model)
    return hub.origin.merged if hub else None

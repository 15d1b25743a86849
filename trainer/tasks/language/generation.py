"""Generates a batch of texts."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from trainer.interfaces.task import Setup
from trainer.protocols import report_progress


@dataclass(frozen=True)
class Generation:
    """How a model generates: at most so many new tokens, and greedily if the temperature is 0."""

    tokens: int = 50
    temperature: float = 0.0
    in_lockstep: bool = False  # the ranks of a sharded model must all go on until the last has finished

    @classmethod
    def of(cls, setup: Setup) -> "Generation":
        return cls(setup.config.predict.tokens, setup.config.predict.temperature, setup.is_sharded)

    def at_most(self, tokens: int) -> "Generation":
        return replace(self, tokens=min(self.tokens, tokens))

    def generate(self, model: Any, inputs: dict[str, torch.Tensor], **options: Any) -> list[list[int]]:
        sampling = {"do_sample": True, "temperature": self.temperature} if self.temperature else {"do_sample": False}
        device = next(model.parameters()).device
        return model.generate(
            **{name: value.to(device) for name, value in inputs.items()},
            **{"max_new_tokens": self.tokens, "max_length": None, "use_cache": True, **sampling, **options},
            num_return_sequences=1,
            synced_gpus=self.in_lockstep,
            logits_processor=[_as_progress],
        ).tolist()


def _as_progress(_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    report_progress()
    return scores


def padded(rows: list[list[int]], filler: int, side: str) -> dict[str, torch.Tensor]:
    def joined(rows: list[torch.Tensor], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, True, filler, side)

    tensors = [torch.tensor(row) for row in rows]
    return {"input_ids": joined(tensors, filler), "attention_mask": joined(list(map(torch.ones_like, tensors)), 0)}


def until_stop(tokens: list[int], stops: list[int]) -> tuple[list[int], bool]:
    """Return the tokens before the first that stops the text, and whether there is one."""
    end = next((place for place, token in enumerate(tokens) if token in stops), None)
    return tokens[:end], end is not None

"""Generates a batch of texts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from trainer.interfaces.task import Setup
from trainer.protocols import report_progress
from trainer.tasks.language.noise import as_keys, draw, only

_USUAL_TOP_K = 50  # transformers' own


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

    def generate(
        self, model: Any, inputs: dict[str, torch.Tensor], seeds: Sequence[int] = (), **options: Any
    ) -> list[list[int]]:
        """With a seed for each row, what is sampled for a row does not depend on the others. Beams ignore them."""
        device = next(model.parameters()).device
        processors: list[Any] = [as_progress]
        sampling: dict[str, Any] = {"do_sample": False}
        beams = options.get("num_beams") or model.generation_config.num_beams or 1
        if self.temperature and seeds and beams == 1:
            processors += [*_warpers(model.generation_config, self.temperature), _KeyedChoice(list(seeds), device)]
        elif self.temperature:
            sampling = {"do_sample": True, "temperature": self.temperature}
        return model.generate(
            **{name: value.to(device) if hasattr(value, "to") else value for name, value in inputs.items()},
            **{"max_new_tokens": self.tokens, "max_length": None, "use_cache": True, **sampling, **options},
            num_return_sequences=1,
            synced_gpus=self.in_lockstep,
            logits_processor=processors,
        ).tolist()


def _warpers(settings: Any, temperature: float) -> list[Any]:
    """Return what `generate` would do to the logits before it samples, by the model's own settings."""
    import transformers

    kinds = [
        (transformers.TemperatureLogitsWarper, float(temperature), 1),
        (transformers.TopKLogitsWarper, _USUAL_TOP_K if settings.top_k is None else settings.top_k, 0),
        (transformers.TopPLogitsWarper, settings.top_p, 1),
        (transformers.MinPLogitsWarper, settings.min_p, 0),
        (transformers.TypicalLogitsWarper, settings.typical_p, 1),
        (transformers.EpsilonLogitsWarper, settings.epsilon_cutoff, 0),
        (transformers.EtaLogitsWarper, settings.eta_cutoff, 0),
    ]
    return [kind(value) for kind, value, neutral in kinds if value not in (None, neutral)]


class _KeyedChoice:
    """Draws each row's token, and leaves a greedy search no other."""

    def __init__(self, seeds: list[int], device: torch.device) -> None:
        self._keys = as_keys(seeds, device)
        self._position = 0

    def __call__(self, _tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen, _ = draw(scores, self._keys, self._position, temperature=1.0)
        self._position += 1
        return only(chosen, scores)


def as_progress(_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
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

"""Next-token prediction with truncated back-propagation."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.compat import uncompiled
from trainer.errors import UserError
from trainer.formats.lines import END_OF_LINE, UNKNOWN, split_line
from trainer.interfaces.task import BuiltInTask
from trainer.protocols import IGNORED_LABEL, DataInfo, Outcome
from trainer.tasks.decoder_loss import DecoderLoss
from trainer.tasks.scores import perplexity

_SAMPLE_TOKENS = {"word": 60, "char": 300}


class LanguageModel(BuiltInTask):
    """Trains a model that maps (tokens, state) to (logits, state)."""

    def __init__(self, info: DataInfo, fused_loss: bool = True) -> None:
        self._vocabulary = info.vocabulary
        self._level = info.preprocessing.get("level", "word")
        self._fused_loss = fused_loss
        self._model_can_fuse: bool | None = None

    def __call__(self, model: Any, batch: Any, state: Any) -> Outcome:
        tokens, targets = batch
        if self._model_can_fuse is None:
            self._model_can_fuse = _inspect(model, tokens, targets)
        targets = targets.flatten()
        kind = tokens.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        # fp16 has too small a range for the probabilities of rare words.
        if model.training and self._fused_loss and self._model_can_fuse and dtype != torch.float16:
            features, state = model(tokens, state, decode=False)
            weight = model.decoder.weight
            bias = model.decoder.bias
            with torch.autocast(kind, enabled=False):
                loss = DecoderLoss.apply(features.flatten(0, 1), weight, bias, targets, dtype or weight.dtype)
        else:
            logits, state = model(tokens, state)
            loss = functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="sum")
        return Outcome(loss, (targets != IGNORED_LABEL).sum(), state=state)

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(means["loss"])}

    def show(self, model: nn.Module) -> str:
        if not self._vocabulary:
            return ""
        return self.continue_text(model, "", _SAMPLE_TOKENS[self._level], 1.0, 0)

    @torch.no_grad()
    def continue_text(self, model: nn.Module, prompt: str, count: int, temperature: float, seed: int) -> str:
        """Return the prompt followed by `count` generated tokens."""
        assert self._vocabulary
        numbers = {word: number for number, word in enumerate(self._vocabulary)}
        given = [word for line in prompt.split("\n") for word in (END_OF_LINE, *split_line(line, self._level))]
        device = next(model.parameters()).device
        generator = torch.Generator().manual_seed(seed)
        tokens = [numbers.get(word, numbers[UNKNOWN]) for word in given]
        state = None
        text = prompt
        for _ in range(count):
            logits, state = model(torch.tensor([tokens], device=device), state)
            tokens = [_draw(logits[0, -1].double().cpu().nan_to_num(), temperature, generator)]
            word = self._vocabulary[tokens[0]]
            needs_blank = self._level == "word" and text and not text[-1].isspace()
            if word == END_OF_LINE:
                text += "\n"
            else:
                text += f" {word}" if needs_blank else word
        return text


def _draw(logits: Tensor, temperature: float, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    return int(torch.multinomial(((logits - logits.max()) / temperature).softmax(0), 1, generator=generator))


def _inspect(model: Any, tokens: Tensor, targets: Tensor) -> bool:
    """Refuse what is not a language model, and return whether the model supports the fused loss."""
    parameters = inspect.signature(uncompiled(model).forward).parameters
    if (
        tokens.is_floating_point()
        or tokens.shape != targets.shape
        or list(parameters) in (["x"], ["input"], ["images"])
    ):
        raise UserError(
            "task=language_model needs data=text and a model such as model=lstm. Start from experiment=ptb."
        )
    decoder = getattr(model, "decoder", None)
    return "decode" in parameters and isinstance(decoder, nn.Linear) and decoder.bias is not None

"""LSTM and GRU language models."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.schema import require, require_fraction, require_int
from trainer.errors import UserError

_CELLS = {"lstm": nn.LSTM, "gru": nn.GRU}


class RecurrentModel(nn.Module):
    """Maps tokens (stream, time) and a state to logits and the next state. A state's first dimension is the stream."""

    def __init__(
        self,
        vocabulary_size: int | None,
        cell: str = "lstm",
        layers: int = 1,
        embedding_size: int = 200,
        hidden_size: int = 200,
        dropout: float = 0.0,
        tied: bool = False,
        init_range: float = 0.1,
    ) -> None:
        super().__init__()
        if vocabulary_size is None:
            raise UserError(f"model={cell} needs a vocabulary. Use data=text, or start from experiment=ptb.")
        require(cell in _CELLS, "model.cell", cell, "lstm or gru")
        for key, value in (("layers", layers), ("embedding_size", embedding_size), ("hidden_size", hidden_size)):
            require_int(f"model.{key}", value, 1)
        require_fraction("model.dropout", dropout)
        require_fraction("model.init_range", init_range)
        if tied and embedding_size != hidden_size:
            raise UserError("model.tied needs model.embedding_size to equal model.hidden_size. Change one of them.")
        self.embedding = nn.Embedding(vocabulary_size, embedding_size)
        # Each layer is its own module, as cuDNN's dropout between layers has a random state that cannot be seeded.
        sizes = [embedding_size] + [hidden_size] * (layers - 1)
        self.layers = nn.ModuleList(_CELLS[cell](size, hidden_size, batch_first=True) for size in sizes)
        self.dropout = nn.Dropout(dropout)
        self.decoder = nn.Linear(hidden_size, vocabulary_size)
        if tied:
            self.decoder.weight = self.embedding.weight
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -init_range, init_range)

    def forward(
        self, tokens: Tensor, state: list[list[Tensor]] | None = None, decode: bool = True
    ) -> tuple[Tensor, Any]:
        """With `decode=False`, return the features in place of the logits, for a loss that applies the decoder."""
        features = self.embedding(tokens)
        next_state = []
        for number, layer in enumerate(self.layers):
            features, layer_state = _run_layer(layer, self.dropout(features), state[number] if state else None)
            next_state.append(layer_state)
        features = self.dropout(features)
        return self.decoder(features) if decode else features, next_state


def _run_layer(layer: nn.Module, features: Tensor, state: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
    kind = features.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    # Under any autocast cuDNN's recurrent layers run in fp16, and bf16 training has no loss scale to protect them.
    if kind == "cuda" and dtype == torch.bfloat16:
        with torch.autocast(kind, enabled=False):
            return _run_layer(layer, features.float(), state)
    # Cast first. torch picks oneDNN by the input's dtype, and it fails if autocast switches to one that the CPU lacks.
    features = features.to(dtype or features.dtype)
    hidden = [part.unsqueeze(0).to(features.dtype) for part in state or []]
    if isinstance(layer, nn.LSTM):
        features, last = layer(features, tuple(hidden) or None)
    else:
        features, only = layer(features, hidden[0] if hidden else None)
        last = (only,)
    return features, [part.reshape(-1, part.shape[-1]) for part in last]

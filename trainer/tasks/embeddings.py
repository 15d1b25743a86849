"""Sentence embeddings: each query must pick its own match out of all the matches and negatives in its batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.config.schema import require
from trainer.data.records.questions import cell_of
from trainer.data.tokens.tokenizer import Tokenizing
from trainer.errors import UserError
from trainer.protocols import DataInfo, Outcome, WholeBatch
from trainer.tasks.batches import rounded
from trainer.tasks.language.generation import padded
from trainer.tasks.setup import Setup

POOLINGS = ("mean", "cls", "lasttoken")
_ENTRIES_AT_ONCE = 1 << 24


def pooling_of(model: Any, chosen: str | None) -> str:
    return chosen or getattr(getattr(model, "config", None), "pooling_mode", "mean")


def vectors_of(model: nn.Module, inputs: Mapping[str, Tensor], pooling: str) -> Tensor:
    """Return a vector of length 1 for each text. The texts are padded on the right."""
    mask = inputs["attention_mask"]
    states = model(input_ids=inputs["input_ids"], attention_mask=mask)[0].float()
    if pooling != "mean":
        places = torch.arange(mask.shape[1], device=mask.device)
        mask = places == (mask.sum(1, keepdim=True) - 1) * (pooling == "lasttoken")
    return functional.normalize((states * mask[..., None]).sum(1), dim=1)


@dataclass
class Vectors:
    tokenizing: Tokenizing
    pooling: str
    column: Any

    def ask(self, question: str | Mapping[str, Any]) -> list[int]:
        return self.tokenizing.for_classifier([str(cell_of(question, self.column))])["input_ids"][0]

    def answer(self, model: Any, texts: list[list[int]]) -> list[dict[str, Any]]:
        device, inputs = (
            next(model.parameters()).device,
            padded(texts, self.tokenizing.tokenizer.pad_token_id or 0, "right"),
        )
        vectors = vectors_of(model, {name: value.to(device) for name, value in inputs.items()}, self.pooling)
        return [{"vector": list(map(rounded, vector))} for vector in vectors.tolist()]


class Embeddings(WholeBatch):
    built_in, reads_texts, target_kind = True, True, "vector"
    answers: Vectors

    def __init__(self, info: DataInfo, scale: float = 20.0, pooling: str | None = None) -> None:
        require(isinstance(scale, int | float) and scale > 0, "task.scale", scale, "a number above 0")
        require(pooling in (None, *POOLINGS), "task.pooling", pooling, f"null or one of {', '.join(POOLINGS)}")
        super().__init__(self._embed, self._loss)
        self._info, self._scale, self._pooling = info, scale, pooling

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        data, self._pooling = setup.config.data, pooling_of(model, self._pooling)
        self.answers = Vectors(Tokenizing.of(self._info, data.get("max_length")), self._pooling, data.get("input"))

    def _embed(self, model: nn.Module, batch: Any) -> tuple[Tensor, ...]:
        if not isinstance(batch, list) or not all(isinstance(column, Mapping) and "keys" in column for column in batch):
            raise UserError("task=embeddings needs the samples of data=text_tuples. Start from experiment=embeddings.")
        queries, *candidates = (vectors_of(model, column, pooling_of(model, self._pooling)) for column in batch)
        return queries, torch.stack(candidates, 1), torch.stack([column["keys"] for column in batch[1:]], 1)

    def _loss(self, queries: Tensor, candidates: Tensor, keys: Tensor) -> Outcome:
        """The loss of Henderson and others (2017). A query's own match is the first of its candidates."""
        own = torch.arange(len(queries), device=queries.device) * candidates.shape[1]
        loss = functional.cross_entropy((self._scale * queries) @ candidates.flatten(0, 1).T, own, reduction="sum")
        return Outcome(loss, len(queries), per_sample={"queries": queries, "candidates": candidates, "keys": keys})

    def summarize(self, means: dict[str, float], per_sample: dict[str, Any]) -> dict[str, float]:
        """Rank each query's match among all different candidates of the split. A tie counts against it."""
        keys, numbers = per_sample["keys"].unique(return_inverse=True)
        places = torch.arange(numbers.numel())
        firsts = places.new_zeros(len(keys)).scatter_reduce(0, numbers.flatten(), places, "amin", include_self=False)
        candidates, rows = per_sample["candidates"].flatten(0, 1)[firsts], max(_ENTRIES_AT_ONCE // len(keys), 1)
        found = []
        for queries, own in zip(per_sample["queries"].split(rows), numbers[:, :1].split(rows), strict=True):
            scores = queries @ candidates.T
            found.append((~(scores < scores.gather(1, own))).sum(1))
        ranks = torch.cat(found).double()
        return {
            "mrr": float((1 / ranks).mean()),
            **{f"recall_at_{k}": float((ranks <= k).double().mean()) for k in (1, 10)},
        }

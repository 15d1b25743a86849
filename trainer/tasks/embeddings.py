"""Sentence embeddings: each query must pick its own match out of all the matches and negatives in its batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.config.schema import require
from trainer.errors import UserError
from trainer.interfaces.model_io import rounded
from trainer.interfaces.task import BuiltInTask, Setup, TaskNeeds
from trainer.models.hub.sentence_head import SentenceHead
from trainer.protocols import DataInfo, Outcome, WholeBatch
from trainer.tasks.language.generation import padded
from trainer.text.prompts import prompt_length, prompts_for
from trainer.text.questions import cell_of
from trainer.text.tokenizer import Tokenizing

POOLINGS = ("mean", "cls", "lasttoken")
_ENTRIES_AT_ONCE = 1 << 24
_COSINE_SCALE = 20.0


def vectors_of(model: nn.Module, head: SentenceHead, inputs: Mapping[str, Tensor], prompt_tokens: int) -> Tensor:
    """Return a vector for each text. The texts are padded on the right."""
    mask = inputs["attention_mask"]
    states = model(input_ids=inputs["input_ids"], attention_mask=mask)[0]
    with torch.autocast(states.device.type, enabled=False):
        return head(states.float(), mask, prompt_tokens)


@dataclass
class Vectors:
    """Embeds the texts of command=predict, as queries."""

    tokenizing: Tokenizing
    head: SentenceHead
    column: Any
    prompt: str

    def ask(self, question: str | Mapping[str, Any]) -> list[int]:
        return self.tokenizing.for_classifier([self.prompt + str(cell_of(question, self.column))])["input_ids"][0]

    def answer(self, model: Any, texts: list[list[int]], seeds: list[int]) -> list[dict[str, Any]]:
        tokenizer = self.tokenizing.tokenizer
        device = next(model.parameters()).device
        inputs = {name: value.to(device) for name, value in padded(texts, tokenizer.pad_token_id or 0, "right").items()}
        vectors = vectors_of(model, self.head, inputs, prompt_length(tokenizer, self.prompt))
        return [{"vector": list(map(rounded, vector))} for vector in vectors.tolist()]


class Embeddings(WholeBatch, BuiltInTask):
    """The model's own sentence-transformers modules make the vectors, and its own similarity compares them."""

    needs = TaskNeeds(target="vector", raw_inputs=True)
    predictor: Vectors

    def __init__(self, info: DataInfo, scale: float | None = None, pooling: str | None = None) -> None:
        is_positive = isinstance(scale, int | float) and scale > 0
        require(scale is None or is_positive, "task.scale", scale, "null or a number above 0")
        require(pooling in (None, *POOLINGS), "task.pooling", pooling, f"null or one of {', '.join(POOLINGS)}")
        super().__init__(self._embed, self._loss)
        self._info = info
        self._scale = scale
        self._pooling = pooling

    def head_of(self, model: Any) -> SentenceHead:
        head = getattr(model, "sentence_head", None) or SentenceHead.plain(model.config)
        head.pool_by(self._pooling)
        return head

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        data = setup.config.data
        head = self.head_of(model)
        from sentence_transformers import SimilarityFunction  # after the head, which says if it is not installed

        tokenizing = Tokenizing.of(self._info, data.get("max_length"))
        prompts = prompts_for(tokenizing.tokenizer, data.get("query_prompt"), data.get("document_prompt"))
        self.predictor = Vectors(tokenizing, head, data.get("input"), prompts["query"])
        self._prompt_tokens = [prompt_length(tokenizing.tokenizer, prompt) for prompt in prompts.values()]
        self._similarity: Any = SimilarityFunction.to_similarity_fn(head.similarity)
        is_bounded = head.similarity == "cosine" or head.is_normalized
        self._factor = self._scale or (_COSINE_SCALE if is_bounded else 1.0)

    def _embed(self, model: nn.Module, batch: Any) -> tuple[Tensor, ...]:
        if not isinstance(batch, list) or not all(isinstance(column, Mapping) and "keys" in column for column in batch):
            raise UserError("task=embeddings needs the samples of data=text_tuples. Start from experiment=embeddings.")
        queries, *candidates = (
            vectors_of(model, self.predictor.head, column, self._prompt_tokens[min(number, 1)])
            for number, column in enumerate(batch)
        )
        keys = torch.stack([column["keys"] for column in batch], 1)
        return queries, torch.stack(candidates, 1), keys, batch[0]["shared_matches"]

    def _loss(self, queries: Tensor, candidates: Tensor, keys: Tensor, shared_matches: Tensor) -> Outcome:
        """The loss of Henderson and others (2017). A query's own match is the first of its candidates."""
        own = torch.arange(len(queries), device=queries.device) * candidates.shape[1]
        is_match = _are_matches(keys[:, 0], shared_matches, keys[:, 1:].flatten())
        is_match[:, :: candidates.shape[1]] |= keys[:, :1] == keys[:, 0]  # the matches in other rows of this query
        is_match.scatter_(1, own[:, None], False)
        scores = self._factor * self._similarity(queries, candidates.flatten(0, 1))
        loss = functional.cross_entropy(scores.masked_fill(is_match, -torch.inf), own, reduction="sum")
        per_sample = {"queries": queries, "candidates": candidates, "keys": keys, "shared_matches": shared_matches}
        return Outcome(loss, len(queries), per_sample=per_sample)

    def summarize(self, means: dict[str, float], per_sample: dict[str, Any]) -> dict[str, float]:
        """Rank each query's match among all different candidates of the split, but for its other matches.

        A tie counts against it.
        """
        query_keys = per_sample["keys"][:, 0]
        keys, numbers = per_sample["keys"][:, 1:].unique(return_inverse=True)
        places = torch.arange(numbers.numel())
        firsts = places.new_zeros(len(keys)).scatter_reduce(0, numbers.flatten(), places, "amin", include_self=False)
        candidates = per_sample["candidates"].flatten(0, 1)[firsts]
        found = []
        for rows in torch.arange(len(numbers)).split(max(_ENTRIES_AT_ONCE // numbers.numel(), 1)):
            scores = self._similarity(per_sample["queries"][rows], candidates)
            is_match = _are_matches(query_keys[rows], per_sample["shared_matches"][rows], keys)
            asking, answering = (query_keys[rows, None] == query_keys).nonzero().unbind(1)
            is_match[asking, numbers[answering, 0]] = True
            is_ahead = ~(scores < scores.gather(1, numbers[rows, :1]))
            found.append(1 + (is_ahead & ~is_match).sum(1))
        ranks = torch.cat(found).double()
        return {
            "mrr": float((1 / ranks).mean()),
            **{f"recall_at_{k}": float((ranks <= k).double().mean()) for k in (1, 10)},
        }


def _are_matches(queries: Tensor, shared_matches: Tensor, candidates: Tensor) -> Tensor:
    """Given the keys, say for each query which candidates are its own text or among its sorted `shared_matches`."""
    asked = candidates.expand(len(queries), -1).contiguous()
    places = torch.searchsorted(shared_matches.contiguous(), asked).clamp(max=shared_matches.shape[1] - 1)
    return (shared_matches.gather(1, places) == asked) | (queries[:, None] == asked)

"""Samples a batch of answers from a language model's own distribution, with no top-k and no penalties."""

import inspect
import itertools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trainer.compat.peft import bare_model
from trainer.errors import headline, is_out_of_memory
from trainer.interfaces.task import Setup
from trainer.protocols import report_progress
from trainer.tasks.language.generation import padded
from trainer.tasks.language.noise import as_keys, draw, only

log = logging.getLogger(__name__)

_IDLE_SHARE = 1 / 8  # of the rows; dropping them copies the cache, which must be worth it
_TRIAL_TOKENS = 4
_ROUNDING = 0.01  # of a log-probability, in the mean
_COARSE_ROUNDING = 0.2  # in 16 bits


@dataclass(frozen=True, kw_only=True)
class SamplingRequest:
    """What a sampler is asked for: one answer to each prompt. A prompt is repeated for each of its answers."""

    prompts: list[list[int]]
    seeds: list[int]
    max_new_tokens: int
    temperature: float  # 0 asks for the likeliest tokens
    stop_tokens: list[int]
    vocabulary_size: int | None = None  # if it is given, no token from this one on may be drawn
    gives_up: Callable[[], bool] = bool  # once it is true, the answers will be thrown away, and may end anywhere


class Answer(NamedTuple):
    """The tokens after a prompt, with the stop token if the answer has ended."""

    tokens: list[int]
    log_probabilities: list[float] | None = None  # of each token, at the request's temperature


Sampler = Callable[[Any, SamplingRequest], list[Answer]]


def sample_with_cache(model: Any, request: SamplingRequest) -> list[Answer]:
    """Pass each prompt through the model once for all its answers, and drop the answers that have ended."""
    distinct = list(dict.fromkeys(map(tuple, request.prompts)))
    batch = _CachedBatch(bare_model(model), list(map(list, distinct)))
    numbers = {prompt: number for number, prompt in enumerate(distinct)}
    logits = batch.logits[batch.keep([numbers[tuple(prompt)] for prompt in request.prompts])]
    keys = as_keys(request.seeds, logits.device)
    tokens_of: list[list[int]] = [[] for _ in request.prompts]
    log_probabilities_of: list[list[float]] = [[] for _ in request.prompts]
    owners: list[int | None] = list(range(len(request.prompts)))  # the answer in each row, until it has ended
    for position in range(request.max_new_tokens):
        tokens, found = draw(logits[:, : request.vocabulary_size], keys, position, request.temperature)
        on_host = torch.stack([tokens.double(), found.double()], 1).tolist()  # the one wait for the GPU
        for row, (owner, (token, log_probability)) in enumerate(zip(owners, on_host, strict=True)):
            if owner is not None:
                tokens_of[owner].append(int(token))
                log_probabilities_of[owner].append(log_probability)
                owners[row] = None if token in request.stop_tokens else owner
        report_progress()
        busy = [row for row, owner in enumerate(owners) if owner is not None]
        if not busy or position == request.max_new_tokens - 1 or request.gives_up():
            break
        if len(busy) <= (1 - _IDLE_SHARE) * len(owners):
            kept = batch.keep(busy)
            tokens = tokens[kept]
            keys = keys[kept]
            owners = [owners[row] for row in busy]
        logits = batch.append(tokens)
    return list(map(Answer, tokens_of, log_probabilities_of))


class _CachedBatch:
    """Sequences that are padded on the left, and that the model has read into its cache."""

    def __init__(self, model: Any, prompts: list[list[int]]) -> None:
        from trainer.tasks.language.cache import new_cache

        self._model = model
        self._takes = inspect.signature(type(model).forward).parameters
        self._cache = new_cache(model.config)
        self._device = next(model.parameters()).device
        inputs = padded(prompts, 0, "left")
        self._mask = inputs["attention_mask"].to(self._device)
        self._positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        self.logits = self._next_logits(inputs["input_ids"].to(self._device))  # for each prompt's next token

    def keep(self, rows: list[int]) -> Tensor:
        """Go on with these rows, which may repeat. Return them as a tensor."""
        chosen = torch.tensor(rows).to(self._device)
        self._cache.reorder_cache(chosen)
        self._mask = self._mask[chosen]
        self._positions = self._positions[chosen, -1:]
        return chosen

    def append(self, tokens: Tensor) -> Tensor:
        """Add a token to each row, and return the logits of the next."""
        self._mask = functional.pad(self._mask, (0, 1), value=1)
        self._positions = self._positions + 1
        return self._next_logits(tokens[:, None])

    def _next_logits(self, tokens: Tensor) -> Tensor:
        optional = {"position_ids": self._positions, "logits_to_keep": 1}
        inputs = {name: value for name, value in optional.items() if name in self._takes}
        inputs["cache" if "cache" in self._takes else "past_key_values"] = self._cache  # transformers has renamed it
        return self._model(input_ids=tokens, attention_mask=self._mask, use_cache=True, **inputs).logits[:, -1]


def sample_with_generate(model: Any, request: SamplingRequest) -> list[Answer]:
    """The plain way, for any model that transformers can generate with. It takes one prompt at a time, unpadded."""
    answers = []
    for prompt, group in itertools.groupby(zip(request.prompts, request.seeds, strict=True), lambda pair: pair[0]):
        answers += _generated(model, prompt, [seed for _, seed in group], request)
    return answers


def _generated(model: Any, prompt: list[int], seeds: list[int], request: SamplingRequest) -> list[Answer]:
    import transformers

    device = next(model.parameters()).device
    keys = as_keys(seeds, device)
    found: list[Tensor] = []

    def choose(_tokens: Tensor, logits: Tensor) -> Tensor:
        tokens, of_tokens = draw(logits[:, : request.vocabulary_size], keys, len(found), request.temperature)
        found.append(of_tokens)
        report_progress()
        return only(tokens, logits)

    inputs = torch.tensor([prompt] * len(seeds)).to(device)
    bare = bare_model(model)
    with ExitStack() as undo:
        undo.callback(setattr, bare, "generation_config", bare.generation_config)
        bare.generation_config = transformers.GenerationConfig()  # the model's own may have penalties
        rows = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=request.max_new_tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=request.stop_tokens or None,
            pad_token_id=0,
            synced_gpus=False,
            logits_processor=[choose],
        )
    answers = []
    for tokens, of_tokens in zip(rows[:, len(prompt) :].tolist(), torch.stack(found, 1).tolist(), strict=True):
        length = next((place + 1 for place, token in enumerate(tokens) if token in request.stop_tokens), len(tokens))
        answers.append(Answer(tokens[:length], of_tokens[:length]))
    return answers


def choose_sampler(model: Any, setup: Setup) -> Sampler:
    """Take the loop with a cache if it gives this model's own log-probabilities on all ranks."""
    try:
        gap = setup.at_own_pace(model, lambda: _trial_gap(model))
        limit = _ROUNDING if setup.dtype == torch.float32 and model.dtype == torch.float32 else _COARSE_ROUNDING
        problem = None if gap <= limit else f"its log-probabilities are off by {gap:.2g}"
    except Exception as error:  # a model with a cache of its own may raise anything
        if is_out_of_memory(error):
            raise
        setup.abandon_pass()
        problem = headline(error)[:200]
    if setup.agree(problem is None):
        return sample_with_cache
    log.warning("sampling is slower than it could be: it goes through `generate`, as a batch failed (%s)", problem)
    return sample_with_generate


def _trial_gap(model: Any) -> float:
    size = min(bare_model(model).config.get_text_config().vocab_size, 1000)
    short, long = ([(3 + length + 7 * place) % size for place in range(length)] for length in (3, 9))
    prompts = [long, long, short, short]
    request = SamplingRequest(
        prompts=prompts, seeds=[1, 2, 3, 4], max_new_tokens=_TRIAL_TOKENS, temperature=1.0, stop_tokens=[]
    )
    gaps = []
    for prompt, answer in list(zip(prompts, sample_with_cache(model, request), strict=True))[1::2]:
        tokens = torch.tensor([prompt + answer.tokens]).to(next(model.parameters()).device)
        logits = model(input_ids=tokens, use_cache=False).logits[0, -_TRIAL_TOKENS - 1 : -1].float()
        expected = -functional.cross_entropy(logits, tokens[0, -_TRIAL_TOKENS:], reduction="none")
        gaps.append((expected.cpu() - torch.tensor(answer.log_probabilities)).abs().mean())
    return float(torch.stack(gaps).max())

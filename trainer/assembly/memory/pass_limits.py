"""The limits of a run's passes: found at its start, kept when it continues, and lowered if memory runs out."""

import logging
from dataclasses import replace
from typing import Any

from trainer.assembly.memory.needs import USABLE, Need, Passes, describe, need_of
from trainer.assembly.memory.sampling import Sampling
from trainer.assembly.memory.workload import Workload
from trainer.assembly.parts import Parts
from trainer.assembly.strategy import as_trained
from trainer.config.schema import Config
from trainer.loader.sampler import BatchSampler, training_sampler
from trainer.loader.split import OpenSplit
from trainer.parallel.blocks import Recomputing
from trainer.storage.files import read_json
from trainer.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_KEY = "micro_batch_tokens"
_CACHE_KEY = "cache_tokens"


class PassLimits:
    """The budget of tokens, and the size above which a pass recomputes its blocks. All ranks hold the same."""

    def __init__(self, workload: Workload, shard_ranks: int, settled: dict[str, Any]) -> None:
        """`settled` has the budget of a run that continues, and is kept up to date."""
        self._longest = workload.longest
        self._ranks = workload.hardware.ranks
        self._settled = settled
        need = _plan(workload, shard_ranks, settled.get(_KEY))
        self._planned = need.passes
        self._has_rollouts = workload.rollouts is not None
        self.cache_tokens = _cache_tokens(need.sampling, settled)  # the most that sampling may hold at once
        self._set_tokens(self._planned.tokens)
        may_recompute = self._planned.recompute_above < float("inf")
        is_ours = may_recompute and not workload.config.model.get("gradient_checkpointing")
        self.recomputing = Recomputing(self._planned.recompute_above) if is_ours else None

    def _set_tokens(self, tokens: int | None) -> None:
        self.tokens = tokens
        if tokens:
            self._settled[_KEY] = tokens

    def applied_to(self, config: Config) -> Config:
        return replace(config, train=replace(config.train, micro_batch_tokens=self.tokens))

    def sampler(self, split: OpenSplit, config: Config) -> BatchSampler:
        longest = None if self._has_rollouts else self._longest  # passes are cut only once the answers are there
        return training_sampler(split, self.applied_to(config).train, config.seed, self._ranks, longest)

    def can_shrink(self, size: int, samples: int) -> bool:
        """Whether a pass of so many tokens and samples could be done in less memory."""
        return samples > 1 or (self.recomputing is not None and size <= self.recomputing.above)

    def shrink(self, size: int) -> None:
        """A pass of `size` tokens has run out of memory."""
        self._set_tokens(max(min(self.tokens or size, size // 2), 1))
        if self.recomputing:
            self.recomputing.above = min(self.recomputing.above, size // 2)

    def shrink_after(self, failure: tuple[int, int] | None, split: OpenSplit, config: Config) -> None:
        """Start below what the last attempt ran out of memory with. `failure` is what `last_failure` gave."""
        if failure is None:
            return
        step, tokens = failure
        self._set_tokens(min(self.tokens or tokens, tokens))
        if self.recomputing:
            self.recomputing.above = min(self.recomputing.above, tokens)
        if self.cache_tokens:
            self.cache_tokens = self._settled[_CACHE_KEY] = max(self.cache_tokens // 2, 1)
            self.shrink(tokens)
        else:
            sampler = self.sampler(split, config)
            self.shrink(max(map(sampler.work, sampler.micro_batches(step - 1))))
        log.info("the last attempt ran out of memory in step %d, so the passes are smaller now", step)

    def describe(self) -> str:
        above = self.recomputing.above if self.recomputing else self._planned.recompute_above
        largest = max(min(self._planned.largest, self.tokens or self._planned.largest), self._longest or 0)
        return describe(Passes(self.tokens, largest, above))


def limit_passes(parts: Parts, workload: Workload, settled: dict[str, Any]) -> PassLimits:
    """Call this once the task has tried the model out. A trial that has failed may leave a pass larger."""
    task = parts.task.built_in
    style = replace(workload.style, logit_width=task.logit_width)
    if task.tuning is None or task.tuning.gave_way:
        style = replace(style, imitate_tuning=None)
    with as_trained(workload.model, workload.config):
        if style != workload.style:
            workload.style = style
            workload.update_activations()
        return PassLimits(workload, parts.shard_ranks, settled)


def _plan(workload: Workload, shard_ranks: int, kept: int | None) -> Need:
    """Other passes would round otherwise, so a run keeps its budget for as long as that fits."""
    strategy = "ddp" if shard_ranks == 1 else "fsdp"
    if kept:
        need = need_of(replace(workload, config=workload.config.with_settled({_KEY: kept})), strategy, shard_ranks)
        if need.total <= workload.hardware.room:
            return need
    return need_of(workload, strategy, shard_ranks)


def _cache_tokens(sampling: Sampling, settled: dict[str, Any]) -> int | None:
    """Other batches of answers would round otherwise, so a run keeps this limit too, unless it is far too high now."""
    if sampling.tokens is None:
        return None
    kept = settled.get(_CACHE_KEY)
    settled[_CACHE_KEY] = kept if kept and kept <= sampling.tokens / USABLE else sampling.tokens
    return settled[_CACHE_KEY]


def last_failure(folder: RunFolder) -> tuple[int, int] | None:
    """If the run's last attempt ran out of memory under a budget, return its step and that budget."""
    failure = read_json(folder.failure)
    tokens = read_json(folder.summary).get("settled", {}).get(_KEY)
    return (failure.get("step") or 1, tokens) if failure.get("kind") == "out_of_memory" and tokens else None

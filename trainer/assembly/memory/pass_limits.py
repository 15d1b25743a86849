"""The limits of a run's passes: found at its start, kept when it continues, and lowered if memory runs out."""

import logging
from dataclasses import replace
from typing import Any

from trainer.assembly.memory.needs import Passes, describe, need_of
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


class PassLimits:
    """The budget of tokens, and the size above which a pass recomputes its blocks. All ranks hold the same."""

    def __init__(self, workload: Workload, shard_ranks: int, settled: dict[str, Any]) -> None:
        """`settled` has the budget of a run that continues, and is kept up to date."""
        self._longest = workload.longest
        self._ranks = workload.hardware.ranks
        self._settled = settled
        self._planned = _plan(workload, shard_ranks, settled.get(_KEY))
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
        return training_sampler(split, self.applied_to(config).train, config.seed, self._ranks, self._longest)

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


def _plan(workload: Workload, shard_ranks: int, kept: int | None) -> Passes:
    """Other passes would round otherwise, so a run keeps its budget for as long as that fits."""
    strategy = "ddp" if shard_ranks == 1 else "fsdp"
    if kept:
        need = need_of(replace(workload, config=workload.config.with_settled({_KEY: kept})), strategy, shard_ranks)
        if need.total <= workload.hardware.room:
            return need.passes
    return need_of(workload, strategy, shard_ranks).passes


def last_failure(folder: RunFolder) -> tuple[int, int] | None:
    """If the run's last attempt ran out of memory under a budget, return its step and that budget."""
    failure = read_json(folder.failure)
    tokens = read_json(folder.summary).get("settled", {}).get(_KEY)
    return (failure.get("step") or 1, tokens) if failure.get("kind") == "out_of_memory" and tokens else None

"""The model and the task that a command works with."""

import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from trainer.assembly.data import open_split
from trainer.assembly.task import BoundTask
from trainer.config.job import Job
from trainer.config.targets import build
from trainer.errors import UserError
from trainer.given import TARGET
from trainer.interfaces.phases import as_task
from trainer.interfaces.source import BuiltInSource
from trainer.loader.split import OpenSplit, unchanged
from trainer.optim.groups import named_parameters
from trainer.parallel.sharding import Sharding
from trainer.protocols import DataInfo

log = logging.getLogger(__name__)


@dataclass
class Parts:
    """A model and its task, with what is known of their data. Every command works on these."""

    info: DataInfo
    model: nn.Module
    task: BoundTask
    # How many ranks share one copy of the model. It is sharded when it is placed on its device.
    shard_ranks: int = field(default=1, kw_only=True)
    sharding: Sharding | None = field(default=None, kw_only=True)
    gathers_once: bool = field(default=False, kw_only=True)  # a rank has room for the whole model while it generates

    def parameters(self) -> dict[str, nn.Parameter]:
        fixed = {parameter for module in self.task.frozen.values() for parameter in module.parameters()}
        return {name: p for name, p in named_parameters(self.model, self.task.trainable).items() if p not in fixed}

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.parameters().items() if value.requires_grad}

    def held(self) -> dict[str, nn.Parameter]:
        """Return the parameters that a plain task refers to and has not frozen. They are saved, and never trained."""
        own = set(self.parameters().values())
        return {name: p for name, p in self.task.module.named_parameters() if p.requires_grad and p not in own}

    @property
    def modules(self) -> nn.Module:
        """The model, and the task if it has parameters or buffers."""
        return nn.ModuleList([self.model, *([self.task.module] if self.task.saved else [])])

    def arranger(self) -> Callable[[Any], Any]:
        """Return what turns a batch on the host into the form that the task wants. A subclass gets it as it is."""
        if self.task.is_users:
            return unchanged
        return functools.partial(self.task.built_in.arrange, model=self.model)

    @property
    def calls_collectives(self) -> bool:
        """Whether the task or a module says that it does."""
        return any(getattr(member, "equal_passes", False) for member in (self.task.source, *self.model.modules()))

    @property
    def equal_passes(self) -> bool:
        return self.shard_ranks > 1 or self.calls_collectives


def build_task(job: Job, info: DataInfo) -> BoundTask:
    node = dict(job.config.task)
    rewards = node.get("rewards")
    if isinstance(rewards, dict) and rewards.get("_target_") == TARGET:  # the run keeps them as a pickle
        is_needed = job.config.command not in ("predict", "export", "estimate")
        node["rewards"] = {**rewards, "run_dir": job.config.run.dir} if is_needed else None
    task = build("task", node, job.given, info=info, run_dir=job.config.run.dir)
    task = as_task(task)
    if not callable(task):
        raise UserError(f"task._target_={job.config.task['_target_']} cannot be called as task(model, batch, state).")
    return BoundTask.of(task)


def build_named(job: Job, section: str) -> dict[str, Any]:
    """Build the hooks or the metrics."""
    built = {}
    for name, node in getattr(job.config, section).items():
        if node["_target_"] == TARGET and node["name"] not in job.given.objects:
            log.info("changed: %s was given to an earlier Python call, and this one goes without it", node["name"])
        else:
            built[name] = build(f"{section}.{name}", node, job.given)
    return built


def open_splits(source: BuiltInSource, names: Iterable[str], info: DataInfo) -> dict[str, OpenSplit]:
    """Open those of the named splits that the data has."""
    opened = {name: open_split(source, name, info) for name in names}
    return {name: split for name, split in opened.items() if split is not None}

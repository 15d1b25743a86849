"""A job: one checked config, and the folder that it runs in."""

import functools
from dataclasses import dataclass, field
from typing import Any

from omegaconf import OmegaConf

from trainer.config.schema import Config
from trainer.given import Given
from trainer.storage.run_folder import RunFolder

Tree = dict[str, Any]


@dataclass
class Job:
    name: str  # its swept overrides
    config: Config
    tree: Tree  # the same config as plain values, with only the keys that apply
    saved: Tree | None  # the config of the run that the folder holds
    overrides: dict[str, Any]  # the keys that the caller set
    swept: list[str]  # those of them that vary within a sweep
    given: Given = field(default_factory=Given)
    left_behind: dict[str, Any] = field(default_factory=dict)  # the recipe's values that another optimizer replaced

    @functools.cached_property  # cached, since the object holds the folder's lock
    def folder(self) -> RunFolder | None:
        return RunFolder(self.config.run.dir) if self.config.run.dir else None

    @functools.cached_property
    def config_text(self) -> str:
        return OmegaConf.to_yaml(self.tree)

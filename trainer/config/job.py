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
    """One command with its checked config. A sweep is a list of jobs."""

    name: str  # its swept overrides
    config: Config
    tree: Tree  # the same config as it is stored: plain values, only the keys that apply, and no secrets
    saved: Tree | None  # the config of the run that the folder holds
    overrides: dict[str, Any]  # the keys that the caller set
    swept: list[str]  # those of them that vary within a sweep
    given: Given = field(default_factory=Given)
    suited: list[str] = field(default_factory=list)  # the keys whose defaults were suited to the model

    @functools.cached_property  # cached, since the object holds the folder's lock
    def folder(self) -> RunFolder | None:
        return RunFolder(self.config.run.dir) if self.config.run.dir else None

    @functools.cached_property
    def config_text(self) -> str:
        return OmegaConf.to_yaml(self.tree)

    def set_rates(self, rates: dict[str, float]) -> None:
        """Put these keys of the optimizer in place of a default rate. The run stores them as if they were typed."""
        for key, value in rates.items():
            setattr(self.config.optimizer, key, value)
            self.tree["optimizer"][key] = value
            self.suited.append(f"optimizer.{key}")
        vars(self).pop("config_text", None)

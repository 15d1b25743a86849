"""Hydra's flags and override grammar, parsed into one job or the jobs of a sweep."""

import argparse
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from hydra.errors import HydraException

from trainer.config.environment import without_secrets
from trainer.errors import UserError
from trainer.given import REWARDS, TARGET, Given

_HYDRA_ONLY_FLAGS = ("--hydra-help", "--info", "-i", "--version", "--shell-completion", "-sc")


@dataclass(frozen=True)
class Setting:
    """One override. `prefix` is "", "+", "++" or "~"."""

    prefix: str
    key: str
    value: Any
    swept: bool = False
    implied: bool = False  # by an object of a Python call, and not typed

    @property
    def stored_value(self) -> Any:
        return without_secrets(self.value, self.key)


@dataclass(frozen=True)
class Arguments:
    """A command line, or the overrides and objects of a Python call."""

    overrides: tuple[list[Setting], ...]  # for each override, the values that it takes
    config_dirs: tuple[str, ...]
    config_path: str | None
    config_name: str
    multirun: bool
    show: str | None
    resolve: bool
    package: str | None
    # Help and the like, which Hydra itself prints.
    for_hydra: bool
    given: Given  # the objects of a Python call

    def jobs(self) -> list[tuple[str, list[Setting]]]:
        """Each job's name (its swept overrides) and its settings."""
        swept = [len(values) > 1 for values in self.overrides]
        if any(swept) and not self.multirun:
            raise UserError(
                f"{self.overrides[swept.index(True)][0].key} has several values. Add --multirun for a sweep, "
                "write [a,b] for a list, or quote text that has a comma: \"key='a,b'\"."
            )
        for values in itertools.compress(self.overrides, swept):
            if len({str(each.stored_value) for each in values}) < len({str(each.value) for each in values}):
                raise UserError(f"{values[0].key} cannot be swept over secrets, as its values name the jobs' folders.")
        return [
            (",".join(f"{s.key}={s.stored_value}" for s in itertools.compress(settings, swept)), list(settings))
            for settings in itertools.product(*self.overrides)
        ]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. Settings are written key=value; see --help.")


def parse(argv: list[str], given: Given | None = None) -> Arguments:
    given = given or Given()
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    parser.add_argument("--run", "-r", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd", action="append", default=[])
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-name", "-cn", default="config")
    hydra_only = any(word in _HYDRA_ONLY_FLAGS for word in argv)
    flags = parser.parse_intermixed_args([] if hydra_only else [word for word in argv if word != "--"])
    for folder in filter(None, [*flags.config_dir, flags.config_path]):
        if not Path(folder).expanduser().is_dir():
            raise UserError(f"the config folder {folder} does not exist. Check --config-dir.")
    return Arguments(
        overrides=(
            *([setting] for setting in _recording(given)),
            *map(_parse_override, flags.overrides),
        ),
        config_dirs=tuple(str(Path(folder).expanduser().resolve()) for folder in flags.config_dir),
        config_path=flags.config_path and str(Path(flags.config_path).expanduser().resolve()),
        config_name=flags.config_name,
        multirun=flags.multirun,
        show=flags.cfg,
        resolve=flags.resolve,
        package=flags.package,
        for_hydra=hydra_only or flags.help or flags.cfg in ("hydra", "all"),
        given=given,
    )


def _recording(given: Given) -> Iterator[Setting]:
    """Yield the settings that record in the config which parts were passed as Python objects."""
    for group in ("model", "data", "task"):
        if any(key.split(".")[0] == group for key in given.objects.keys() - {REWARDS}):
            yield Setting("", group, "custom", implied=True)
    for key in given.objects:
        node = {"_target_": TARGET, "name": key, "run_dir": None}
        (section, _, name) = key.partition(".")
        if section == "metrics":  # a metric's name may hold a dot, as f0.5 does
            yield Setting("++", section, {name: node})
        elif key == REWARDS:  # it may replace a list
            yield Setting("++", key, node)
        else:
            yield from (Setting("++", f"{key}.{name}", value) for name, value in node.items())


def _parse_override(line: str) -> list[Setting]:
    parts = re.fullmatch(r"(\+{0,2})([\w./@]+)=(.+)", line, re.DOTALL)
    prefix, key, value = parts.groups() if parts else ("", "", "")
    # A path or a prompt is taken as typed: 007 is not a number there, and a comma does not start a sweep.
    if key in ("run.dir", "input", "output") and value != "null" and value[0] not in "'\"":
        return [Setting(prefix, key, value)]
    try:
        return _settings_of(OverridesParser.create().parse_override(line))
    except HydraException:
        if parts and (key == "input" or not re.match(r"['\"\[{]|\w+\(", value)):
            return [Setting(prefix, key, value)]  # text that Hydra's grammar rejects, such as é or =
        raise UserError(f"cannot read the override {line}. Write key=value, with brackets and quotes closed.") from None


def _settings_of(override: Override) -> list[Setting]:
    prefixes = {"~": override.is_delete(), "++": override.is_force_add(), "+": override.is_add()}
    prefix = next((sign for sign, is_used in prefixes.items() if is_used), "")
    key = override.key_or_group
    if key == "hydra/launcher" and override.value() != "basic":
        raise UserError(
            f"{override.input_line} cannot work here: a launcher plug-in starts processes of its own, and "
            "torchrun has already started the ranks. Leave it out; --multirun runs each job on all ranks."
        )
    if re.match(r"hydra\b", key) and key not in ("hydra/launcher", "hydra.searchpath"):
        raise UserError(
            f"{override.input_line} has no effect here: all ranks share one folder and one order of jobs. "
            "Name the folder with run.dir, and sweep with --multirun key=a,b."
        )
    if not override.is_sweep_override():
        return [Setting(prefix, key, override.value())]
    if not override.is_discrete_sweep() or re.search(r"=\s*glob\(", override.input_line or ""):
        raise UserError(f"{override.input_line} cannot be swept. List the values: {key}=a,b or range(1,4).")
    return [Setting(prefix, key, _plain(value), swept=True) for value in override.sweep_iterator()]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value

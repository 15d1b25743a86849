"""Builds a job's config: a recipe or a saved config, then swapped groups, then single values.

Hydra composes the groups. The values are applied here, so that they work alike on a recipe and on a saved run.
"""

import copy
import dataclasses
import functools
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import hydra
import hydra.version
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.job import Tree
from trainer.config.options import CONFIG_DIR, is_option
from trainer.config.overrides import Arguments, Setting
from trainer.config.schema import GROUPS, Config, flatten
from trainer.errors import UserError, suggest

# Placed at the top level by the defaults list, a user's experiment needs no `# @package` header.
EXPERIMENT = "experiment@_global_"
_DEFAULTS = {k: v for k, v in dataclasses.asdict(Config()).items() if k not in (*GROUPS, "choices", "targets")}
_OF_ANY_OPTIMIZER = ("freeze", "unfreeze", "layer_decay", "decay_norms_and_biases", "decay_epochs")
_OF_ONE_KIND = ("lr", "head_lr", "groups", "weight_decay")
_FROM_THE_START = ("train", "doctor", "verify", "find_lr")  # the commands that begin with the run's initial weights

ConfigStore.instance().store(name="schema_defaults", node=_DEFAULTS)


def compose(arguments: Arguments, settings: list[Setting], saved: Tree | None = None) -> Tree:
    """Return the job's config, with interpolations unresolved."""
    chosen = {s.key: "null" if s.value is None else str(s.value) for s in settings if _picks_option(s)}
    search = [path for s in settings if s.key == "hydra.searchpath" for path in s.value]
    search += [f"file://{folder}" for folder in arguments.config_dirs]
    if arguments.config_path:
        search.append(f"file://{CONFIG_DIR}")
    from_files = functools.partial(
        _from_files, arguments.config_path or str(CONFIG_DIR), arguments.config_name, tuple(search)
    )
    experiment = chosen.pop("experiment", None)
    if saved is None:
        choice = f"~{EXPERIMENT}" if experiment == "null" else f"{EXPERIMENT}={experiment}"
        tree = copy.deepcopy(from_files((choice,) if experiment else ()))
    else:
        tree = _recall(saved, experiment, settings)
    if _reads_given_chats(tree, settings):
        del chosen["data"]
    swapped = {group: option for group, option in chosen.items() if tree["choices"].get(group) != option}
    recipes_optimizer = tree["optimizer"]
    if swapped:
        # Composed without the experiment, whose keys for the old option would be stale.
        options = sorted(f"{group}={name}" for group, name in swapped.items())  # any order is then composed once
        plain = from_files((f"~{EXPERIMENT}", *options))
        tree.update({group: copy.deepcopy(plain[group]) for group in swapped})
        tree["choices"].update(swapped)
    for setting in settings:
        if not _picks_option(setting) and not setting.key.startswith("hydra"):
            _apply(tree, setting, lenient=saved is not None)
    if isinstance(tree.get("optimizer"), dict):
        if "optimizer" in swapped and experiment and saved is None:
            _keep_tuning(recipes_optimizer, tree["optimizer"], {setting.key for setting in settings})
        _open_default_rate(tree, is_new=saved is None)
    return tree


def _keep_tuning(recipes: Tree, chosen: Tree, typed: set[str]) -> None:
    """Give another optimizer the recipe's settings. The rates of SGD and of adaptive ones do not carry over."""
    kinds = {"sgd" in str(each.get("_target_", each.get("name"))).lower() for each in (recipes, chosen)}
    keys = [*_OF_ANY_OPTIMIZER, *(_OF_ONE_KIND if len(kinds) == 1 else ())]
    if "optimizer.lr" in typed and "head_lr" in keys:
        keys.remove("head_lr")
    for key in keys:
        if key in recipes and f"optimizer.{key}" not in typed:
            chosen[key] = recipes[key]


def _open_default_rate(tree: Tree, is_new: bool) -> None:
    """A YAML file marks a rate that the trainer may suit to the model by writing `default(0.01)`."""
    found = re.fullmatch(r"default\(([\d.e-]+)\)", str(tree["optimizer"].get("lr")))
    tree["choices"].pop("lr", None)
    if found:
        tree["optimizer"]["lr"] = float(found[1])
    if found and is_new:
        tree["choices"]["lr"] = "default"


def _reads_given_chats(tree: Tree, settings: list[Setting]) -> bool:
    """Whether the recipe's chat source reads the datasets of a Python call. Any other source gives way to them."""
    choices = [setting for setting in settings if setting.key == "data" and _picks_option(setting)]
    is_chats = is_option("data", tree["data"], "chats")
    return is_chats and bool(choices) and choices[-1].implied


def _picks_option(setting: Setting) -> bool:
    is_group = setting.key in (*GROUPS, "experiment")
    if is_group and setting.prefix != "~" and not isinstance(setting.value, dict):
        if not re.fullmatch(r"[\w./-]+", str(setting.value)):
            raise UserError(f"{setting.key}={setting.value} is not the name of an option. See --help.")
        return True
    return False


def _recall(saved: Tree, experiment: str | None, settings: list[Setting]) -> Tree:
    saved = copy.deepcopy(saved)
    tree = {**copy.deepcopy(_DEFAULTS), "choices": {}, **saved, "input": None, "output": None}
    for section, defaults in _DEFAULTS.items():
        if isinstance(defaults, dict) and isinstance(tree[section], dict):
            tree[section] = {**copy.deepcopy(defaults), **saved.get(section, {})}
    was = tree["choices"].get("experiment") or "null"
    if experiment not in (None, was):
        raise UserError(
            f"run.dir holds a run of experiment={was}, which cannot become experiment={experiment}. "
            "Name another run.dir."
        )
    if any(s.key == "command" and s.value not in _FROM_THE_START for s in settings):
        tree["weights"] = None  # the stored key names the initial weights, not the trained ones
    return tree


@functools.cache
def _from_files(folder: str, name: str, search: tuple[str, ...], overrides: tuple[str, ...]) -> Tree:
    search_override = "hydra.searchpath=[" + ",".join(_quoted(path) for path in search) + "]"
    try:
        with (
            warnings.catch_warnings(),
            _callers_hydra_set_aside(),
            hydra.initialize_config_dir(folder, version_base="1.3"),
        ):
            warnings.simplefilter("ignore")
            composed = hydra.compose(name, [search_override, *overrides], return_hydra_config=True)
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or name).rpartition("/")
        hint = suggest(option, error.options) if error.options else "Check --config-dir and --config-name."
        raise UserError(f"there is no {group or 'config'} named {option}. {hint}") from None
    except (yaml.YAMLError, UnicodeDecodeError, HydraException, OmegaConfBaseException, ValueError, OSError) as error:
        remedy = "Save it as UTF-8." if isinstance(error, UnicodeDecodeError) else "Correct the YAML file."
        what = " ".join(word for word in overrides if word[0] != "~").replace(EXPERIMENT, "experiment") or name
        raise UserError(f"cannot load the config for {what}: {' '.join(str(error).split())}. {remedy}") from None
    choices = composed.hydra.runtime.choices
    tree: Any = OmegaConf.to_container(composed)
    del tree["hydra"]
    tree["choices"] = {"experiment": choices.get(EXPERIMENT), **{g: choices.get(g) for g in GROUPS}}
    return tree


@contextmanager
def _callers_hydra_set_aside() -> Iterator[None]:
    """A script that calls `fit` may be a Hydra app itself, and Hydra keeps its state in singletons."""
    callers = GlobalHydra.instance().hydra
    base = hydra.version.getbase()
    job_name = JobRuntime().conf.get("name")
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        if callers:
            GlobalHydra.instance().hydra = callers
            hydra.version.setbase(str(base))
            JobRuntime().set("name", job_name)


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"


def _apply(tree: Tree, setting: Setting, lenient: bool) -> None:
    """Apply an override as Hydra does. `+` and `~` may repeat, so the command that starts a run can continue it."""
    *parents, leaf = setting.key.split(".")
    if setting.key.startswith("choices"):
        raise UserError(f"{setting.key} is a record, not a setting. Choose an option with {leaf}=NAME.")
    node: Any = tree
    for name in parents:
        if setting.prefix.startswith("+") and isinstance(node, dict) and node.get(name) is None:
            node[name] = {}
        node = node[_slot(node, name)] if _has(node, name) else None
    if _has(node, leaf):
        slot = _slot(node, leaf)
        if setting.prefix == "~":
            del node[slot]
        elif isinstance(node[slot], dict) and isinstance(setting.value, dict):
            node[slot].update(setting.value)
        else:
            node[slot] = setting.value
    elif setting.prefix.startswith("+") and isinstance(node, dict):
        node[leaf] = setting.value
    elif not (setting.prefix == "~" and lenient):
        hint = suggest(setting.key, [*flatten(tree), *GROUPS, "experiment"])
        hint = hint if hint.startswith("Did") else "--cfg job lists the keys."
        if parents and parents[0] in (*GROUPS, "metrics", "hooks"):
            hint += f" To pass a new argument to the {parents[0]}, write +{setting.key}=..."
        raise UserError(f"unknown key {setting.key}. {hint}")


def _has(node: Any, name: str) -> bool:
    if isinstance(node, list):
        return name.isdigit() and int(name) < len(node)
    return isinstance(node, dict) and name in node


def _slot(node: Any, name: str) -> Any:
    return int(name) if isinstance(node, list) else name

"""Turns a composed tree of plain values into the typed Config."""

import copy
import dataclasses
import functools
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import BooleanNode, IntegerNode, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.composition import CONFIG_DIR, Tree
from trainer.config.environment import with_variables_kept
from trainer.config.options import is_built_in, is_hub_model, is_option
from trainer.config.schema import SPLITS, Config, flatten, is_url, named_sets
from trainer.config.value_checks import check
from trainer.errors import UserError, first_line, suggest
from trainer.secrecy import OWN_PREFIX

# The schema cannot type these, as they may be auto. A value from the environment is a text, and must be converted.
_AUTO_OR: dict[str, dict[str, Any]] = {
    "train": {"batch_size": IntegerNode, "micro_batch_tokens": IntegerNode, "activation_checkpointing": BooleanNode},
    "distributed": {"sync_batchnorm": BooleanNode},
}


def resolve(tree: Tree) -> Tree:
    """Fill in interpolations, and make paths absolute."""
    resolved: Any = _interpolated(tree) if "${" in repr(tree) else copy.deepcopy(tree)  # OmegaConf is slow
    if isinstance(resolved.get("data"), dict):
        _resolve_paths(resolved["data"])
    if isinstance(resolved.get("run"), dict) and resolved["run"].get("mirror"):
        resolved["run"]["mirror"] = str(resolved["run"]["mirror"]).rstrip("/")
    model = resolved.get("model")
    if isinstance(model, dict) and is_hub_model(model) and "name" in model:
        _resolve_model(model)
    task = resolved.get("task")
    if isinstance(task, dict) and is_option("task", task):
        task.update({key: _absolute_if_folder(task[key]) for key in ("teacher", "rewards") if key in task})
    return resolved


def _resolve_model(model: Tree) -> None:
    for key in ("name", "tokenizer"):
        if model.get(key) and os.path.exists(os.path.expanduser(str(model[key]))):
            model[key] = _absolute(model[key])
    if os.path.isfile(str(model["name"])):  # a config has no weights
        model["pretrained"] = False


def _absolute_if_folder(name: Any) -> Any:
    """Any other name is that of a model on the hub, or of a function."""
    if isinstance(name, list):
        return list(map(_absolute_if_folder, name))
    return _absolute(name) if os.path.isdir(os.path.expanduser(str(name))) else name


def _resolve_paths(data: Tree) -> None:
    for split in SPLITS:
        if sets := named_sets(data, split):
            data[split] = sets
    keys = ("root", *SPLITS, "chat_template") if is_built_in(data) else ("root",)
    data.update({key: _absolute(data[key]) for key in keys if data.get(key) is not None})


def _interpolated(tree: Tree) -> Any:
    try:
        return OmegaConf.to_container(OmegaConf.create(with_variables_kept(tree)), resolve=True)
    except OmegaConfBaseException as error:
        if OWN_PREFIX in first_line(error):
            raise UserError(f"{error.full_key} has a secret, which no run stores. Give the key again.") from None
        raise UserError(f"cannot resolve {error.full_key}: {first_line(error)}. Check its ${{...}}.") from None


def _absolute(value: Any) -> Any:
    if isinstance(value, dict):
        return value if "_target_" in value else {name: _absolute(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    return value if value == "???" or is_url(value) else os.path.abspath(os.path.expanduser(str(value)))


def to_config(tree: Tree) -> Config:
    whole = tree
    (tree, targets) = _without_targets(tree)
    _check_keys(tree, Config(), "")
    for key, value in flatten(whole).items():
        # With pretrained weights alone, these commands open no data.
        if value == "???" and not (key == "data.root" and tree["command"] in ("predict", "export", "estimate")):
            raise UserError(f"{key} has no value. Give it one: {key}=...")
    typed = {key: value for key, value in tree.items() if key not in ("model", "data", "task", "metrics", "hooks")}
    config = _typed_config(typed)
    for group in ("model", "data", "task"):
        if not isinstance(tree.get(group), dict) or "_target_" not in tree[group]:
            raise UserError(f"{group}._target_ is missing. Choose an option with {group}=NAME; see --help.")
        setattr(config, group, tree[group])
    for section in ("metrics", "hooks"):
        setattr(config, section, {name: node for name, node in (tree.get(section) or {}).items() if node is not None})
        for name, node in getattr(config, section).items():
            if not isinstance(node, dict) or "_target_" not in node:
                raise UserError(f"{section}.{name} has no target. Give it one: +{section}.{name}._target_=module.Name")
    config.targets = targets
    check(config)
    _check_keys_apply(tree, "optimizer", config.optimizer.name)
    _check_keys_apply(tree, "schedule", config.schedule.name)
    return config


def _typed_config(tree: Tree) -> Config:
    members = {name: _typed(name, json.dumps(value, default=str)) for name, value in tree.items()}
    return Config(**copy.deepcopy(members))


@functools.lru_cache(256)  # OmegaConf is slow, and most sections are the same at each check and for each job
def _typed(name: str, as_json: str) -> Any:
    """Return a section or a top-level key of the Config."""
    try:
        holder = OmegaConf.to_object(OmegaConf.merge(_schema_of(name), {name: json.loads(as_json)}))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'a key'} has a bad value: {first_line(error)}.") from None
    member = getattr(holder, name)
    for key, node in _AUTO_OR.get(name, {}).items():
        with suppress(OmegaConfBaseException):  # the checks refuse what is neither auto nor of this type
            setattr(member, key, OmegaConf.create({key: node(getattr(member, key))})[key])
    return member


@functools.cache
def _schema_of(name: str) -> Any:
    (declared,) = (field for field in dataclasses.fields(Config) if field.name == name)
    holder = dataclasses.make_dataclass("Config", [(name, declared.type, copy.copy(declared))])
    return OmegaConf.structured(holder)


def _without_targets(tree: Tree) -> tuple[Tree, Tree]:
    """Split a custom optimizer's or schedule's section into our own keys, and its target with the arguments."""
    tree = dict(tree)
    targets = {}
    for group in ("optimizer", "schedule"):
        section = tree.get(group)
        if isinstance(section, dict) and section.get("name") == "custom":
            ours = _keys_of(group, "custom").keys() - {"_target_"}
            targets[group] = {key: value for key, value in section.items() if key not in ours}
            tree[group] = {key: value for key, value in section.items() if key in ours}
    return tree, targets


@functools.cache
def _keys_of(group: str, name: str) -> Tree:
    return yaml.safe_load(Path(CONFIG_DIR, group, f"{name}.yaml").read_text())


def _check_keys(node: Any, defaults: Any, prefix: str) -> None:
    if not isinstance(node, dict):
        raise UserError(f"{prefix[:-1]} is a section, not a value. Set one of its keys: {prefix}KEY=...")
    for key, value in node.items():
        if key not in vars(defaults):
            known = [prefix + name for name in vars(defaults)]
            raise UserError(f"unknown key {prefix}{key}. {suggest(f'{prefix}{key}', known)}")
        default = getattr(defaults, key)
        if dataclasses.is_dataclass(default):
            _check_keys(value, default, f"{prefix}{key}.")
        elif isinstance(default, list) and not isinstance(value, list):
            raise UserError(f"{prefix}{key}={value} is not valid: it must be a list, such as [{value}].")


def _check_keys_apply(tree: Tree, group: str, name: str) -> None:
    """Refuse keys that the chosen option does not read. Its YAML file lists those that it does."""
    applicable = _keys_of(group, name)
    defaults = dataclasses.asdict(getattr(Config(), group))
    for key, value in tree.get(group, {}).items():
        if key not in applicable and value != defaults[key]:
            raise UserError(f"{group}.{key} means nothing to {group}={name}. Leave it out.")

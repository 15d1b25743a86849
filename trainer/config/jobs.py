"""Turns the arguments into jobs, each with its folder and the config that is saved there."""

import copy
import functools
import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from trainer.config.composition import Tree, compose
from trainer.config.environment import without_secrets
from trainer.config.job import Job
from trainer.config.options import is_hub_model
from trainer.config.overrides import Arguments, Setting
from trainer.config.relocation import relocated
from trainer.config.schema import GROUPS, flatten, is_url, require_local
from trainer.config.validation import resolve, to_config
from trainer.errors import UserError, first_line
from trainer.given import REWARDS, TARGET, Given
from trainer.migrations import migrated_config
from trainer.secrecy import with_stars_for_unset
from trainer.storage.files import open_text, read_json
from trainer.storage.run_folder import RunFolder

_RECORDED = ("_target_", "name", "run_dir")  # the keys that stand for an object of a Python call
# A model has learned to expect these, so a job that starts from it keeps them unless it sets its own.
_INHERITED = (
    "data.prefix",
    "data.source_language",
    "data.target_language",
    "data.query_prompt",
    "data.document_prompt",
    "task.pooling",
)


def named_folder(arguments: Arguments, settings: list[Setting]) -> str | None:
    """Return run.dir as the command line or the experiment's file gives it."""
    given = [setting.value for setting in settings if setting.key == "run.dir"]
    if given and "${" not in str(given[-1]):
        folder = given[-1]
    else:
        run = resolve(compose(arguments, settings)).get("run")
        folder = (run.get("dir") or None) if isinstance(run, dict) else None
    require_local("run.dir", folder)
    return None if folder is None else str(folder)


def named_mirror(arguments: Arguments, settings: list[Setting], folder: str | None) -> str | None:
    """Return run.mirror as the command line gives it, or for a folder without a run, as the experiment's file does."""
    given = [setting.value for setting in settings if setting.key == "run.mirror"]
    if not given and not (folder and RunFolder(folder).holds_run()):
        with suppress(UserError):  # the job reports it, unless the run's config makes sense of the overrides
            run = compose(arguments, settings).get("run")
            given = [run.get("mirror")] if isinstance(run, dict) else []
    return resolve({"run": {"mirror": given[-1]}})["run"]["mirror"] if given and given[-1] else None


def job_folder(root: str | None, name: str, in_sweep: bool) -> str | None:
    if root is None or not in_sweep:
        return root
    if RunFolder(root).holds_run():
        raise UserError(f"run.dir={root} holds a single run, and a sweep needs a folder of its own. Name another.")
    safe = re.sub(r"[^\w.,=+\[\]-]", "_", name.replace(", ", ","))
    if safe != name.replace(", ", ",") or len(safe.encode()) > 200:
        safe = f"{safe.encode()[:200].decode(errors='ignore')}-{digest(name)}"  # distinct jobs stay distinct
    return os.path.join(root, safe or "job")


def read_saved_config(folder: str | None) -> str | None:
    if folder is None or not RunFolder(folder).holds_run():
        return None
    path = RunFolder(folder).config
    try:
        with open_text(path) as file:
            text = file.read()
        tree = parse_yaml(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(
            f"cannot read {path}: {' '.join(str(error).split()) or first_line(error)}. Repair it."
        ) from None
    if not isinstance(tree, dict) or not {"model", "data", "train"} <= tree.keys():
        raise UserError(f"{path} is not the config of a run. Restore it, or name another run.dir.")
    return text


def saved_tree(text: str | None, folder: str | None) -> Tree | None:
    """Return the config that the run's folder holds, in today's keys and with the paths of today's place."""
    if text is None or folder is None:
        return None
    return relocated(migrated_config(parse_yaml(text)), str(RunFolder(folder).path))


def job_tree(arguments: Arguments, settings: list[Setting], folder: str | None, saved_text: str | None) -> Tree:
    saved = saved_tree(saved_text, folder)
    tree = compose(arguments, settings, saved)
    # A model's folder is stored as an absolute path. `resolve` makes it absolute only while the folder exists.
    model = tree.get("model")
    if saved and isinstance(model, dict) and is_hub_model(model):
        named = os.path.abspath(os.path.expanduser(str(model.get("name"))))
        model["name"] = named if named == saved["model"].get("name") else model.get("name")
    if saved and is_url(saved.get("weights")) and tree.get("weights") == saved["weights"]:
        tree["weights"] = with_stars_for_unset(tree["weights"])  # a run that has begun needs no signature for them
    if isinstance(tree["run"], dict):
        tree["run"]["dir"] = folder and str(RunFolder(folder).path)
    return tree


def resolved_tree(tree: Tree, settings: list[Setting], saved_text: str | None) -> Tree:
    """Resolve the config, and let a new job inherit from the run that it starts from. Only rank 0 calls this."""
    resolved = resolve(tree)
    if saved_text is not None:
        return resolved
    typed = {setting.key for setting in settings}
    earlier = _config_of_start(resolved)
    for key in _INHERITED:
        section, name = key.split(".")
        own = resolved.get(section)
        is_unset = isinstance(own, dict) and name in own and own[name] in (None, "") and key not in typed
        if is_unset and earlier.get(key) is not None:
            if "${" in str(earlier[key]):  # another's folder must not read this job's environment
                raise UserError(f"the run that this job starts from has {key}={earlier[key]}. Set that key yourself.")
            resolved[section][name] = earlier[key]
    return resolved


def _config_of_start(tree: Tree) -> dict[str, Any]:
    """Return the flat config of the run that weights= or model.name names, or what an export keeps of it."""
    model = tree.get("model")
    if not isinstance(model, dict) or not is_hub_model(model):
        return {}
    places = [Path(str(model.get("name")))]
    if tree.get("weights"):
        weights = Path(str(tree["weights"])).expanduser().absolute()
        places = [weights, weights.parent, weights.parent.parent, *places]  # as in RUN/checkpoints/best.pt
    for place in filter(os.path.isdir, places):
        if text := read_saved_config(str(place)):
            return flatten(parse_yaml(text))
        if described := read_json(place / "ddp_trainer.json"):
            return {"data.prefix": described.get("prefix")}  # its tokenizer and its modules have the rest
    return {}


def make_job(name: str, settings: list[Setting], tree: Tree, saved_text: str | None, arguments: Arguments) -> Job:
    """Build a job from `tree`, whose interpolations must already be resolved."""
    overrides = {setting.key: setting.stored_value for setting in settings}
    swept = [setting.key for setting in settings if setting.swept]
    stray = [key for key in ("input", "output") if overrides.get(key)]
    if stray and tree.get("command") == "train":
        raise UserError(
            f"{stray[0]}= means nothing to training. Add command=predict, evaluate or export, or leave it out."
        )
    kept = {setting.key: setting.value for setting in settings if setting.prefix != "~"}
    _refuse_settings_of_objects(flatten(tree), kept, arguments.given)
    saved = saved_tree(saved_text, tree["run"].get("dir") if isinstance(tree["run"], dict) else None)
    stored = without_secrets(tree)
    return Job(name, to_config(tree), stored, saved, overrides, swept, arguments.given)


def _refuse_settings_of_objects(flat: dict[str, Any], overrides: dict[str, Any], given: Given) -> None:
    """An object that a Python call passes is used as it is, so a setting for it would have no effect."""
    passed = {key.removesuffix("._target_") for key, value in flat.items() if value == TARGET} | given.objects.keys()
    for part in passed:
        group = part.partition(".")[0]
        stray = [key for key in overrides if key.startswith(f"{part}.") and key[len(part) + 1 :] not in _RECORDED]
        if (
            part in given.objects.keys() - {REWARDS}
            and group in GROUPS
            and overrides.get(group) not in ("custom", "chats")
        ):
            stray.append(group)
        if part in given.objects and flat.get(f"{part}._target_") != TARGET:
            stray.append(part if part == REWARDS else f"{part}._target_")
        if stray:
            raise UserError(f"{stray[0]} has no effect, since {part} is an object of a Python call. Leave it out.")


def parse_yaml(text: str | None) -> Any:
    return None if text is None else copy.deepcopy(_parsed(text))


@functools.lru_cache(4)  # a job reads its saved config several times, and OmegaConf is slow
def _parsed(text: str) -> Any:
    return OmegaConf.to_container(OmegaConf.create(text))


def local_jobs(arguments: Arguments, root: str | None) -> list[Job]:
    """Build the jobs in this process alone, without asking the other ranks."""
    jobs = []
    for name, settings in arguments.jobs():
        folder = job_folder(root, name, arguments.multirun)
        saved = read_saved_config(folder)
        tree = resolved_tree(job_tree(arguments, settings, folder, saved), settings, saved)
        jobs.append(make_job(name, settings, tree, saved, arguments))
    return jobs


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]

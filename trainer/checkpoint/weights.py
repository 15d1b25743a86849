"""Weights from a checkpoint of ours, a plain state dict or a safetensors file."""

import json
import logging
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from trainer import deferred
from trainer.checkpoint.files import newest_checkpoint
from trainer.compat import tree_leaves, with_versions_of
from trainer.config.schema import is_url
from trainer.errors import UserError, first_line, some
from trainer.interfaces.model import BaseWeights, info_of
from trainer.parallel import transfer
from trainer.parallel.world import World
from trainer.protocols import DataInfo
from trainer.storage.fetching import fetched
from trainer.storage.files import read_json
from trainer.storage.run_folder import RunFolder
from trainer.storage.torch_files import Omitted, is_checkpoint, load_safely, read_torch_file, release

log = logging.getLogger(__name__)

RUN_WEIGHTS = ("best", "last", "averaged")
METADATA_KEY = "ddp_trainer"
_HEAD = re.compile(r"^(fc|score|aux\w*|AuxLogits|\w*heads?(_\w+)?|\w*classifier)\.|pooler\.|modules_to_save\.")
_COMPILE_WRAPPER = re.compile(r"(?:^|(?<=\.))_orig_mod\.")


@dataclass
class Weights:
    """A state dict that was read from files, with whatever they say about its model."""

    source: str  # names them in messages
    files: list[Path]
    state: dict[str, Any]
    info: DataInfo | None = None
    # If the weights are a checkpoint's, this is the rest of it, such as its "step" and its record of the "data".
    checkpoint: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_checkpoint(cls, path: Path, content: dict[str, Any], averaged: bool = False) -> "Weights":
        info = DataInfo(**content["info"]) if "info" in content else None
        rest = {name: part for name, part in content.items() if name not in ("model", "averaged", "optimizer")}
        source = f"{path}, averaged" if averaged else str(path)
        state = content["averaged" if averaged else "model"]
        return cls(source, [path], state, info=info, checkpoint=rest)

    def stamp(self) -> Any:
        """Return a value that is equal on two ranks only if they have read the same files."""
        try:
            files = [(found.st_ino, found.st_size, found.st_mtime_ns) for found in map(os.stat, self.files)]
        except FileNotFoundError:  # a run that is still training has pruned it
            return math.nan
        return self.source, self.checkpoint.get("step"), files


def read_on_all_ranks(
    read: Callable[[bool], Weights | None], world: World, folder: RunFolder | None = None
) -> Weights | None:
    """Call `read(verify)` on rank 0, and then on the others. Those that lack rank 0's files are sent the tensors."""
    weights = None

    def stamp_of_reading() -> Any:
        nonlocal weights
        weights = read(world.rank == 0)
        return weights and weights.stamp()

    stamp = world.on_first(stamp_of_reading)
    if not stamp:
        return None
    if folder:  # only rank 0 verifies
        folder.damaged = world.on_first(lambda: folder.damaged)
    is_same = world.rank == 0
    with suppress(UserError, OSError):
        is_same = is_same or stamp_of_reading() == stamp
    return weights if world.all_agree(is_same) else transfer.broadcast(weights, not is_same, world)


def read_weights(name: str, folder: RunFolder | None, verify: bool = True) -> Weights:
    """`name` is best, last, averaged, a path or a URL."""
    if is_url(name):
        return _read_file(_fetched(name), verify)
    if name not in RUN_WEIGHTS:
        return _read_file(Path(name).expanduser(), verify)
    if folder is None:
        raise UserError(f"weights={name} means a run's own weights. Name the run with run.dir, or name a file.")
    if name == "best" and (folder.checkpoints / "best.pt").exists():
        return _read_file(folder.checkpoints / "best.pt", verify)
    found = newest_checkpoint(folder, verify)
    if found is None:
        raise UserError(f"the run in {folder.path} has no checkpoint yet. Train it further first.")
    if name == "averaged" and not found[1]["averaged"]:
        raise UserError("weights=averaged needs a run trained with train.ema_decay. Use best or last.")
    return Weights.of_checkpoint(*found, averaged=name == "averaged")


def _fetched(url: str) -> Path:
    """Fetch the file or the folder, and with an index the shards that lie beside it."""
    path, *others = fetched("weights", url)
    if others:
        raise UserError(f"weights={url} matches several files. Name one, or their folder.")
    beside: list[str] = []
    if path.name.endswith(".index.json"):
        beside = [Path(str(name)).name for name in read_json(path).get("weight_map", {}).values()]
    elif path.suffix == ".pt":
        with suppress(Exception):  # it has no shards, or reading it reports the damage
            beside = [load_safely(path, mmap=True)["shards"]["folder"]]
    for name in dict.fromkeys(beside):
        fetched("weights", f"{url.rpartition('/')[0]}/{name}")
    return path


def _read_shards(index: Path, verify: bool) -> Weights:
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict):
        raise UserError(f"{index} has no weight_map, so it is not an index of shards. Name a weights file.")
    shards = [index.with_name(Path(str(name)).name) for name in dict.fromkeys(shard_of.values())]
    return Weights(str(index), shards, {k: v for shard in shards for k, v in _read_file(shard, verify).state.items()})


def _read_file(path: Path, verify: bool) -> Weights:
    if path.is_dir():
        for pattern in ("*.safetensors.index.json", "*.index.json", "*.safetensors"):
            found = list(path.glob(pattern))
            if len(found) == 1:
                return _read_file(found[0], verify)
        raise UserError(f"weights={path} is a folder without a single safetensors file or index of them. Name a file.")
    if not path.is_file():
        raise UserError(f"weights={path} is not a file. Name one, or one of: {', '.join(RUN_WEIGHTS)}.")
    if path.name.endswith(".index.json"):
        return _read_shards(path, verify)
    if path.suffix.lower() == ".safetensors":
        try:
            with safetensors.safe_open(path, "pt") as file:
                state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                described = (file.metadata() or {}).get(METADATA_KEY)
            return Weights(str(path), [path], state, DataInfo(**json.loads(described)) if described else None)
        except (safetensors.SafetensorError, OSError, ValueError, TypeError) as error:
            raise UserError(f"{path} is not a valid safetensors file ({first_line(error)}).") from None
    content = read_torch_file(path, foreign=True, verify=verify)
    if is_checkpoint(content):
        # best.pt means the averaged weights if the monitored score was theirs.
        won = path.name.startswith("best") and "_averaged/" in (content.get("progress", {}).get("monitored") or "")
        return Weights.of_checkpoint(path, content, averaged=won and bool(content.get("averaged")))
    return Weights(str(path), [path], _state_dict_in(content, path))


def _state_dict_in(content: Any, path: Path) -> dict[str, Any]:
    """Find the weights in a file that another training script has saved."""
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if isinstance(content, dict) and not _is_state_dict(content):
        keys = [key for key, value in content.items() if _is_state_dict(value)]
        if len(keys) > 1:
            raise UserError(f"{path} holds a state dict under each of {some(keys)}. Save the one that you want alone.")
        content = content[keys[0]] if keys else content
    if not isinstance(content, dict) or not any(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{path} holds no state dict. Save model.state_dict().")
    return content


def _is_state_dict(value: Any) -> bool:
    """A training script's file may have a tensor, such as its last loss, beside the dict that holds the weights."""
    tensors = sum(isinstance(item, Tensor) for item in value.values()) if isinstance(value, dict) else 0
    return tensors > 0 and tensors > len(value) / 2


def load_weights(model: nn.Module, weights: Weights, whole: bool, fresh: Sequence[str] = ()) -> None:
    """Load the weights. With `whole` all must fit. Otherwise the head may differ, and what `fresh` matches."""
    _refuse_another_base(info_of(model).base_weights, weights)
    own = model.state_dict(keep_vars=True)
    given = _by_the_models_names(weights, own)
    misshapen = _misshapen(given, own)
    fitting = {name: value for name, value in given.items() if name in own and name not in misshapen}
    if untied := _differing_ties(own, fitting):
        _untie(model, untied, weights.source)
        own = model.state_dict(keep_vars=True)

    missing = [name for name in _unfilled(own, fitting) if name not in misshapen]
    problems = {
        "shapes differ": list(misshapen.values()),
        "not in the file": missing,
        "not in the model": [name for name in given if name not in own],
    }
    account = "; ".join(f"{what}: {some(names, 4)}" for what, names in problems.items() if names)
    if account and (whole or not fitting):
        raise UserError(
            f"the weights in {weights.source} do not fit the model ({account}). "
            "Give the model settings that they were trained with."
        )
    if account:
        lacking = [name for name in (*misshapen, *missing) if not _is_of_head(name, own)]
        _refuse_other_body([*lacking, *_further_layers(given, own)], fresh, weights.source, account)

    _copy_in(model, own, fitting)
    if account:
        log.info("loaded %d of %d tensors from %s; %s", len(fitting), len(own), weights.source, account)


def _by_the_models_names(weights: Weights, own: dict[str, Any]) -> dict[str, Any]:
    """Return what could be read of the file, without the prefixes that wrappers have added."""
    given = {}
    for name, value in weights.state.items():
        if not any(isinstance(leaf, Omitted) for leaf in tree_leaves(value)):
            given[_unwrapped(str(name), own)] = value
    return given if given.keys() & own.keys() else _under_prefix(given, own, weights.source)


def _misshapen(given: dict[str, Any], own: dict[str, Any]) -> dict[str, str]:
    """Describe, by name, each tensor that has another shape in the file. A lazy parameter takes any."""
    found = {}
    for name, value in given.items():
        target = own.get(name)
        have_shapes = isinstance(value, Tensor) and isinstance(target, Tensor) and not nn.parameter.is_lazy(target)
        if have_shapes and value.shape != own[name].shape:
            found[name] = f"{name} is {list(value.shape)} there and {list(own[name].shape)} here"
    return found


def _unfilled(own: dict[str, Any], fitting: dict[str, Any]) -> list[str]:
    filled = {id(own[name]) for name in fitting}  # tied weights need only one of their names
    return [name for name in own if id(own[name]) not in filled and not name.endswith("num_batches_tracked")]


def _copy_in(model: nn.Module, own: dict[str, Any], fitting: dict[str, Any]) -> None:
    """A placeholder only learns where its values are. It reads them when it is placed on its device."""
    loaded = {}
    for name, value in fitting.items():
        if deferred.is_placeholder(own[name]):
            deferred.defer(own[name], value)
        else:
            loaded[name] = value
    model.load_state_dict(with_versions_of(own, loaded), strict=False)
    for name, value in loaded.items():
        if isinstance(own[name], nn.Parameter):
            release(value)


def _is_of_head(name: str, state: dict[str, Any]) -> bool:
    """Whether it belongs to the last layer that has a matrix, or to a part that is called as heads are."""
    matrices = [key for key, value in state.items() if isinstance(value, Tensor) and _is_matrix(value)]
    last_layer = matrices[-1].rpartition(".")[0] if matrices else None
    return name.rpartition(".")[0] == last_layer or bool(_HEAD.search(name))


def _is_matrix(value: Tensor) -> bool:
    return nn.parameter.is_lazy(value) or value.ndim > 1


def _further_layers(given: dict[str, Any], own: dict[str, Any]) -> list[str]:
    """Return what the file has of a deeper model. Anything else that only the file has served its own training."""
    patterns = {re.sub(r"\d+", "", name) for name in own}
    further = [name for name in given if name not in own and re.sub(r"\d+", "", name) in patterns]
    by_number = dict(sorted(given.items(), key=lambda item: list(map(int, re.findall(r"\d+", item[0])))))
    return [name for name in further if not _is_of_head(name, by_number)]


def _refuse_other_body(names: list[str], fresh: Sequence[str], source: str, account: str) -> None:
    if strays := [name for name in names if not any(fnmatchcase(name, pattern) for pattern in fresh)]:
        raise UserError(
            f"the weights in {source} do not fit the model ({account}), and only its head may differ. Give the model "
            f"settings that they were trained with, or name what may differ, as in 'train.fresh=[{strays[0]}]'."
        )


def _differing_ties(own: dict[str, Any], given: dict[str, Any]) -> list[list[str]]:
    """Return the groups of names that need a parameter of their own: the model ties them to one with other values."""
    tied = defaultdict(list)
    for name in own:
        if name in given and isinstance(own[name], nn.Parameter):
            tied[id(own[name])].append(name)
    untied = []
    for first, *others in tied.values():
        groups = [[first]]
        for name in others:
            if alike := next((group for group in groups if _are_equal(given[group[0]], given[name])), None):
                alike.append(name)
            else:
                groups.append([name])
        untied += groups[1:]
    return untied


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second.to(first.dtype))


def _untie(model: Any, groups: list[list[str]], source: str) -> None:
    """transformers decides by the weights what is tied. A config alone ties Flan-T5's head, which is its own."""
    if not hasattr(model, "all_tied_weights_keys"):
        raise UserError(
            f"the model ties {groups[0][0]} to another weight, and {source} has other values for the two. "
            "Give the model settings that they were trained with."
        )
    for names in groups:
        shared = model.get_parameter(names[0])
        own = nn.Parameter(torch.empty_like(shared), shared.requires_grad)
        if deferred.is_placeholder(shared):
            deferred.defer(own, None)
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, own)
            model.all_tied_weights_keys.pop(name, None)


def _refuse_another_base(base: BaseWeights | None, weights: Weights) -> None:
    saved = weights.checkpoint.get("base")
    if base and not saved:
        raise UserError(
            f"{weights.source} holds a whole model, but model.lora_rank expects adapters. Export it as a folder, and "
            "name that in model.name."
        )
    if saved and (not base or base["fingerprint"] != saved["fingerprint"]):
        revision = f" (model.revision={saved['revision']})" if saved["revision"] else ""
        problem = (
            f"{base['name']} has other weights now, or another model.dtype" if base else "model.lora_rank is not set"
        )
        raise UserError(
            f"{weights.source} holds adapters for the base {saved['name']}{revision}, and {problem}. "
            "Give the model settings that they were trained with."
        )
    if base and saved and base.get("quantize") != saved.get("quantize"):
        raise UserError(
            f"{weights.source} was trained with model.quantize={saved.get('quantize') or 'null'}. Keep that."
        )
    if base and saved and base["alpha"] != saved["alpha"]:
        raise UserError(f"{weights.source} was trained with model.lora_alpha={saved['alpha']}. Keep that.")


def _unwrapped(name: str, own: dict[str, Any]) -> str:
    """Strip the prefixes of DataParallel, DDP and torch.compile, unless the model has them itself."""
    if name not in own:
        name = _COMPILE_WRAPPER.sub("", name)
    while name not in own and name.startswith("module."):
        name = name.removeprefix("module.")
    return name


def _under_prefix(given: dict[str, Any], own: dict[str, Any], source: str) -> dict[str, Any]:
    """Match the names when the file or the model has an extra prefix, as a LightningModule's file does."""
    for longer, shorter in ((given, own), (own, given)):
        cuts = ((name, dot.end()) for name in longer for dot in re.finditer(r"\.", name))
        counts = Counter(name[:cut] for name, cut in cuts if name[cut:] in shorter)
        best = [prefix for prefix, count in counts.items() if count == max(counts.values()) > len(shorter) / 2]
        if len(best) > 1:
            raise UserError(
                f"the weights in {source} do not fit, or do so under each of {some(best)}. Save one set alone."
            )
        if best:
            log.info(
                "%s: the prefix %s is %s the names", source, best[0], "taken off" if longer is given else "put before"
            )
            if longer is own:
                return {best[0] + name: value for name, value in given.items()}
            return {name.removeprefix(best[0]): value for name, value in given.items() if name.startswith(best[0])}
    return given

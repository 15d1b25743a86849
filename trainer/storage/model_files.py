"""The folder of a Hugging Face model: its weights, and its side files, such as a tokenizer's and a licence."""

import json
import os
import shutil
from fnmatch import fnmatch
from pathlib import Path

from trainer.errors import UserError
from trainer.storage.files import read_json

KEPT = "transformers"  # the folder of a run that has the model's config, processor and side files
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # the first is preferred

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.tflite")
_ABOUT_WEIGHTS = ("*.index.json", "*.onnx*", "*.tensors", "adapter_config.json", "quantiz*_config.json")
# What a training script leaves in a model's folder is about another model, and may hold its data.
_OF_TRAINING = ("trainer_state.json", "*_results.json", "events.out.*", "*.log", "*.jsonl", "*.csv", "*.parquet")
_OF_A_TOKENIZER = ("*token*", "vocab*", "merges.txt", "*.model", "*.spm", "chat_template.*", "generation_config.json")
_OURS = ("ddp_trainer.json", "origin.json", "lineage.json")
# transformers would let these older files overrule the one that it writes today.
_SUPERSEDED_BY = {
    "special_tokens_map.json": "tokenizer_config.json",
    "added_tokens.json": "tokenizer.json",
    "chat_template.json": "chat_template.jinja",
}
_LARGEST = 128 << 20  # anything larger is weights in a format that is not listed


def module_folders(folder: Path) -> list[str]:
    """Return the subfolders in which sentence-transformers keeps the modules of this model."""
    listing = folder / "modules.json"
    names = [module["path"] for module in json.loads(listing.read_bytes())] if listing.exists() else []
    if outside := [name for name in names if name != Path(name).name or name == ".."]:
        raise UserError(f"{listing} names the folder {outside[0]}, which is not one of the model's own.")
    return [name for name in names if name]


def copy_side_files(source: Path, target: Path, with_code: bool, with_tokenizer: bool = True) -> None:
    """Copy those that `target` lacks. Call this after the model and its tokenizer have been saved there."""
    if source.is_file():  # a config alone, whose neighbours are no part of a model
        return
    written = {path.name for path in target.iterdir()}
    left_out = (".*", *_WEIGHTS, *_ABOUT_WEIGHTS, *_OF_TRAINING, *_OURS, *(() if with_code else ("*.py",)))
    left_out += () if with_tokenizer else _OF_A_TOKENIZER
    for file in source.iterdir():
        is_stale = file.name in written or _SUPERSEDED_BY.get(file.name) in written
        if is_stale or any(fnmatch(file.name, pattern) for pattern in left_out):
            continue
        if file.is_file() and file.stat().st_size <= _LARGEST:
            shutil.copyfile(file, target / file.name)
    for name in module_folders(source):
        if name not in written and (source / name).is_dir():
            shutil.copytree(source / name, target / name, copy_function=shutil.copyfile)


def has_weights(folder: Path) -> bool:
    """Whether the weights are all there. A download that was cut leaves some shards out."""
    return any(_is_complete(folder, pattern) for pattern in WEIGHT_FILES)


def _is_complete(folder: Path, pattern: str) -> bool:
    single = pattern.replace("*", "")
    found = {path.name for path in folder.glob(pattern)}
    if single in found:
        return True
    if shards := read_json(folder / f"{single}.index.json").get("weight_map", {}).values():
        return found >= set(shards)
    return bool(found) and not any("-of-" in name for name in found)


def cached_folder(name: str, revision: str | None) -> Path | None:
    """Return the model's folder in the hub's cache, if that has its weights. This needs no network."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) and has_weights(Path(config).parent) else None


def folder_on_this_machine(name: str, revision: str | None) -> Path | None:
    """Return the folder that `name` is, or else the model's folder in the hub's cache."""
    if os.path.isdir(name):
        return Path(name)
    try:
        return cached_folder(name, revision)
    except ValueError:  # it is no name on the hub
        return None

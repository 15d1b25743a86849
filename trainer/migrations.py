"""Rewrites what earlier releases stored, once, as it is read. No other code knows that they existed."""

import copy
from collections import Counter
from typing import Any

# A run that was not refused at its start is not refused now, for rows that are skipped, shared or have more columns.
_TOLERANT = {"max_skipped": 1.0, "allow_overlap": True}
_TOLERANT_OF_LABELS = {**_TOLERANT, "verbatim": True, "skip_unlabelled": True, "decode": "cpu", "cache": False}
_TASKS = (
    "classification.Classification",
    "regression.Regression",
    "multilabel.Multilabel",
    "segmentation.Segmentation",
    "causal_lm.CausalLM",
)
# Values for keys that a stored config may lack, by section or by target. They say what the run did without the key.
_BEFORE_THE_KEY: dict[str, dict[str, Any]] = {
    "train": {"even_shares": False, "micro_batch_tokens": None},
    "loader": {"max_unreadable_share": 1.0},
    "optimizer": {"layer_decay": None, "unfreeze": []},
    "trainer.data.chats.Chats": {**_TOLERANT, "ignore_extras": True},
    "trainer.data.cifar10.Cifar10": {"validate_on_test": True},
    "trainer.data.custom.Datasets": {"allow_overlap": True},
    "trainer.data.image_folder.ImageFolder": {"layout": "splits_if_any", "range": "by_image", "decode": "cpu"},
    "trainer.data.mnist.FashionMnist": {"validate_on_test": True},
    "trainer.data.mnist.Mnist": {"validate_on_test": True},
    "trainer.data.shards.Shards": _TOLERANT_OF_LABELS,
    "trainer.data.table.open_table": _TOLERANT_OF_LABELS,
    "trainer.data.tagged_words.TaggedWords": _TOLERANT,
    "trainer.data.text.Text": {"cache_dir": None},
    "trainer.data.text_pairs.TextPairs": _TOLERANT,
    "trainer.data.text_tuples.TextTuples": _TOLERANT,
    "trainer.models.hub.building.transformers_model": {"quantize": None, "attention": None},
    **{f"trainer.tasks.{task}": {"ignore_extras": True} for task in _TASKS},
}
# The sources that now find other rows or tokens in some files than they did before checkpoints had a fingerprint.
_CORRECTED_SOURCES = ("table", "shards", "chats", "text_pairs", "text_tuples", "tagged_words", "text")


# Classes that a stored model.pickle, task.pickle or data.collate.pickle may name, and where they are now.
MOVED = {
    "trainer.models.hub.adapters._OutsideAutocast": "trainer.compat.peft._OutsideAutocast",
    "trainer.models.hub.building.Pretrained": "trainer.models.hub.pretrained.Pretrained",
    "trainer.models.hub.files.Origin": "trainer.models.hub.origin.Origin",
    "trainer.models.hub.quantization.Packed": "trainer.models.hub.quantization.NF4Matrix",
    "trainer.tasks.phases.Phases": "trainer.interfaces.phases.Phases",
}


def migrated_name(module: str, name: str) -> tuple[str, str]:
    """Return today's module and name for what a stored pickle names."""
    if moved := MOVED.get(f"{module}.{name}"):
        module, _, name = moved.rpartition(".")
    return module, name


def migrated_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a run's config in today's keys."""
    config = copy.deepcopy(stored)
    for name, section in config.items():
        if not isinstance(section, dict):
            continue
        missing = _BEFORE_THE_KEY.get(name) or _BEFORE_THE_KEY.get(str(section.get("_target_")), {})
        for key, value in missing.items():
            section.setdefault(key, copy.copy(value))
        if name == "run":
            section.pop("rules", None)
        if name == "data" and section.get("decode") == "pillow":
            section["decode"] = "cpu"
    return config


def migrated_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint as this release would have written it, with `remarks` for the job that continues it."""
    if "train_fingerprint" in stored or "config" not in stored:
        return stored
    checkpoint: dict[str, Any] = {**stored, "train_fingerprint": None, "remarks": []}
    checkpoint["config"] = migrated_config(stored["config"])
    if stored["config"].get("run", {}).get("rules", 1) == 1:
        checkpoint["remarks"].append("this run is from an earlier release, and goes on under today's corrected rules")
    if stored["config"].get("choices", {}).get("data") in _CORRECTED_SOURCES:
        checkpoint["train_size_may_differ"] = True
    if stored.get("settled", {}).get("decode") == "pillow":
        checkpoint["settled"] = {**stored["settled"], "decode": "cpu"}
    if stored.get("schedule"):
        scheduler = _with_milestones_repaired(stored["schedule"]["scheduler"])
        checkpoint["schedule"] = {**stored["schedule"], "scheduler": scheduler}
    return checkpoint


def _with_milestones_repaired(scheduler: dict[str, Any]) -> dict[str, Any]:
    """MultiStepLR's Counter({6: 1}) was saved as Counter({(6, 1): 1}), and wrapped again by each continuation."""
    state = dict(scheduler)
    while isinstance(state.get("milestones"), Counter) and any(type(key) is tuple for key in state["milestones"]):
        state["milestones"] = Counter(dict(state["milestones"].keys()))
    if "_schedulers" in state:
        state["_schedulers"] = [_with_milestones_repaired(part) for part in state["_schedulers"]]
    return state

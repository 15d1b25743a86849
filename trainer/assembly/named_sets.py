"""Splits that are several named sets. Each set gets a data source of its own, so this works for every source."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainer.config.schema import SPLITS, named_sets
from trainer.errors import UserError
from trainer.interfaces.data_info import sorted_classes
from trainer.interfaces.source import BuiltInSource, source_traits
from trainer.loader.mixture import Mixture, whole_shares
from trainer.protocols import DataInfo, Purpose

_UNNAMED = ""  # stands for training data that is not divided into sets


class NamedSets(BuiltInSource):
    """A source whose splits have names such as val/news. Several training sets become one Mixture."""

    def __init__(self, settings: dict[str, Any], mix: Any, make: Callable[[dict[str, Any]], BuiltInSource]) -> None:
        """`make` builds a source from settings. One that has no keys for its splits reads each set as a data.root."""
        named = {split: named_sets(settings, split) for split in SPLITS}
        if odd := [name for sets in named.values() for name in sets if not re.fullmatch(r"[\w-]+", name)]:
            raise UserError(f"a set of the data is called {odd[0]!r}. Use only letters, digits, _ and -.")
        self._has_keys = "val_fraction" in settings and all(split in settings for split in SPLITS)
        if not self._has_keys and (named["train"] or "root" not in settings):
            raise UserError("this data option takes no such sets. Use data=table, data=shards or data=custom.")
        self._shares = whole_shares(mix, list(named["train"]))

        rest = {key: value for key, value in settings.items() if not named.get(key)}
        if self._has_keys:
            rest |= {split: None for split in SPLITS if named[split]}
        nothing_held_out = {"val_fraction": 0.0} if "val_fraction" in rest else {}
        self._scored = {
            f"{split}/{name}": make(rest | nothing_held_out | self._only(value))
            for split in ("val", "test")
            for name, value in named[split].items()
        }
        if named["val"]:
            # Other sources hold out a share by default, so there the user may not have set it.
            if self._has_keys and rest["val_fraction"] and source_traits(rest).wraps_datasets:
                raise UserError("data.val and data.val_fraction are both set. Set only one of them.")
            rest |= nothing_held_out
        if named["train"]:
            self._trained = {name: make(rest | {"train": value}) for name, value in named["train"].items()}
        else:
            self._trained = {_UNNAMED: make(rest)}
        self._first = next(iter(self._trained.values()))

        val_names = [f"val/{name}" for name in named["val"]]
        if not val_names and named["train"] and not self._first.is_given("val") and rest["val_fraction"]:
            val_names = [f"val/{name}" for name in named["train"]]  # each set of the mixture holds out a part
        test_names = [f"test/{name}" for name in named["test"]]
        self._split_names = ["train", *(val_names or ["val"]), *(test_names or ["test"])]

    @property
    def split_names(self) -> Sequence[str]:
        return self._split_names

    def _only(self, value: Any) -> dict[str, Any]:
        """Return the settings with which a source reads nothing but this set."""
        return {**dict.fromkeys(SPLITS), "val": value} if self._has_keys else {"root": value}

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        if self._has_keys and not self._first.is_given("train") and self._scored:
            return next(iter(self._scored.values())).describe(preferred)
        infos = [source.describe(preferred) for source in self._trained.values()]
        classes = max((info.classes or [] for info in infos), key=len)
        all_classes = {name for info in infos for name in info.classes or ()}
        if len(all_classes) > len(classes):
            classes = sorted_classes(all_classes)
        leading = next((info for info in infos if info.preprocessing), infos[0])
        scored = [source.describe(preferred) for source in self._scored.values() if source.traits.gives_chats]
        images = {"images": True} if any("images" in info.preprocessing for info in (*infos, *scored)) else {}
        return replace(leading, classes=classes or None, preprocessing={**leading.preprocessing, **images})

    def open(self, split: str, info: DataInfo) -> Any:
        if split == "train" and _UNNAMED not in self._trained:
            return Mixture({name: source.open(split, info) for name, source in self._trained.items()}, self._shares)
        opened = None
        if split in self._scored:
            source = self._scored[split]
            key = "val"
            if not self._has_keys:
                opened = source.open_whole(info)
        elif "/" in split:
            return self._trained[split.partition("/")[2]].open("val", info)
        else:
            source = self._first
            key = split
        if opened is None:
            opened = source.open(key, info)
        if split != "train" and opened is not None:
            for trained in self._trained.values():
                if trained is not source:  # a source compares its own splits by itself
                    trained.review_overlap(split.replace("/", "."), source, key)
        return opened

    def remember(self) -> dict[str, Any] | None:
        if _UNNAMED in self._trained:
            return self._first.remember()
        return {"sets": {name: source.remember() for name, source in self._trained.items()}}

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        if purpose == "continue" and "sets" in record and list(record["sets"]) != list(self._trained):
            raise UserError(
                f"the run began with the training sets {', '.join(record['sets'])}, in that order. Keep them."
            )
        for name, source in self._trained.items():
            own = record.get("sets", {}).get(name, record)  # a set under a new name may have the rows of any
            if own:
                source.recall(own, purpose)

"""Splits that are several named sets. Each set gets a data source of its own, so this works for every source."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from trainer.config.schema import SPLITS, named_sets
from trainer.errors import UserError
from trainer.protocols import DataInfo, Purpose
from trainer.splits.mixture import Mixture, whole_shares
from trainer.splits.selection import are_whole_numbers


class Sets:
    """Its splits have names such as val/news."""

    def __init__(self, settings: dict[str, Any], mix: Any, make: Callable[[dict[str, Any]], Any]) -> None:
        """`make` builds a source from settings. One that has no keys for its splits reads each set as a data.root."""
        named = {split: named_sets(settings, split) for split in SPLITS}
        if odd := [name for sets in named.values() for name in sets if not re.fullmatch(r"[\w-]+", name)]:
            raise UserError(f"a set of the data is called {odd[0]!r}. Use only letters, digits, _ and -.")
        self._has_keys = "val_fraction" in settings and all(split in settings for split in SPLITS)
        if not self._has_keys and (named["train"] or "root" not in settings):
            raise UserError("this data option takes no such sets. Use data=table, data=shards or data=custom.")
        self._shares = whole_shares(mix, list(named["train"]))
        rest = {key: value for key, value in settings.items() if not named.get(key)}
        unheld = {"val_fraction": 0.0} if "val_fraction" in rest else {}
        rest |= dict.fromkeys(filter(named.get, SPLITS)) if self._has_keys else {}
        self._sets = {
            f"{split}/{name}": make(rest | unheld | self._only(value))
            for split in SPLITS[1:]
            for name, value in named[split].items()
        }
        if named["val"] and self._has_keys and rest["val_fraction"] and rest["_target_"].endswith("Datasets"):
            raise UserError("data.val and data.val_fraction are both set. Set only one of them.")
        rest |= unheld if named["val"] else {}
        self._trained = {name: make(rest | {"train": value}) for name, value in named["train"].items()} or {
            "": make(rest)
        }
        self._first = next(iter(self._trained.values()))
        # With no validation data of its own, each set of a mixture holds out a part.
        holds_out = bool(named["train"] and self._first.val is None and rest["val_fraction"])
        held = [f"val/{name}" for name in named["train"]] if holds_out else ["val"]
        self.split_names = ["train", *(f"val/{name}" for name in named["val"]), *([] if named["val"] else held)]
        self.split_names += [f"test/{name}" for name in named["test"]] or ["test"]

    def _only(self, value: Any) -> dict[str, Any]:
        return {**dict.fromkeys(SPLITS), "val": value} if self._has_keys else {"root": value}

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        if self._has_keys and getattr(self._first, "train", True) is None and self._sets:
            return next(iter(self._sets.values())).describe(preferred)
        infos = [source.describe(preferred) for source in self._trained.values()]
        classes = max((info.classes or [] for info in infos), key=len)
        if len(known := {name for info in infos for name in info.classes or ()}) > len(classes):
            classes = sorted(known, key=int if are_whole_numbers(list(known)) else None)  # type: ignore[arg-type]
        return replace(next((info for info in infos if info.preprocessing), infos[0]), classes=classes or None)

    describe_alone = describe

    def open(self, split: str, info: DataInfo) -> Any:
        if split == "train" and "" not in self._trained:
            return Mixture({name: source.open(split, info) for name, source in self._trained.items()}, self._shares)
        if source := self._sets.get(split):
            key, whole = "val", None if self._has_keys else source.open_whole(info)
        elif "/" in split:
            return self._trained[split.partition("/")[2]].open("val", info)
        else:
            source, key, whole = self._first, split, None
        opened = source.open(key, info) if whole is None else whole
        if split != "train" and opened is not None:
            for other in self._trained.values():  # a source compares its own splits by itself
                if other is not source and hasattr(other, "review_overlap"):
                    other.review_overlap(split.replace("/", "."), source, key)
        return opened

    def remember(self) -> dict[str, Any] | None:
        records: dict[str, Any] = {name: getattr(source, "remember", dict)() for name, source in self._trained.items()}
        return records.get("", {"sets": records})

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        if purpose == "continue" and "sets" in record and list(record["sets"]) != list(self._trained):
            raise UserError(
                f"the run began with the training sets {', '.join(record['sets'])}, in that order. Keep them."
            )
        for name, source in self._trained.items():
            if (own := record["sets"].get(name) if "sets" in record else record) and hasattr(source, "recall"):
                source.recall(own, purpose)

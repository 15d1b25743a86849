"""Tells which folders under data.root are splits and which are classes."""

import logging
import os
from pathlib import Path

from trainer.config.schema import require
from trainer.errors import UserError, some
from trainer.images.decoder import has_image_extension
from trainer.images.index import class_folders

log = logging.getLogger(__name__)

_SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}


def find_splits(root: Path, layout: str) -> dict[str, Path]:
    require(layout in ("auto", "classes", "splits_if_any"), "data.layout", layout, "auto, classes or splits_if_any")
    try:
        present = {name.lower(): root / name for name in class_folders(root)}
    except OSError as error:
        raise UserError(f"cannot list data.root={root}: {error.strerror}. Name the folder of images.") from None
    found = {split: present[name] for split, names in _SPLIT_NAMES.items() for name in names[::-1] if name in present}
    # A class may be called "test" too. What marks a split is that it has class folders inside.
    if layout == "classes" or (not any(map(class_folders, found.values())) and len(found) < len(present)):
        return {"train": root}
    if others := [folder.name for folder in present.values() if folder not in found.values() and _has_images(folder)]:
        if layout == "auto" and len(found) == 1:
            raise UserError(
                f"in {root}, {next(iter(found.values())).name}/ could be a split, or a class like {some(others)}. "
                "Set data.layout=classes, or data.layout=splits_if_any to ignore the other folders."
            )
        classes = {name for folder in found.values() for name in class_folders(folder)}
        labelled = [name for name in others if classes & set(class_folders(root / name))]
        if layout == "auto" and labelled:
            raise UserError(
                f"{root} has labelled images in {some(labelled)}, which would not be used. Move them into train/, val/ "
                "or test/, or set data.layout=splits_if_any to ignore them."
            )
        log.warning("%s: these folders are not splits, so their images are not used: %s", root, some(others))
    if "test" in found and not class_folders(found["test"]):
        log.warning("%s has no class folders, so it is not scored; command=predict can label it", found.pop("test"))
    return found or {"train": root}


def _has_images(folder: Path) -> bool:
    return any(has_image_extension(name) for _, _, names in os.walk(folder) for name in names)

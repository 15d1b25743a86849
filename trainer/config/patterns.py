"""Finds the files that a key such as data.train names."""

import glob
import os
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from trainer.config.schema import require_local
from trainer.errors import UserError, suggest


def find_files(key: str, value: Any) -> list[Path]:
    """`value` is a path, a pattern with * or {000..099}, or a list of these."""
    files: dict[Path, None] = {}
    for pattern in map(str, value if isinstance(value, list) else [value]):
        require_local(key, pattern)
        try:
            for name in [pattern] if os.path.exists(pattern) else braceexpand(pattern, escape=False):
                files.update(dict.fromkeys(_matches(key, name)))
        except ValueError:
            raise UserError(f"{key}={pattern} has a brace that is not closed. Write it as {{000..099}}.") from None
    if not files:
        raise UserError(f"{key} names no file. Give it a path, or null.")
    return list(files)


def _matches(key: str, name: str) -> list[Path]:
    found = [Path(path) for path in ([name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True)))]
    if not found:
        beside = glob.glob(os.path.join(glob.escape(os.path.dirname(name)), "*"))
        hint = suggest(os.path.basename(name), map(os.path.basename, beside)) if beside else "Check the path."
        raise UserError(f"{key}: no file matches {name}. {hint}")
    for path in found:
        if not path.is_file():
            raise UserError(f"{key}: {path} is not a file. Name the files, as in '{path}/train*'.")
        if not os.access(path, os.R_OK):
            raise UserError(f"{key}: {path} cannot be read. Check its permissions.")
    return found

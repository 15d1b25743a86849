"""Moved. This file goes when its last importer has followed."""

from trainer.formats.cells import names_in  # noqa: F401

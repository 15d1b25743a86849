"""Moved. This file goes when its last importer has followed."""

from trainer.loader.preview import first_batch, preview  # noqa: F401

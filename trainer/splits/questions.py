"""Moved. This file goes when its last importer has followed."""

from trainer.text.questions import cell_of  # noqa: F401

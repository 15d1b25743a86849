"""Moved. This file goes when its last importer has followed."""

from trainer.assembly.privacy import keep_as_private, sources_in  # noqa: F401

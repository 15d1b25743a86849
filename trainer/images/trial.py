"""Moved. This file goes when its last importer has followed."""

from trainer.loader.image_trial import try_images  # noqa: F401

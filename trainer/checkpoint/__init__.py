"""Checkpoint files: how they are written, kept and read."""

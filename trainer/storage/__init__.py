"""The run's folder, its checkpoints, and weights files."""

"""The layout of a run's folder, and safe reading and writing of files."""

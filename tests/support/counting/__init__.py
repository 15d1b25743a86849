"""Counts what a job would ask of a GPU, on fake tensors. A count is not a measurement, and says nothing of speed."""

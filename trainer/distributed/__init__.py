"""Process groups and devices: the only place that knows NCCL from gloo."""

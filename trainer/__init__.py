"""Data-parallel PyTorch training: `torchrun --nproc_per_node=N -m trainer`."""

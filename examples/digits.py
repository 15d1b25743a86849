"""The MNIST sample that ships with the trainer, as tensors from -1 to 1."""

from importlib import resources

import numpy as np
import torch
from torch.utils.data import TensorDataset


def digits(part="train"):
    """`part` is train (5,000 images) or t10k (1,000)."""
    with np.load(resources.files("trainer.data") / "mnist_sample.npz") as arrays:
        images, labels = torch.tensor(arrays[f"{part}_images"]), torch.tensor(arrays[f"{part}_labels"])
    return TensorDataset(images[:, None] / 127.5 - 1, labels.long())

"""SimCLR (Chen and others, 2020) on digits: torchrun --nproc_per_node=2 examples/simclr.py [overrides]"""

import sys

import torch
from digits import digits
from torch import nn
from torch.nn import functional

import trainer
from trainer.protocols import WholeBatch


def view(images):
    """Move, turn and stretch each image at random."""
    maps = torch.eye(2, 3, device=images.device) + 0.15 * torch.randn(len(images), 2, 3, device=images.device)
    return functional.grid_sample(images + 1, functional.affine_grid(maps, images.shape, False), align_corners=False)


def embed(model, batch):
    return model(view(batch[0])), model(view(batch[0]))


def contrast(first, second):
    """Each view must pick out the other view of its image, among those of the whole global batch."""
    views = functional.normalize(torch.cat([first, second]))
    scores = (views @ views.T / 0.2).fill_diagonal_(-torch.inf)
    others = torch.arange(len(views), device=views.device).roll(len(first))
    loss = functional.cross_entropy(scores, others, reduction="sum")
    return loss, len(views), {"accuracy": (scores.argmax(1) == others).sum()}


torch.manual_seed(0)
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 64))
recipe = "optimizer=adamw schedule=cosine train.batch_size=512 train.micro_batch_size=128 train.epochs=20"
trainer.fit(
    model, digits(), digits("t10k"), task=WholeBatch(embed, contrast), overrides=[*recipe.split(), *sys.argv[1:]]
)

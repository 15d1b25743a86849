"""Cross-validation: torchrun --nproc_per_node=2 examples/k_fold.py [overrides]

Each fold is a run of its own, so after a stop the same command skips those that are finished.
"""

import statistics
import sys

import torch
from digits import digits
from torch import nn
from torch.utils.data import Subset

import trainer

data, scores = digits(), []
folds = torch.randperm(len(data), generator=torch.Generator().manual_seed(0)).chunk(3)
for number, held_out in enumerate(folds):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    rest = torch.cat([fold for fold in folds if fold is not held_out])
    recipe = ["optimizer=adamw", "train.epochs=5", *sys.argv[1:], f"run.dir=runs/fold-{number}"]
    run = trainer.fit(model, Subset(data, rest.tolist()), Subset(data, held_out.tolist()), overrides=recipe)
    if run.summary["status"] != "finished":
        sys.exit()
    scores.append(run.summary["val"]["accuracy"])
print(f"accuracy: {statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}")

"""Trains a teacher, and distils it: torchrun --nproc_per_node=2 examples/distillation.py [overrides]"""

import sys

import torch
from digits import digits
from torch import nn
from torch.nn import functional

import trainer
from trainer.protocols import frozen


def network(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))


def distil(model, batch, state):
    images, labels = batch
    scores, wanted = model(images), teacher(images)
    loss = functional.kl_div((scores / 4).log_softmax(1), (wanted / 4).softmax(1), reduction="sum") * 4**2
    return loss, len(labels), {"accuracy": (scores.argmax(1) == labels).sum()}


torch.manual_seed(0)
recipe = ["optimizer=adamw", "schedule=cosine", "train.epochs=10", *sys.argv[1:]]
run = trainer.fit(network(512), digits(), digits("t10k"), overrides=[*recipe, "run.dir=runs/teacher"])
teacher = frozen(trainer.load_model(run.dir))
trainer.fit(network(32), digits(), digits("t10k"), task=distil, overrides=[*recipe, "run.dir=runs/student"])

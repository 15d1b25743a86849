"""A GAN that draws digits: torchrun --nproc_per_node=2 examples/gan.py [overrides]"""

import sys
from itertools import pairwise

import torch
from digits import digits
from torch import nn
from torch.nn.functional import softplus

import trainer
from trainer.protocols import Phase


def layers(*sizes):
    parts = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.LeakyReLU(0.2))]
    return parts[:-1]


def fakes(gan, images):
    return gan.generator(torch.randn(len(images), 32, device=images.device))


def critic_loss(gan, batch, state):
    images = batch[0]
    return (softplus(-gan.critic(images)) + softplus(gan.critic(fakes(gan, images)))).sum(), len(images)


def generator_loss(gan, batch, state):
    return softplus(-gan.critic(fakes(gan, batch[0]))).sum(), len(batch[0])


class Samples:
    def after_validation(self, run):
        noise = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)).to(run.device)
        with run.evaluating(averaged=True) as gan:
            run.log_image("samples", gan.generator(noise) / 2 + 0.5)


torch.manual_seed(0)
generator = nn.Sequential(*layers(32, 256, 512, 784), nn.Tanh(), nn.Unflatten(1, (1, 28, 28)))
gan = nn.ModuleDict({"generator": generator, "critic": nn.Sequential(nn.Flatten(), *layers(784, 512, 256, 1))})
phases = [Phase("d", critic_loss, "critic.*"), Phase("g", generator_loss, "generator.*")]
recipe = "optimizer=adamw optimizer.lr=4e-4 optimizer.betas=[0.5,0.999] schedule=constant train.ema_decay=0.99"
recipe += " train.batch_size=64 train.epochs=60"
trainer.fit(gan, digits(), task=phases, hooks=[Samples()], overrides=[*recipe.split(), *sys.argv[1:]])

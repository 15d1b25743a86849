"""A diffusion model that draws digits: torchrun --nproc_per_node=2 examples/diffusion.py [overrides]"""

import sys

import torch
from digits import digits
from torch import nn
from torch.nn import functional

import trainer


def block(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(4, after), nn.SiLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.middle, self.bottom = block(2, 16), block(16, 32), nn.Sequential(block(32, 64), block(64, 64))
        self.whole = nn.Sequential(nn.Flatten(), nn.Linear(64 * 49, 128), nn.SiLU(), nn.Linear(128, 64 * 49))
        self.up, self.out = block(96, 32), nn.Sequential(block(48, 16), nn.Conv2d(16, 1, 1))

    def forward(self, noisy, angles):
        top = self.top(torch.cat([noisy, angles.expand_as(noisy)], 1))
        middle = self.middle(functional.avg_pool2d(top, 2))
        low = self.bottom(functional.avg_pool2d(middle, 2))
        low = functional.interpolate(low + self.whole(low).view_as(low), scale_factor=2)
        return self.out(
            torch.cat([top, functional.interpolate(self.up(torch.cat([middle, low], 1)), scale_factor=2)], 1)
        )


def velocity_loss(model, batch, state):
    """An angle of 0 is the clean image, and a right angle is pure noise (Salimans and Ho, 2022)."""
    images, noise = batch[0], torch.randn_like(batch[0])
    angles = torch.rand(len(images), 1, 1, 1, device=images.device) * torch.pi / 2
    velocity = model(angles.cos() * images + angles.sin() * noise, angles)
    return (velocity - (angles.cos() * noise - angles.sin() * images)).square().sum(), images.numel()


class Samples:
    def after_validation(self, run):
        images = torch.randn(36, 1, 28, 28, generator=torch.Generator().manual_seed(0)).to(run.device)
        angles = torch.linspace(torch.pi / 2, 0, 21, device=run.device)
        with run.evaluating(averaged=True) as model:
            for angle, turn in zip(angles, -angles.diff(), strict=False):
                images = turn.cos() * images - turn.sin() * model(images, angle)
        run.log_image("samples", images / 2 + 0.5)


torch.manual_seed(0)
recipe = "optimizer=adamw optimizer.lr=3e-3 schedule=cosine schedule.warmup_steps=30 train.ema_decay=0.99"
recipe += " train.batch_size=32 train.epochs=35"
trainer.fit(UNet(), digits(), task=velocity_loss, hooks=[Samples()], overrides=[*recipe.split(), *sys.argv[1:]])
